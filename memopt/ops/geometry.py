"""What each of ATen's view operators does to a shape, strides and an offset."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..ir import View
from ..ir.views import narrow, permute, restride, without

aten = torch.ops.aten


def _transposed(x: View, a: int = 0, b: int = -1) -> View:
    order = list(range(len(x.shape)))
    if order:
        order[a], order[b] = order[b], order[a]
    return permute(x, *order)


def _expanded(x: View, size: Sequence[int], implicit: bool = False) -> View:
    shape, strides = list(x.shape), list(x.strides)
    while len(shape) < len(size):
        strides.insert(0, shape[0] * strides[0] if shape else 0)
        shape.insert(0, 1)
    grows = [old == 1 and new not in (1, -1) for old, new in zip(shape, size)]
    shape = [new if grown else old for old, new, grown in zip(shape, size, grows)]
    return restride(x, shape, [0 if grown else stride for stride, grown in zip(strides, grows)])


def _sliced(x: View, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> View:
    dim %= len(x.shape)
    size = x.shape[dim]
    start, end = (
        default if at is None else min(size, max(0, at + size if at < 0 else at))
        for at, default in ((start, 0), (end, size))
    )
    part = narrow(x, dim, start, (max(start, end) - start + step - 1) // step)
    return restride(
        part, part.shape, [s * step if d == dim else s for d, s in enumerate(x.strides)]
    )


def _selected(x: View, dim: int, index: int) -> View:
    dim %= len(x.shape)
    return without(narrow(x, dim, index + x.shape[dim] if index < 0 else index, 1), [dim])


def _squeezed(x: View, dim: Any = None) -> View:
    rank = len(x.shape)
    dims = range(rank) if dim is None else [dim] if isinstance(dim, int) else dim
    return without(x, [d % rank for d in dims if rank and x.shape[d] == 1])


def _unsqueezed(x: View, dim: int) -> View:
    dim %= len(x.shape) + 1
    stride = x.shape[dim] * x.strides[dim] if dim < len(x.shape) else 1
    shape = (*x.shape[:dim], 1, *x.shape[dim:])
    return restride(x, shape, (*x.strides[:dim], stride, *x.strides[dim:]))


def _in_pieces(x: View, sizes: Sequence[int], dim: int = 0) -> list[View]:
    starts = itertools.accumulate(sizes, initial=0)
    return [narrow(x, dim % len(x.shape), start, size) for start, size in zip(starts, sizes)]


def _split(x: View, size: int, dim: int = 0) -> list[View]:
    full = max(0, int((x.shape[dim] - 1) // size)) if size else 0
    return _in_pieces(x, [size] * full + [x.shape[dim] - full * size], dim)


def _diagonal(x: View, offset: int = 0, dim1: int = 0, dim2: int = 1) -> View:
    a, b = dim1 % len(x.shape), dim2 % len(x.shape)
    down, across = max(0, -offset), max(0, offset)
    size, rest = max(0, min(x.shape[a] - down, x.shape[b] - across)), without(x, [a, b])
    shift = down * x.strides[a] + across * x.strides[b] if size else 0
    return restride(x, (*rest.shape, size), (*rest.strides, x.strides[a] + x.strides[b]), shift)


def _windows(x: View, dimension: int, size: int, step: int) -> View:
    if not x.shape:
        return restride(x, (size,), (1,))
    shape, strides = [*x.shape, size], [*x.strides, x.strides[dimension]]
    dim = dimension % len(x.shape)
    shape[dim], strides[dim] = (shape[dim] - size) // step + 1, strides[dim] * step
    return restride(x, shape, strides)


GEOMETRY: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys([aten.alias, aten.detach, aten.lift_fresh], lambda x: x),
    **dict.fromkeys([aten.t, aten.transpose], _transposed),
    **dict.fromkeys([aten.split, aten.unsafe_split], _split),
    **dict.fromkeys([aten.split_with_sizes, aten.unsafe_split_with_sizes], _in_pieces),
    aten.permute: lambda x, dims: permute(x, *dims),
    aten.expand: _expanded,
    aten.slice: _sliced,
    aten.select: _selected,
    aten.unbind: lambda x, dim=0: [_selected(x, dim, at) for at in range(x.shape[dim])],
    aten.squeeze: _squeezed,
    aten.unsqueeze: _unsqueezed,
    aten.diagonal: _diagonal,
    aten.unfold: _windows,
}
