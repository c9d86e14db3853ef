"""Add neighbouring slices all at once.

The gradient of a concatenation is cut into slices, and each is added to its own running sum. In a
densely connected network that is hundreds of narrow additions, side by side in two tensors.

Batch norm's gradient is `g * scale - offset - (x - mean) * slope`, whose last two factors wait for
sums over `g`. Layers that normalise the same channels have the same `x` and `mean`. So the pass
that takes those sums also adds `g * scale` to the running sum, the small vectors are added by
themselves, and each slice is corrected once, when it is complete.
"""

import functools
import operator
from typing import Any, NamedTuple

import torch
from torch import fx

from ..ir import View, hint, views
from .base.builder import Builder
from .base.registry import rule
from .base.terms import Term, term
from .concatenation import channels_of
from .views import Slice

aten = torch.ops.aten


class _Sum(NamedTuple):
    """Of two sliced tensors: their sum, as far as both reach."""

    total: View


class Uncorrected(NamedTuple):
    """Of a gradient that is `value` times the `scales`, less `offset + (x - mean) * slope`."""

    value: View
    scales: tuple[View, ...]  # these and the next three are vectors, along the channels
    offset: View
    slope: View
    mean: View
    x: View

    def channels(self, start: int, count: int) -> "Uncorrected":
        value, x = (views.narrow(each, 1, start, count) for each in (self.value, self.x))
        offset, slope, mean, *scales = (
            views.narrow(each, 0, start, count)
            for each in (self.offset, self.slope, self.mean, *self.scales)
        )
        return Uncorrected(value, tuple(scales), offset, slope, mean, x)

    def _spread(self, vector: View) -> View:
        return views.along(vector, [1], len(self.x.shape))

    def scaled(self) -> Term:
        return functools.reduce(operator.mul, map(self._spread, self.scales), term(self.value))

    def corrected(self) -> Term:
        offset, slope, mean = map(self._spread, (self.offset, self.slope, self.mean))
        return self.scaled() - offset - (term(self.x) - mean) * slope


def _all_added(piece: fx.Node) -> bool:
    """Whether this is one of many slices of a tensor, each of which is only added to something."""
    siblings = piece.all_input_nodes[0].users if piece.target is aten.slice.Tensor else ()
    return len(siblings) > 2 and all(
        sibling.target is aten.slice.Tensor
        and all(u.target is aten.add.Tensor for u in sibling.users)
        for sibling in siblings
    )


def _goes_on(node: fx.Node) -> bool:
    """Whether more slices will be added to it."""
    adds = (user for user in node.users if user.target is aten.add.Tensor)
    return any(any(map(_all_added, user.all_input_nodes)) for user in adds)


def _added(b: Builder, wholes: tuple[View, View], dim: int) -> View:
    width = min(each.shape[dim] for each in wholes)
    narrow, wide = sorted(wholes, key=lambda each: hint(each.shape[dim]))
    own, other = (b.fact(Uncorrected, each) if dim == 1 else None for each in (narrow, wide))
    if own is None:
        first, second = (views.narrow(each, dim, 0, width) for each in wholes)
        return b.map(term(first) + second, narrow.dtype)
    parts = channels_of(b, own.x)
    if other is None or channels_of(b, other.x)[: len(parts)] != parts:
        rest = term(views.narrow(wide, dim, 0, width))
    else:
        other = other.channels(0, width)
        rest = other.scaled()
        own = own._replace(
            offset=b.map(term(own.offset) + other.offset, own.offset.dtype),
            slope=b.map(term(own.slope) + other.slope, own.slope.dtype),
        )
    own = own._replace(value=b.map(own.scaled() + rest, narrow.dtype), scales=())
    total = b.map(own.corrected(), narrow.dtype)  # which is seldom read
    b.note(total, own)
    return total


@rule(aten.add.Tensor, first=True)
def add_slices(b: Builder, node: fx.Node, x: Any, y: Any, alpha: Any = 1) -> View | None:
    if not (isinstance(x, View) and isinstance(y, View)) or alpha != 1 or not b.can_fuse(x, y):
        return None
    first, second = b.fact(Slice, x), b.fact(Slice, y)
    if (
        not (first and second)
        or first.dim != second.dim
        or (x.shape, x.dtype) != (y.shape, y.dtype)
    ):
        return None
    left, right, dim = first.whole, second.whole, first.dim
    starts = {
        (v.offset - whole.offset) // (whole.strides[dim] or 1)
        for v, whole in ((x, left), (y, right))
    }
    if len(starts) > 1 or not (left.strides[dim] and right.strides[dim]):
        return None
    if (made := b.fact(_Sum, (first, second))) is None:
        if not any(map(_all_added, node.all_input_nodes)):
            return None
        b.note((first, second), made := _Sum(_added(b, (right, left), dim)))
    start, uncorrected = starts.pop(), b.fact(Uncorrected, made.total)
    if uncorrected and not _goes_on(node):
        return b.map(uncorrected.channels(start, x.shape[dim]).corrected(), x.dtype)
    piece = views.narrow(made.total, dim, start, x.shape[dim])
    b.note(piece, Slice(made.total, dim))
    return piece
