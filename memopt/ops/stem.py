"""A strided convolution over very few channels, as a stride-1 convolution over many.

Tensor cores want channels in multiples of 8. Folding each stride-by-stride cell of pixels into
channels turns a 7x7 stride-2 convolution over 3 channels into a 4x4 over 12, padded to 16.
"""

from typing import Any, NamedTuple

import torch

from ..ir import Form, OpKind, View, hint
from ..ir import strides as layouts
from ..kernels.tiling import ceil_div
from .base.builder import Builder
from .base.kinds import leading


def applies(b: Builder, x: View, weight: View, how: Any) -> bool:
    few = x.shape[1] < 8 and x.dtype.itemsize <= 4 and how.groups == 1
    strided = min(how.stride) > 1 and how.dilation == (1, 1)
    return b.device.type == "cuda" and few and strided and hint(x.numel) >= 1 << 18


def _cells(folded: torch.Tensor, channels: int, stride: Any) -> torch.Tensor:
    """A folded tensor as (n, channel, row, row in cell, column, column in cell)."""
    used = folded[:, : stride[0] * stride[1] * channels].unflatten(1, (*stride, channels))
    return used.permute(0, 3, 4, 1, 5, 2)


def _fold(x: torch.Tensor, stride: Any, padding: Any, *, out: torch.Tensor) -> None:
    height, width = out.shape[2] * stride[0], out.shape[3] * stride[1]
    edges = (
        padding[1],
        width - padding[1] - x.shape[3],
        padding[0],
        height - padding[0] - x.shape[2],
    )
    padded = torch.constant_pad_nd(x, edges) if any(edges) else x
    if out.shape[1] > stride[0] * stride[1] * x.shape[1]:
        out.zero_()
    cells = padded.unflatten(3, (-1, stride[1])).unflatten(2, (-1, stride[0]))
    _cells(out, x.shape[1], stride).copy_(cells)


def _unfold(folded: torch.Tensor, stride: Any, *, out: torch.Tensor) -> None:
    whole = _cells(folded, out.shape[1], stride).flatten(4, 5).flatten(2, 3)
    out.copy_(whole[:, :, : out.shape[2], : out.shape[3]])


_FOLD = OpKind(
    Form.FILLS, _fold, graph_safe=True, scratch=lambda op: op.operands[-1].nbytes, access=leading(1)
)
_UNFOLD = OpKind(Form.FILLS, _unfold, graph_safe=True)


class _Folded(NamedTuple):
    """Of a view, a geometry and a size. Backward uses what forward folded."""

    view: View


def _folded(b: Builder, x: View, how: Any, padding: Any, size: Any) -> View:
    if (made := b.fact(_Folded, key := (x, how, tuple(size)))) is None:
        shape = (x.shape[0], 8 * ceil_div(x.shape[1] * how.stride[0] * how.stride[1], 8), *size)
        out = b.new(shape, x.dtype, layouts.channels_last(shape))
        b.note(key, made := _Folded(b.call(_FOLD, (x, how.stride, padding), out, name="fold")))
    return made.view


def _window(weight: View, how: Any) -> list[int]:
    return [ceil_div(k, s) for k, s in zip(weight.shape[2:], how.stride)]


def fold_input(b: Builder, x: View, weight: View, how: Any, result: Any) -> View:
    size = [n + k - 1 for n, k in zip(result[2:], _window(weight, how))]
    return _folded(b, x, how, how.padding, size)


def fold_weight(b: Builder, weight: View, how: Any) -> View:
    return _folded(b, weight, how, (0, 0), _window(weight, how))


def unfold_weight(b: Builder, folded: View, weight: View, how: Any) -> View:
    return b.call(_UNFOLD, (folded, how.stride), b.like(weight), name="unfold")
