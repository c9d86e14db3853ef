"""Softmax cross-entropy, from the logits in their own dtype and two floats a row.

Log-probabilities become `logits - log_sum_exp`. That is elementwise, so it is inlined into the
gradient and never stored.
"""

from typing import Any, NamedTuple

import torch
from torch import fx

from ..ir import Form, OpKind, View, views
from ..ir import strides as layouts
from ..kernels.log_sum_exp import LogSumExp
from .base.builder import Builder, accumulator
from .base.kinds import kernel_kind, leading
from .base.registry import rule
from .base.terms import apply, index, integer, raw, rounded, term, where
from .copies import Cast, before_widening

aten = torch.ops.aten
_NONE, _MEAN = 0, 1  # ATen's numbers for reductions


LOG_SUM_EXP = kernel_kind(
    lambda x, top, rest: LogSumExp(x.shape[0], x.shape[1], x.strides[0], x.dtype), access=leading(1)
)


class _LogSoftmax(NamedTuple):
    """Of a view that is `logits - top - rest`."""

    logits: View
    top: View
    rest: View


class _OneHot(NamedTuple):
    """Of a matrix with at most one value in each row."""

    rows: View


@rule(aten._log_softmax.default)
def log_softmax(b: Builder, node: fx.Node, x: View, dim: int, half_to_float: bool) -> View | None:
    if not b.can_fuse(x) or len(x.shape) != 2 or dim % 2 != 1 or x.strides[1] != 1:
        return None
    logits = before_widening(b, x)
    top, rest = norm = [b.new((x.shape[0],), accumulator(x.dtype)) for _ in range(2)]
    b.emit(LOG_SUM_EXP, [logits], norm, name="log_sum_exp")
    out = b.new(x.shape, node.meta["val"].dtype)
    b.assign((out, term(logits) - views.along(top, [0], 2) - views.along(rest, [0], 2)))
    b.note(out, _LogSoftmax(logits, top, rest))
    return out


def _pick(logits: torch.Tensor, target: torch.Tensor, ignored: int) -> torch.Tensor:
    return logits.gather(1, target.masked_fill(target == ignored, 0)[:, None])[:, 0]


_PICK = OpKind(Form.ALLOCATES, _pick, access=leading(2))


@rule(aten.nll_loss_forward.default)
def nll_loss(
    b: Builder, node: fx.Node, x: View, target: View, weight: Any, reduction: int, ignored: int
) -> Any:
    narrow = before_widening(b, x)
    softmax = b.fact(_LogSoftmax, narrow)
    if softmax is None or weight is not None or target.dtype != torch.int64:
        return None
    logits, top, rest = softmax
    picked = b.call(_PICK, (logits, target, ignored), b.new(top.shape, logits.dtype))
    counts = apply("ne", raw(target), integer(ignored))
    losses = where(counts, rounded(term(top) - picked + rest, narrow.dtype), 0)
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
    b.note(out, _OneHot(rows))
    return out


@rule(aten._log_softmax_backward_data.default)
def log_softmax_backward(b: Builder, node: fx.Node, g: View, y: View, dim: int, dtype: Any) -> Any:
    if not b.can_fuse(g, y) or len(y.shape) != 2 or dim % 2 != 1:
        return None
    cast = b.fact(Cast, g.storage)
    one_hot = b.fact(_OneHot, cast.source if cast and cast.out == g else g)
    total = rounded(term(one_hot.rows), g.dtype) if one_hot else term(b.sums([term(g)], g, [1])[0])
    out = b.new(y.shape, node.meta["val"].dtype, layouts.dense(y.shape))
    b.assign((out, term(g) - apply("exp", y) * total))
    return out
