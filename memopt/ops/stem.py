"""A strided convolution over very few channels, as a stride-1 convolution over many.

Tensor cores want channels in multiples of 8. Folding each stride-by-stride cell of pixels into
channels turns a 7x7 stride-2 convolution over 3 channels into a 4x4 over 12, padded to 16.
"""

from typing import Any, NamedTuple

import torch

from ..ir import Form, OpKind, View, hint, views
from ..ir import strides as layouts
from ..ir.symbolic import pinned
from ..kernels.fold import Fold, cells
from ..kernels.tiling import ceil_div
from .base.builder import Builder
from .base.kinds import kernel_kind, leading
from .copies import Cast


def applies(b: Builder, x: View, weight: View, how: Any) -> bool:
    few = x.shape[1] < 8 and x.dtype.itemsize <= 4 and how.groups == 1
    strided = min(how.stride) > 1 and how.dilation == (1, 1)
    return b.device.type == "cuda" and few and strided and hint(x.numel) >= 1 << 18


def _fold(x: View, stride: Any, padding: Any, out: View) -> Fold:
    return Fold(x.shape, x.strides, out.shape, stride, padding, (x.dtype, out.dtype))


def _unfold(folded: torch.Tensor, stride: Any, *, out: torch.Tensor) -> None:
    whole = cells(folded, out.shape[1], stride).flatten(4, 5).flatten(2, 3)
    out.copy_(whole[:, :, : out.shape[2], : out.shape[3]])


_FOLD = kernel_kind(_fold, access=leading(1))
_UNFOLD = OpKind(Form.FILLS, _unfold, graph_safe=True)


class _Folded(NamedTuple):
    """Of a view, a geometry and a size. Backward uses what forward folded."""

    view: View


def _folded(b: Builder, x: View, how: Any, padding: Any, size: Any) -> View:
    if (made := b.fact(_Folded, key := (x, how, tuple(size)))) is None:
        source, channels = _uncast(b, x), pinned(x.shape[1])
        source = views.restride(source, (x.shape[0], channels, *x.shape[2:]), source.strides)
        shape = (x.shape[0], 8 * ceil_div(channels * how.stride[0] * how.stride[1], 8), *size)
        out = b.new(shape, x.dtype, layouts.channels_last(shape))
        b.call(_FOLD, (source, how.stride, padding), out, name="fold")
        b.note(key, made := _Folded(out))
    return made.view


def _uncast(b: Builder, x: View) -> View:
    """The kernel can cast too. Training keeps the cast, which is less to save than the fold."""
    cast = b.fact(Cast, x.storage)
    plain = cast and cast.out == x and cast.source.dtype == torch.float32
    return cast.source if cast and plain and not b.trains else x


def _window(weight: View, how: Any) -> list[int]:
    return [ceil_div(k, s) for k, s in zip(weight.shape[2:], how.stride)]


def fold_input(b: Builder, x: View, weight: View, how: Any, result: Any) -> View:
    size = [n + k - 1 for n, k in zip(result[2:], _window(weight, how))]
    return _folded(b, x, how, how.padding, size)


def fold_weight(b: Builder, weight: View, how: Any) -> View:
    return _folded(b, weight, how, (0, 0), _window(weight, how))


def unfold_weight(b: Builder, folded: View, weight: View, how: Any) -> View:
    return b.call(_UNFOLD, (folded, how.stride), b.like(weight), name="unfold")
