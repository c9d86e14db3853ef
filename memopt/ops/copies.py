"""Operators that only move or convert data: casts, clones, fills, writes to a part."""

from typing import Any, NamedTuple

import torch
from torch import fx

from ..ir import Form, Op, OpKind, Place, Places, View, views
from ..ir import strides as layouts
from .base.builder import COPY, FLOATS, Builder
from .base.library import any_dense_layout, describe
from .base.registry import rule
from .base.terms import apply, index, integer, raw, term, varying, where
from .geometry import GEOMETRY
from .views import strided

aten = torch.ops.aten
describe("constant_pad_nd", OpKind(Form.ALLOCATES, graph_safe=True), accepts=any_dense_layout)


class Cast(NamedTuple):
    """Of a storage that holds another's values in a new dtype."""

    out: View
    source: View


class _Converted(NamedTuple):
    """Of a view, a dtype and a stage: its values in that dtype."""

    view: View


@rule(aten.clone.default)
def clone(b: Builder, node: fx.Node, x: View, memory_format: Any = None) -> View | None:
    # Nothing is ever overwritten while it is needed, and whoever needs a layout asks for it.
    # But the caller may change an input, and a clone of a slice frees the rest.
    shared = x.storage in b.inputs or any(user.op == "output" for user in node.users)
    if not shared and x.nbytes == x.storage.size and layouts.is_dense(x.shape, x.strides):
        return x
    return b.copy(x, b.new(x.shape, x.dtype, b.traced(node).strides, x.device))


@rule(aten._to_copy.default)
def to_copy(b: Builder, node: fx.Node, x: View, **options: Any) -> View | None:
    result = node.meta["val"]
    if not b.can_fuse(x) or result.device != x.device or result.dtype not in FLOATS:
        return None
    if options.get("pin_memory"):
        return None
    # Autocast converts a tensor anew for each of its users, and adapters convert there and back.
    key, private = (x, result.dtype, b.stage), node not in b.returned
    if private and (made := b.fact(_Converted, key)):
        return made.view
    narrow = before_widening(b, x)
    if private and narrow.dtype == result.dtype != x.dtype and not b.is_callers(narrow):
        return narrow
    out = b.map(raw(x), result.dtype)
    b.note(out.storage, Cast(out, x))
    if private:
        b.note(key, _Converted(out))
    return out


def before_widening(b: Builder, view: View) -> View:
    """The same values in the narrower dtype that they were cast from, if they were."""
    if (cast := b.fact(Cast, view.storage)) is None:
        return view
    out, source = cast
    if source.dtype not in FLOATS or source.dtype.itemsize >= view.dtype.itemsize:
        return view
    whole = all(
        v.numel == out.numel and layouts.same_layout(v.shape, v.strides, layouts.dense(v.shape))
        for v in (out, view)
    )
    narrow = views.reshaped(source, view.shape) if whole else None
    # The cast may also have closed gaps, and kernels walk a row element by element.
    return narrow if narrow and narrow.strides[-1:] in ((), (1,)) else view


@rule(aten.copy.default)
def copy(b: Builder, node: fx.Node, like: View, x: View, non_blocking: bool = False) -> View:
    if b.can_fuse(like, x) and like.dtype in FLOATS:
        return b.map(raw(x), like.dtype, like.shape)
    return b.call(COPY, (x,), b.like(like))


# ATen's own `copy` and `*_scatter` clone the whole storage behind their argument, which for a
# tensor in an arena is the arena. So these never go to ATen.
_SCATTERS: dict[Any, Any] = {
    aten.slice_scatter.default: GEOMETRY[aten.slice],
    aten.select_scatter.default: GEOMETRY[aten.select],
    aten.diagonal_scatter.default: GEOMETRY[aten.diagonal],
}


def _patched(base: torch.Tensor, patch: torch.Tensor, *where: Any, out: torch.Tensor) -> None:
    shape, strides, shift = where
    out.copy_(base).as_strided(shape, strides, out.storage_offset() + shift).copy_(patch)


_PATCH = OpKind(Form.FILLS, _patched)


def _scatter(b: Builder, base: View, patch: View, out: View, part: View) -> View:
    if part.numel == out.numel and layouts.is_dense(part.shape, part.strides):
        b.copy(patch, part)
        return out
    return b.call(_PATCH, (base, patch, part.shape, part.strides, part.offset), out)


@rule(*_SCATTERS)
def scatter(b: Builder, node: fx.Node, base: View, patch: View, *args: Any, **kwargs: Any) -> View:
    out = b.like(base)
    return _scatter(b, base, patch, out, _SCATTERS[node.target](out, *args, **kwargs))


@rule(aten.as_strided_scatter.default)
def scatter_strided(b: Builder, node: fx.Node, base: View, patch: View, *args: Any) -> View:
    source, offset = node.all_input_nodes[0], (*node.args, None)[4]
    shift = 0 if offset is None else b.number(offset - source.meta["val"].storage_offset())
    traced = b.traced(source)
    out = b.new(base.shape, base.dtype, traced.strides, base.device)
    return _scatter(b, base, patch, out, strided(out, traced, args[0], args[1], shift))


def _constant(b: Builder, node: fx.Node, value: Any) -> View | None:
    result = b.traced(node)
    if result.device != b.device or result.dtype not in FLOATS or not result.numel:
        return None
    if isinstance(value, View) or not layouts.is_dense(result.shape, result.strides):
        return None
    out = b.new(result.shape, result.dtype, result.strides)
    b.assign((out, varying(value)))
    return out


rule(aten.zeros_like, aten.new_zeros, aten.zeros)(lambda b, node, *_, **__: _constant(b, node, 0))
rule(aten.ones_like, aten.new_ones, aten.ones)(lambda b, node, *_, **__: _constant(b, node, 1))
rule(aten.fill.Scalar, aten.full_like, aten.full.default)(
    lambda b, node, _, value, **__: _constant(b, node, value)
)


@rule(aten.select_backward.default)
def select_backward(
    b: Builder, node: fx.Node, g: View, shape: Any, dim: int, at: int
) -> View | None:
    if not b.can_fuse(g):
        return None
    dim %= len(shape)
    spread = views.along(g, [d for d in range(len(shape)) if d != dim], len(shape))
    chosen = apply("eq", index(dim), integer(at + shape[dim] if at < 0 else at))
    return b.map(where(chosen, term(spread), 0), g.dtype, shape)


def _among_zeros(part: torch.Tensor, *where: Any, out: torch.Tensor) -> None:
    aten.slice(out.zero_(), *where).copy_(part)


def _other_dims(op: Op, operand: View, place: Place) -> Places | None:
    return None if place.dim == op.args[1] else dict.fromkeys(op.operands, place)


_AMONG_ZEROS = OpKind(Form.FILLS, _among_zeros, graph_safe=True, access=_other_dims)


@rule(aten.slice_backward.default)
def slice_backward(b: Builder, node: fx.Node, g: View, shape: Any, dim: int, *span: Any) -> View:
    if g.shape == tuple(shape):
        return g
    out = b.new(shape, g.dtype, device=g.device)
    return b.call(_AMONG_ZEROS, (g, dim % len(shape), *span), out)
