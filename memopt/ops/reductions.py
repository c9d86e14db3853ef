"""Sums, means and softmax, and the operators that ATen runs along one dimension."""

import dataclasses
import functools
import math
import operator
from typing import Any

import torch
from torch import fx

from .. import compat
from ..ir import Op, Place, Places, View, hint, is_symbolic, map_views, views, views_in
from ..ir import strides as layouts
from .base.builder import FLOATS, Builder, Mapped, accumulator
from .base.library import ATEN
from .base.registry import rule
from .base.terms import apply, term, varying, where
from .cross_entropy import WIDE

aten = torch.ops.aten
_FEW = 8  # slices that are added up in one pass, such as the heads that share a key
_STEPS_FROM_A_NORM = 4  # itself, a residual sum, a cast and dropout


def _by_rows(op: Op, operand: View, place: Place) -> Places | None:
    return None if place.dim else dict.fromkeys(op.operands, place)


_ALONG = dataclasses.replace(ATEN, access=_by_rows)
_WITH_A_COPY = dataclasses.replace(_ALONG, workspace=lambda op, measured: op.args[0].nbytes)
_ALONG_ONE_DIM = {aten.logsumexp.default: _WITH_A_COPY} | dict.fromkeys(
    (
        *(aten._softmax.default, aten._softmax_backward_data.default),
        *(aten._log_softmax.default, aten._log_softmax_backward_data.default),
        *(aten.argmax.default, aten.amax.default, aten.max.dim),
        *(aten.gather.default, aten.scatter_add.default, aten.scatter.src),
    ),
    _ALONG,
)


def _beside_row_sums(b: Builder, node: fx.Node, x: View, dims: list[int]) -> bool:
    """Whether it may join a norm's backward: as its weight's gradient, or that of a bias before."""
    last, of_product = len(x.shape) - 1, node.all_input_nodes[0].target is aten.mul.Tensor
    of_columns = b.backward and dims == list(range(last)) and b.fits_in_rows(x, [last])
    return of_columns and (of_product or _scaled_by_row(b, x, x.shape[last], _STEPS_FROM_A_NORM))


def _scaled_by_row(b: Builder, x: View, width: int, steps: int) -> bool:
    """Whether so few elementwise steps of backward make it from a number for each of its rows."""
    if not (steps and (mapped := b.fact(Mapped, x.storage)) and mapped.stage[0]):
        return False
    return any(
        (each.shape[-1:] == (1,) and hint(each.numel * width) == hint(x.numel))
        or _scaled_by_row(b, each, width, steps - 1)
        for each in mapped.value.views()
    )


def _total(b: Builder, node: fx.Node, x: View, dims: Any, keepdim: bool, mean: bool) -> View | None:
    result = node.meta["val"]
    if not b.can_fuse(x) or not x.shape or result.dtype not in (x.dtype, torch.float32):
        return None
    if x.dtype not in FLOATS or x.dtype.itemsize > result.dtype.itemsize:
        return None
    dims = sorted(dim % len(x.shape) for dim in dims or range(len(x.shape)))
    few = len(dims) == 1 and not is_symbolic(x.shape[dims[0]]) and 1 < x.shape[dims[0]] <= _FEW
    if few and not b.fact(Mapped, x.storage) and not b.fits_in_rows(x, dims):
        parts = (term(views.narrow(x, dims[0], at, 1)) for at in range(x.shape[dims[0]]))
        total = b.map(functools.reduce(operator.add, parts), accumulator(x.dtype))
    else:
        (total,) = b.sums([term(x)], x, dims, whole_rows=_beside_row_sums(b, node, x, dims))
    if mean or total.dtype != result.dtype:
        share = varying(1 / math.prod(x.shape[dim] for dim in dims))
        total = b.map(term(total) * share if mean else term(total), result.dtype)
    return total if keepdim else views.without(total, dims)


@rule(aten.sum.default, aten.sum.dim_IntList)
def sum_(b: Builder, node: fx.Node, x: View, dim: Any = (), keepdim: bool = False, **_: Any) -> Any:
    return _total(b, node, x, dim, keepdim, mean=False)


@rule(aten.mean.default, aten.mean.dim)
def mean(b: Builder, node: fx.Node, x: View, dim: Any = (), keepdim: bool = False, **_: Any) -> Any:
    return _total(b, node, x, dim, keepdim, mean=True)


def _is_row(b: Builder, x: View, dim: int) -> bool:
    return b.can_fuse(x) and bool(x.shape) and b.fits_in_rows(x, [dim % len(x.shape)])


@rule(aten._softmax.default, aten._safe_softmax.default)
def softmax(b: Builder, node: fx.Node, x: View, dim: int, *_: Any, **__: Any) -> View | None:
    dtype = node.meta["val"].dtype
    if not _is_row(b, x, dim) or dtype.itemsize < x.dtype.itemsize:
        return None
    dims = [dim % len(x.shape)]
    (top,) = b.across("max", [term(x)], x, dims)
    # There a row that is all masked gives zeros. Its maximum cannot tell, as that may skip a NaN.
    safe = node.target is aten._safe_softmax.default
    shift = where(apply("eq", top, -math.inf), 0, top) if safe else term(top)
    weight = apply("exp", term(x) - shift)
    (total,) = b.across("sum", [weight], x, dims)
    share = weight / total
    return b.map(where(apply("eq", total, 0), 0, share) if safe else share, dtype)


@rule(aten._softmax_backward_data.default)
def softmax_backward(b: Builder, node: fx.Node, g: View, y: View, dim: int, dtype: Any) -> Any:
    if not (_is_row(b, y, dim) and b.can_fuse(g)):
        return None
    (total,) = b.across("sum", [term(g) * y], y, [dim % len(y.shape)])
    return b.map(term(y) * (term(g) - total), node.meta["val"].dtype)


@rule(*_ALONG_ONE_DIM)
def along_wide_rows(b: Builder, node: fx.Node, *args: Any, **kwargs: Any) -> Any:
    """ATen runs it on matrices, so that any number of rows can be taken at a time."""
    op: Any = node.target
    tensors, traced = views_in(args), b.traced(node)
    x, dim = tensors[0], compat.operators.argument(op, args, kwargs, "dim")
    last = len(x.shape) - 1
    if last < 1 or dim not in (-1, last, [-1], [last]) or hint(x.shape[-1]) < WIDE or not x.numel:
        return None
    results = traced if isinstance(traced, list) else [traced]
    if any(view.shape[:last] != x.shape[:last] for view in tensors) or "dim" in kwargs:
        return None
    if not all(layouts.same_layout(v.shape, v.strides, layouts.dense(v.shape)) for v in results):
        return None
    rows = math.prod(x.shape[:last])

    def matrix(view: View) -> View:
        return b.reshape(view, (rows, *view.shape[last:]))

    outs = [b.new(view.shape, view.dtype, device=view.device) for view in results]
    along = -1 if isinstance(dim, int) else [-1]
    given = compat.operators.with_argument(op, map_views(args, matrix), "dim", along)
    kind = dataclasses.replace(_ALONG_ONE_DIM[op], run=op)
    b.emit(kind, given, list(map(matrix, outs)), kwargs=kwargs)
    return outs if isinstance(traced, list) else outs[0]
