"""Sums, means and softmax."""

import math
from typing import Any

import torch
from torch import fx

from ..ir import View, views
from .base.builder import FLOATS, Builder
from .base.registry import rule
from .base.terms import apply, term, varying, where

aten = torch.ops.aten


def _total(b: Builder, node: fx.Node, x: View, dims: Any, keepdim: bool, mean: bool) -> View | None:
    result = node.meta["val"]
    if not b.can_fuse(x) or not x.shape or result.dtype not in (x.dtype, torch.float32):
        return None
    if x.dtype not in FLOATS or x.dtype.itemsize > result.dtype.itemsize:
        return None
    dims = sorted(dim % len(x.shape) for dim in dims or range(len(x.shape)))
    (total,) = b.sums([term(x)], x, dims)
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
