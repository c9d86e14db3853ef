"""Layer norm and RMS norm, as loops that hold whole rows and so fuse with the residual sum."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ..ir import View, views
from ..ir import strides as layouts
from ..kernels.loop import MAX_ROW
from .base.builder import Builder
from .base.registry import only_backward_reads, rule
from .base.terms import Term, apply, term, varying

aten = torch.ops.aten


def _feature_dims(b: Builder, x: View, features: Sequence[int]) -> list[int] | None:
    if not b.can_fuse(x) or math.prod(features) > MAX_ROW:
        return None
    return list(range(len(x.shape) - len(features), len(x.shape)))


def _in_rows(b: Builder, x: View, dims: list[int]) -> View:
    return x if b.fits_in_rows(x, dims) else b.in_layout(x, layouts.dense(x.shape))


def _affine(value: Term, weight: View | None, bias: View | None = None) -> Term:
    value = value if weight is None else value * weight
    return value if bias is None else value + bias


@rule(aten.native_layer_norm.default)
def layer_norm(
    b: Builder, node: fx.Node, x: View, features: Any, weight: Any, bias: Any, eps: float
) -> Any:
    if (dims := _feature_dims(b, x, features)) is None or not only_backward_reads(node, 1, 2):
        return None
    x, share = _in_rows(b, x, dims), varying(1 / math.prod(features))
    (total,) = b.across("sum", [term(x)], x, dims)
    mean = b.map(term(total) * share, total.dtype)
    centred = term(x) - mean
    (squares,) = b.across("sum", [centred * centred], x, dims)
    rstd = b.map(apply("rsqrt", term(squares) * share + varying(eps)), total.dtype)
    return b.map(_affine(centred * rstd, weight, bias), node.meta["val"][0].dtype), mean, rstd


@rule(aten._fused_rms_norm.default)
def rms_norm(b: Builder, node: fx.Node, x: View, features: Any, weight: Any, eps: Any) -> Any:
    if (dims := _feature_dims(b, x, features)) is None:
        return None
    x, share = _in_rows(b, x, dims), varying(1 / math.prod(features))
    (squares,) = b.across("sum", [term(x) * x], x, dims)
    eps = torch.finfo(squares.dtype).eps if eps is None else eps
    rstd = b.map(apply("rsqrt", term(squares) * share + varying(eps)), squares.dtype)
    return b.map(_affine(term(x) * rstd, weight), node.meta["val"][0].dtype), rstd


def _backward(
    b: Builder,
    node: fx.Node,
    g: View,
    x: View,
    features: Any,
    mean: Any,
    rstd: View,
    weight: Any,
    wanted: Any,
) -> Any:
    if (dims := _feature_dims(b, x, features)) is None or not b.can_fuse(g):
        return None
    x, share = _in_rows(b, x, dims), varying(1 / math.prod(features))
    normed = (term(x) if mean is None else term(x) - mean) * rstd
    scaled = _affine(term(g), weight)
    grads: list[View | None] = [None] * len(wanted)
    if wanted[0]:
        product, *total = b.across(
            "sum", [scaled * normed] + [scaled] * (mean is not None), x, dims
        )
        correction = normed * product + total[0] if total else normed * product
        grads[0] = b.map((scaled - correction * share) * rstd, x.dtype)

    tokens = list(range(dims[0]))
    formulas = {
        at: f for at, f in ((1, term(g) * normed), (2, term(g))) if at < len(wanted) and wanted[at]
    }
    if formulas:
        for at, total_ in zip(formulas, b.sums(list(formulas.values()), x, tokens, wanted[0])):
            grads[at] = b.map(term(views.without(total_, tokens)), node.meta["val"][at].dtype)
    return grads


@rule(aten.native_layer_norm_backward.default)
def layer_norm_backward(b: Builder, node: fx.Node, *args: Any) -> Any:
    g, x, features, mean, rstd, weight, _, wanted = args
    return _backward(b, node, g, x, features, mean, rstd, weight, wanted)


@rule(aten._fused_rms_norm_backward.default)
def rms_norm_backward(b: Builder, node: fx.Node, *args: Any) -> Any:
    g, x, features, rstd, weight, wanted = args
    return _backward(b, node, g, x, features, None, rstd, weight, wanted)
