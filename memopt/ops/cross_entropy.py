"""Softmax cross-entropy, from the logits in their own dtype and two floats a row.

Log-probabilities become `logits - log_sum_exp`. That is elementwise, so it is inlined into the
gradient and never stored.
"""

from typing import Any, NamedTuple

import torch
from torch import fx

from ..ir import Form, OpKind, View, hint, views
from ..ir import strides as layouts
from ..kernels.log_sum_exp import LogSumExp
from .base.builder import Builder, accumulator
from .base.kinds import kernel_kind, leading
from .base.registry import rule
from .base.terms import Term, apply, index, integer, raw, rounded, term, where
from .copies import Cast, before_widening
from .matmul import shared_weights

aten = torch.ops.aten
WIDE = 256  # columns
_WORTH_A_COPY = 16  # times as wide as its input: a head, and not the inside of an MLP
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


def _as_matrix(b: Builder, x: View, dim: int) -> View | None:
    """Of rows along this dimension. A short one is not worth leaving a tensor's layout for."""
    if not b.can_fuse(x) or len(x.shape) < 2 or (dim + 1) % len(x.shape):
        return None
    if len(x.shape) == 2:
        return x
    return views.reshaped(x, (-1, x.shape[-1])) if hint(x.shape[-1]) >= WIDE else None


@rule(aten.bmm.default)
def logits_of_sliced_rows(b: Builder, node: fx.Node, left: View, right: View) -> View | None:
    """`matmul` expands frozen weights if the rows have gaps. Without those they can be tiled."""
    if right.strides[0] or hint(right.shape[2]) < _WORTH_A_COPY * hint(right.shape[1]):
        return None
    if not b.can_fuse(left, right):
        return None
    if views.reshaped(left, (-1, left.shape[2])) is None:
        left = b.in_layout(left, layouts.dense(left.shape))
    return shared_weights(b, node, left, right)


@rule(aten._log_softmax.default)
def log_softmax(b: Builder, node: fx.Node, x: View, dim: int, half_to_float: bool) -> View | None:
    shape = x.shape
    if (matrix := _as_matrix(b, x, dim)) is None or (x := matrix).strides[1] != 1:
        return None
    logits = before_widening(b, x)
    top, rest = norm = [b.new((x.shape[0],), accumulator(x.dtype)) for _ in range(2)]
    b.emit(LOG_SUM_EXP, [logits], norm, name="log_sum_exp")
    out = b.new(x.shape, node.meta["val"].dtype)
    b.assign((out, term(logits) - views.along(top, [0], 2) - views.along(rest, [0], 2)))
    b.note(out, _LogSoftmax(logits, top, rest))
    return views.restride(out, shape, layouts.dense(shape))


def _pick(logits: torch.Tensor, target: torch.Tensor, ignored: int) -> torch.Tensor:
    return logits.gather(1, target.masked_fill(target == ignored, 0)[:, None])[:, 0]


def _class_weights(target: torch.Tensor, weight: torch.Tensor, ignored: int) -> torch.Tensor:
    return weight[target.masked_fill(target == ignored, 0)]


_PICK = OpKind(Form.ALLOCATES, _pick, access=leading(2))
_CLASS_WEIGHTS = OpKind(Form.ALLOCATES, _class_weights, access=leading(1))


def _weighted(b: Builder, value: Term, target: View, weight: View | None, ignored: int) -> Term:
    """For each row: the value times its class's weight, or 0 if the row is ignored."""
    if weight is not None:
        rows = b.new(target.shape, weight.dtype)
        value = value * b.call(_CLASS_WEIGHTS, (target, weight, ignored), rows)
    return where(apply("ne", raw(target), integer(ignored)), value, 0)


