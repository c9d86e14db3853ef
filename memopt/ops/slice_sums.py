"""Add neighbouring slices all at once.

The gradient of a concatenation is cut into slices, and each is added to its own running sum. In a
densely connected network that is hundreds of narrow additions, side by side in two tensors.
"""

from typing import Any, NamedTuple

import torch
from torch import fx

from ..ir import View, views
from .base.builder import Builder
from .base.registry import rule
from .base.terms import term
from .views import Slice

aten = torch.ops.aten


class _Sum(NamedTuple):
    """Of two sliced tensors: their sum, as far as both reach."""

    total: View


def _all_added(piece: fx.Node) -> bool:
    """Whether this is one of many slices of a tensor, each of which is only added to something."""
    siblings = piece.all_input_nodes[0].users if piece.target is aten.slice.Tensor else ()
    return len(siblings) > 2 and all(
        sibling.target is aten.slice.Tensor
        and all(u.target is aten.add.Tensor for u in sibling.users)
        for sibling in siblings
    )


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
        width = min(left.shape[dim], right.shape[dim])
        parts = [views.narrow(each, dim, 0, width) for each in (right, left)]
        b.note((first, second), made := _Sum(b.map(term(parts[0]) + parts[1], x.dtype)))
    piece = views.narrow(made.total, dim, starts.pop(), x.shape[dim])
    b.note(piece, Slice(made.total, dim))
    return piece
