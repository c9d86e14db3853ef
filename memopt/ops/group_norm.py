"""Group norm. Each channel is reduced by itself first, which suits either layout."""

from typing import Any

import torch
from torch import fx

from ..ir import View, views
from ..kernels.loop import MAX_ROW
from .base.builder import Builder
from .base.registry import only_backward_reads, rule
from .base.terms import apply, term, varying, where

aten = torch.ops.aten


def _grouped(view: View, dim: int, groups: int) -> View:
    """Split the channels into groups and their members."""
    members, stride = view.shape[dim] // groups, view.strides[dim]
    shape = (*view.shape[:dim], groups, members, *view.shape[dim + 1 :])
    return views.restride(view, shape, (*view.strides[:dim], stride * members, *view.strides[dim:]))


def _operands(x: View, groups: int, *vectors: View | None) -> tuple[View, list[int], list[Any]]:
    x = _grouped(x, 1, groups)
    rank = len(x.shape)
    spread = [v and views.along(_grouped(v, 0, groups), [1, 2], rank) for v in vectors]
    return x, list(range(3, rank)), spread


@rule(aten.native_group_norm.default)
def forward(b: Builder, node: fx.Node, given: View, weight: Any, bias: Any, *rest: Any) -> Any:
    _, channels, pixels, groups, eps = rest
    if not b.can_fuse(given) or channels // groups > MAX_ROW or not only_backward_reads(node, 1, 2):
        return None
    x, space, (weight, bias) = _operands(given, groups, weight, bias)
    means, m2s = b.moments(x, space)
    share = varying(groups / channels)
    (mean,) = b.across("sum", [term(means) * share], means, [2])
    gap = term(means) - mean
    (variance,) = b.across(
        "sum", [(term(m2s) * varying(1 / pixels) + gap * gap) * share], means, [2]
    )
    rstd = b.map(apply("rsqrt", term(variance) + varying(eps)), mean.dtype)
    # One value a channel, so that the large loop need not know about groups.
    centre, scale, shift = (b.like(means) for _ in range(3))
    gain, offset = (
        term(rstd) if weight is None else term(rstd) * weight,
        0 if bias is None else bias,
    )
    # ATen scales before it subtracts, which loses precision, and gives NaN for an infinite scale.
    finite = apply("eq", gain * 0, 0)
    b.assign(
        (centre, where(finite, mean, 0)),
        (scale, gain),
        (shift, where(finite, offset, term(offset) - gain * mean)),
    )
    out = b.like(given, node.meta["val"][0].dtype)
    b.assign((_grouped(out, 1, groups), (term(x) - centre) * scale + shift))
    return out, views.without(mean, [2, *space]), views.without(rstd, [2, *space])


@rule(aten.native_group_norm_backward.default)
def backward(
    b: Builder, node: fx.Node, g: View, given: View, mean: View, rstd: View, *rest: Any
) -> Any:
    weight, _, channels, pixels, groups, wanted = rest
    if not b.can_fuse(g, given) or channels // groups > MAX_ROW:
        return None
    x, space, (weight,) = _operands(given, groups, weight)
    g = _grouped(g, 1, groups)
    mean, rstd = (views.along(each, [0, 1], len(x.shape)) for each in (mean, rstd))
    centre = b.new((*x.shape[:3], *[1] * len(space)), mean.dtype)
    b.assign((centre, term(mean)))
    total, product = b.sums([term(g), term(g) * (term(x) - centre)], x, space)

    gain = term(1 if weight is None else weight)
    share = varying(groups / channels / pixels)
    parts = [gain * total, gain * product, gain * (term(product) + term(centre) * total)]
    plain, centred, raw = map(term, b.across("sum", [each * share for each in parts], total, [2]))
    # As in forward, ATen's order of operations is followed only where it turns infinity into NaN.
    finite, cube = apply("eq", plain * 0, 0), term(rstd) * rstd * rstd
    raw_slope = (raw - plain * centre) * cube
    origin, scale, shift, slope = (b.like(total) for _ in range(4))
    b.assign(
        (origin, where(finite, centre, 0)),
        (scale, gain * rstd),
        (shift, plain * rstd - where(finite, 0, raw_slope * centre)),
        (slope, where(finite, centred * cube, raw_slope)),
    )
    out = b.like(given)
    b.assign((_grouped(out, 1, groups), term(g) * scale - shift - (term(x) - origin) * slope))

    grads: list[View | None] = [out]
    for at, formula in ((1, term(product) * rstd), (2, term(total))):
        if wanted[at]:
            summed = b.reshape(b.sums([formula], total, [0])[0], [channels])
        grads.append(b.map(term(summed), node.meta["val"][at].dtype) if wanted[at] else None)
    return grads
