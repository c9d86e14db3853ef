"""Softmax cross-entropy, from the logits in their own dtype and two floats a row.

Log-probabilities become `logits - log_sum_exp`. That is elementwise, so it is inlined into the
gradient and never stored.
"""

from typing import Any

import torch
from torch import fx

from ... import strides as layouts
from ...ir import View
from ...kernels.log_sum_exp import LogSumExp
from .. import views
from ..builder import Builder, accumulator
from ..terms import apply, index, integer, raw, rounded, term, where
from .copies import before_widening
from .registry import rule

aten = torch.ops.aten
_NONE, _MEAN = 0, 1  # ATen's numbers for reductions


@rule(aten._log_softmax.default)
def log_softmax(b: Builder, node: fx.Node, x: View, dim: int, half_to_float: bool) -> View | None:
    if not b.can_fuse(x) or len(x.shape) != 2 or dim % 2 != 1 or x.strides[1] != 1:
        return None
    logits = before_widening(b, x)
    top, rest = norm = [b.new((x.shape[0],), accumulator(x.dtype)) for _ in range(2)]
    b.kernel(LogSumExp(x.shape[0], x.shape[1], logits.strides[0], logits.dtype), [logits], norm)
    out = b.new(x.shape, node.meta["val"].dtype)
    b.assign((out, term(logits) - views.along(top, [0], 2) - views.along(rest, [0], 2)))
    b.facts["log-softmax of", out.storage] = (out, logits, top, rest)
    return out


def pick(logits: torch.Tensor, target: torch.Tensor, ignored: int) -> torch.Tensor:
    return logits.gather(1, target.masked_fill(target == ignored, 0)[:, None])[:, 0]


@rule(aten.nll_loss_forward.default)
def nll_loss(
    b: Builder, node: fx.Node, x: View, target: View, weight: Any, reduction: int, ignored: int
) -> Any:
    narrow = before_widening(b, x)
    made, logits, top, rest = b.facts.get(("log-softmax of", narrow.storage), (None,) * 4)
    if made != narrow or weight is not None or target.dtype != torch.int64:
        return None
    picked = b.call(pick, (logits, target, ignored), b.new(top.shape, logits.dtype))
    counts = apply("ne", raw(target), integer(ignored))
    losses = where(counts, rounded(term(top) - picked + rest, made.dtype), 0)
    total, count = b.sums([losses, where(counts, 1, 0)], top, [0])
    if reduction != _NONE:
        losses = term(total) / count if reduction == _MEAN else term(total)
    loss = b.map(losses, x.dtype)
    return loss if reduction == _NONE else views.without(loss, [0]), views.without(count, [0])


@rule(aten.nll_loss_backward.default)
def nll_loss_backward(b: Builder, node: fx.Node, g: View, x: View, target: View, *rest: Any) -> Any:
    weight, reduction, ignored, count = rest
    if (
        not b.can_fuse(g, x)
        or len(x.shape) != 2
        or weight is not None
        or target.dtype != torch.int64
    ):
        return None
    share = -term(g) / count if reduction == _MEAN else -term(g)
    rows = b.map(where(apply("ne", raw(target), integer(ignored)), share, 0), x.dtype, target.shape)
    rows, target = (views.along(each, [0], 2) for each in (rows, target))
    out = b.new(x.shape, x.dtype)
    b.assign((out, where(apply("eq", index(1), raw(target)), rows, 0)))
    b.facts["row sums of", out.storage] = (out, rows)
    return out


@rule(aten._log_softmax_backward_data.default)
def log_softmax_backward(b: Builder, node: fx.Node, g: View, y: View, dim: int, dtype: Any) -> Any:
    if not b.can_fuse(g, y) or len(y.shape) != 2 or dim % 2 != 1:
        return None
    cast, source = b.facts.get(("cast from", g.storage), (None, None))
    source = source if cast == g else g
    made, rows = b.facts.get(("row sums of", source.storage), (None, None))
    total = rounded(term(rows), g.dtype) if made == source else term(b.sums([term(g)], g, [1])[0])
    out = b.new(y.shape, node.meta["val"].dtype, layouts.dense(y.shape))
    b.assign((out, term(g) - apply("exp", y) * total))
    return out
