"""Exchange the halves of each row inside a loop, as rotary embeddings do.

A row is walked as two dimensions, and the outer index picks a half. So neither the halves nor the
tensor that joins them is ever stored.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ..ir import View, views
from ..ir import strides as layouts
from .base.builder import FLOATS, Builder, Mapped
from .base.registry import rule
from .base.terms import Term, apply, index, integer, raw, rounded, term, where
from .geometry import GEOMETRY

aten = torch.ops.aten
_CHEAP = {"load", "literal", "scalar", "cast", "neg", "mul"}


def _largest(value: Term) -> list[View]:
    """The operands that are not broadcast."""
    full = (v for v in value.views() if all(s or n == 1 for n, s in zip(v.shape, v.strides)))
    return list(dict.fromkeys(full))


def _formula(b: Builder, view: View) -> Term:
    """The view's values from an earlier tensor, where working them out reads no more."""
    made, whole = b.fact(Mapped, view.storage), view.nbytes == view.storage.size
    # In forward, the tensor that was halved is stored in any case.
    if not (
        made and made.stage == b.stage and made.value.ops() <= _CHEAP and (whole or b.backward)
    ):
        return raw(view)
    parts: dict[View, View] = {}
    for operand in made.value.views():
        spread = GEOMETRY[aten.expand](operand, made.out.shape)
        if (part := views.on_source(view, made.out, spread)) is None:
            return raw(view)
        parts[operand] = part
    largest = _largest(made.value.reading(lambda operand: raw(parts[operand])))
    if len(largest) != 1:
        return raw(view)
    deeper = {largest[0]: _formula(b, largest[0])} if whole else {}
    return rounded(made.value.reading(lambda v: deeper.get(parts[v], raw(parts[v]))), view.dtype)


def _joined(b: Builder, halves: Sequence[Term], shape: Sequence[int], dtype: torch.dtype) -> View:
    """In the layout of the halves' source."""
    source = next(view for half in halves for view in _largest(half))
    out = b.new(shape, dtype, layouts.dense(shape, layouts.order_of(source.strides)))
    half, step, dim = shape[-1] // 2, out.strides[-1], len(shape) - 1
    in_two = views.restride(out, (*shape[:-1], 2, half), (*out.strides[:-1], half * step, step))
    spread = (each.reading(lambda v: raw(GEOMETRY[aten.unsqueeze](v, dim))) for each in halves)
    b.assign((in_two, where(apply("eq", index(dim), integer(0)), *spread)))
    return out


@rule(aten.cat.default, first=True)
def exchanged(b: Builder, node: fx.Node, parts: Sequence[View], dim: int = 0) -> View | None:
    result = b.traced(node)
    alike = len(parts) == 2 and len({(part.shape, part.dtype) for part in parts}) == 1
    in_rows = dim in (-1, len(result.shape) - 1)
    if not (alike and in_rows and result.dtype in FLOATS and b.can_fuse(*parts)):
        return None
    halves = [_formula(b, part) for part in parts]
    first, second = ({view.storage for view in _largest(half)} for half in halves)
    if not first or first != second:
        return None
    return _joined(b, halves, result.shape, result.dtype)


@rule(aten.slice_backward.default, first=True)
def beside_zeros(
    b: Builder, node: fx.Node, g: View, shape: Any, dim: int, start: Any, end: Any, step: int
) -> View | None:
    if dim not in (-1, len(shape) - 1) or step != 1 or shape[-1] != 2 * g.shape[-1]:
        return None
    value, starts = _formula(b, g), (0, g.shape[-1], -g.shape[-1])
    if start not in starts or not (b.can_fuse(g) and _largest(value)):
        return None
    halves = [value, term(0)] if start == 0 else [term(0), value]
    return _joined(b, halves, shape, g.dtype)