@rule(aten.nll_loss_forward.default)
def nll_loss(
    b: Builder, node: fx.Node, x: View, target: View, weight: Any, reduction: int, ignored: int
) -> Any:
    narrow = before_widening(b, x)
    softmax = b.fact(_LogSoftmax, narrow)
    if softmax is None or target.dtype != torch.int64:
        return None
    logits, top, rest = softmax
    picked = b.call(_PICK, (logits, target, ignored), b.new(top.shape, logits.dtype))
    losses = rounded(term(top) - picked + rest, narrow.dtype)
    losses, counts = (_weighted(b, each, target, weight, ignored) for each in (losses, term(1)))
    total, count = b.sums([losses, counts], top, [0])
    if reduction != _NONE:
        losses = term(total) / count if reduction == _MEAN else term(total)
    loss = b.map(losses, x.dtype)
    return loss if reduction == _NONE else views.without(loss, [0]), views.without(count, [0])


@rule(aten.nll_loss_backward.default)
def nll_loss_backward(b: Builder, node: fx.Node, g: View, x: View, target: View, *rest: Any) -> Any:
    weight, reduction, ignored, count = rest
    if not b.can_fuse(g, x) or len(x.shape) != 2 or target.dtype != torch.int64:
        return None
    share = -term(g) / count if reduction == _MEAN else -term(g)
    rows = b.map(_weighted(b, share, target, weight, ignored), x.dtype, target.shape)
    return _one_hot(b, views.along(rows, [0], 2), views.along(target, [0], 2), x)


def _one_hot(b: Builder, rows: View, target: View, like: View) -> View:
    out = b.new(like.shape, like.dtype)
    b.assign((out, where(apply("eq", index(1), raw(target)), rows, 0)))
    b.note(out, _OneHot(rows))
    return out


def _gather(logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return logits.gather(1, target[:, None])[:, 0]


_GATHER = OpKind(Form.ALLOCATES, _gather, access=leading(2))


def _one_in_each_row(x: View, target: View) -> bool:
    return target.shape == (*x.shape[:-1], 1) and target.dtype == torch.int64


@rule(aten.gather.default)
def log_probabilities(b: Builder, node: fx.Node, x: View, dim: int, target: View, **_: Any) -> Any:
    matrix = _as_matrix(b, x, dim)
    if not (matrix and _one_in_each_row(x, target) and (softmax := b.fact(_LogSoftmax, matrix))):
        return None
    logits, top, rest = softmax
    args = logits, b.reshape(target, top.shape)
    picked = b.call(_GATHER, args, b.new(top.shape, logits.dtype))
    out = b.map(term(picked) - top - rest, x.dtype)
    return views.restride(out, target.shape, layouts.dense(target.shape))


@rule(aten.scatter_add.default)
def gather_backward(b: Builder, node: fx.Node, x: View, dim: int, target: View, g: View) -> Any:
    """Only if `gather` has checked the indices, as one that is out of range would go unnoticed."""
    zeros, _, indices, _ = node.args
    checked = any(user.target is aten.gather.default for user in indices.users)  # type: ignore[union-attr]
    if not (b.backward and checked and getattr(zeros, "target", None) is aten.new_zeros.default):
        return None
    matrix = _as_matrix(b, x, dim)
    if not (matrix and _one_in_each_row(x, target) and g.shape == target.shape):
        return None
    rows, target = (b.reshape(each, (matrix.shape[0], 1)) for each in (g, target))
    return views.restride(_one_hot(b, rows, target, matrix), x.shape, layouts.dense(x.shape))


@rule(aten._log_softmax_backward_data.default)
def log_softmax_backward(b: Builder, node: fx.Node, g: View, y: View, dim: int, dtype: Any) -> Any:
    shape, matrices = y.shape, (_as_matrix(b, g, dim), _as_matrix(b, y, dim))
    if matrices[0] is None or matrices[1] is None:
        return None
    g, y = matrices[0], matrices[1]
    cast = b.fact(Cast, g.storage)
    one_hot = b.fact(_OneHot, cast.source if cast and cast.out == g else g)
    total = rounded(term(one_hot.rows), g.dtype) if one_hot else term(b.sums([term(g)], g, [1])[0])
    out = b.new(y.shape, node.meta["val"].dtype, layouts.dense(y.shape))
    b.assign((out, term(g) - apply("exp", y) * total))
    return views.restride(out, shape, layouts.dense(shape))
