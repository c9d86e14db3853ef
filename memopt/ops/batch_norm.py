"""Batch norm in three steps: statistics, which run once and are kept; apply, which is free to
recompute; and backward, a reduction and then an elementwise pass.

The input is never recovered from the output, since a scale may be zero.
"""

import itertools
from typing import Any, NamedTuple

import torch
from torch import fx

from ..ir import View, hint, views
from .base.builder import Builder, accumulator
from .base.registry import only_backward_reads, rule
from .base.terms import Term, apply, term, varying
from .concatenation import channels_of, join_pairs
from .slice_sums import Uncorrected

aten = torch.ops.aten
_WORTH_REUSING = 8 << 20  # bytes: reading fewer takes less time than two more launches


class _Moments(NamedTuple):
    """Of tensors side by side: each channel's mean, and its sum of squared deviations."""

    mean: View
    m2: View


def _per_channel(x: View, vector: View) -> View:
    return views.along(vector, [1], len(x.shape))


def _other_dims(x: View) -> list[int]:
    return [0, *range(2, len(x.shape))]


def _times(value: Term, factor: View | None) -> Term:
    return value if factor is None else value * factor


def _apply(b: Builder, x: View, mean: View, scale: View, bias: View | None) -> View:
    # Subtracting first keeps precision when the mean is large.
    y = (term(x) - _per_channel(x, mean)) * _per_channel(x, scale)
    return b.map(y if bias is None else y + _per_channel(x, bias), x.dtype)


def _measured(b: Builder, x: View) -> _Moments:
    return _Moments(*(views.without(v, _other_dims(x)) for v in b.moments(x, _other_dims(x))))


def _moments(b: Builder, x: View) -> _Moments:
    """In a dense block, an earlier layer has measured all channels but those at one end."""
    parts, found = channels_of(b, x), None
    for count, leads in itertools.product(range(len(parts) - 1, 0, -1), (True, False)):
        old, new = (parts[:count], parts[count:]) if leads else (parts[-count:], parts[:-count])
        known = b.fact(_Moments, old)
        if known and hint(sum(part.nbytes for part in old)) >= _WORTH_REUSING:
            width = known.mean.numel
            rest = views.narrow(x, 1, width * leads, x.shape[1] - width)
            others = _measured(b, rest if new[1:] else new[0])
            found = _Moments(*join_pairs(b, *((known, others) if leads else (others, known))))
            break
    b.note(parts, found := found or _measured(b, x))
    return found


@rule(aten._native_batch_norm_legit_functional.default, aten._native_batch_norm_legit.no_stats)
def training(b: Builder, node: fx.Node, x: View, weight: Any, bias: Any, *rest: Any) -> Any:
    *running, is_training, momentum, eps = rest
    count = x.numel // (x.shape[1] or 1)
    if not b.can_fuse(x) or not is_training or count < 2 or not only_backward_reads(node, 1, 2):
        return None
    mean, m2 = _moments(b, x)
    invstd = b.map(apply("rsqrt", term(m2) * varying(1 / count) + varying(eps)), mean.dtype)
    scale = b.map(_times(term(invstd), weight), mean.dtype)
    news = term(mean), term(m2) * varying(1 / (count - 1))
    updated = [b.like(old) for old in running]
    mixed = (
        term(old) * varying(1 - momentum) + new * varying(momentum)
        for old, new in zip(running, news)
    )
    if running:  # in one loop, which then joins that of the scale
        b.assign(*zip(updated, mixed))
    return _apply(b, x, mean, scale, bias), mean, invstd, *updated


@rule(aten._native_batch_norm_legit_no_training.default)
def frozen(b: Builder, node: fx.Node, x: View, weight: Any, bias: Any, *rest: Any) -> Any:
    running_mean, running_var, _, eps = rest
    if not b.can_fuse(x) or not only_backward_reads(node, 1, 2):
        return None
    # Backward uses these copies, because a training call may update the buffers meanwhile.
    mean, invstd, scale = (b.new(x.shape[1:2], accumulator(x.dtype)) for _ in range(3))
    inverse = apply("rsqrt", term(running_var) + varying(eps))
    b.assign((mean, term(running_mean)), (invstd, inverse), (scale, _times(term(invstd), weight)))
    return _apply(b, x, mean, scale, bias), mean, invstd


@rule(aten.native_batch_norm_backward.default)
def backward(b: Builder, node: fx.Node, g: View, x: View, weight: Any, *rest: Any) -> Any:
    _, _, mean, invstd, is_training, _, wanted = rest
    if not b.can_fuse(g, x) or mean is None or mean.shape != x.shape[1:2]:
        return None
    dims, share = _other_dims(x), varying(x.shape[1] / x.numel)
    centred = term(x) - _per_channel(x, mean)
    total, product = (
        views.without(each, dims) for each in b.sums([term(g), term(g) * centred], x, dims)
    )

    dtype = mean.dtype if weight is None else weight.dtype
    grad_weight = b.map(term(product) * invstd, dtype) if wanted[1] else None
    grad_bias = b.map(term(total), dtype) if wanted[2] else None
    scale = term(_per_channel(x, invstd))
    scale = scale if weight is None else scale * _per_channel(x, weight)
    if not is_training:
        return b.map(term(g) * scale, x.dtype), grad_weight, grad_bias
    shift = b.map(term(total) * share, mean.dtype)
    slope = b.map(term(product) * share * invstd * invstd, mean.dtype)
    grad = (term(g) - _per_channel(x, shift) - centred * _per_channel(x, slope)) * scale
    result = b.map(grad, x.dtype)
    if len(channels_of(b, x)) > 1:
        offset, slope = (
            b.map(_times(term(each) * invstd, weight), mean.dtype) for each in (shift, slope)
        )
        scales = (invstd,) if weight is None else (invstd, weight)
        b.note(result, Uncorrected(g, scales, offset, slope, mean, x))
    return result, grad_weight, grad_bias
