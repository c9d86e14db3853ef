"""Attention stays with PyTorch's fused kernels, as do the layers that it fuses in inference."""

import dataclasses
import math
from typing import Any

import torch
from torch import fx

from .. import compat
from ..errors import Unsupported
from ..ir import Form, Measured, Op, OpKind, Place, Places, View, views_in
from .base.builder import Builder, accumulator
from .base.kinds import measured_or, on_cuda
from .base.library import ATEN, describe
from .base.registry import rule


def argument(op: Op, name: str) -> Any:
    return compat.operators.argument(op.kind.run, op.args, op.kwargs, name)


def _flops(op: Op, like_keys: int = 1, like_values: int = 1) -> int:
    """Of so many products as wide as the keys, and as the values. They may have fewer heads."""
    if not on_cuda(op):
        return 0  # there it is priced by the bytes that it moves
    query, key, value = (argument(op, name).shape for name in ("query", "key", "value"))
    scores = math.prod(query[:-1]) * key[-2]
    return 2 * scores * (like_keys * key[-1] + like_values * value[-1])


def _access(op: Op, operand: View, place: Place) -> Places | None:
    if place.dim != 0 or len(operand.shape) != 4 or argument(op, "dropout_p"):
        return None
    views = views_in([op.args, op.kwargs, op.results])
    return {v: place for v in views if len(v.shape) > 2 and v.shape[0] == operand.shape[0]}


def _heads(op: Op) -> Places | None:
    """Of a batch of one: the keys' heads, each with the queries' that share it."""
    batch, groups, *_ = argument(op, "key").shape
    if batch != 1 or groups < 2 or argument(op, "dropout_p") or argument(op, "attn_bias"):
        return None
    return {v: Place(1, v.shape[1] // groups) for v in op.operands if len(v.shape) > 2}


def _backward_workspace(op: Op, measured: Measured) -> int:
    if not on_cuda(op):
        return measured_or(lambda op: op.args[0].nbytes // 2)(op, measured)
    # With dropout it reads the forward's seed, and tracing mistakes its device.
    args = compat.operators.with_argument(op.kind.run, op.args, "dropout_p", 0.0)
    in_float32 = measured_or(lambda op: 2 * op.args[0].nbytes)  # the query's gradient
    return in_float32(dataclasses.replace(op, args=tuple(args)), measured)


def _accepts(node: fx.Node, view: View, traced: View) -> bool:
    trains = compat.operators.argument(node.target, node.args, node.kwargs, "compute_log_sumexp")
    if "cudnn" in str(node.target) and trains is not False:
        return False  # its backward expects the layouts that its forward saw
    aligned = len(view.shape) == 4 and not any(n % 8 for n in (*view.strides[:-1], view.offset))
    return aligned and view.strides[-1] == 1 == traced.strides[-1] and all(view.strides)


def _with_real_dtypes(results: Any) -> Any:
    """torch 2.11 traces the log-sum-exp as float32 even where the real one is float64."""
    return results[0], dataclasses.replace(results[1], dtype=accumulator(results[0].dtype))


_FORWARD = OpKind(
    Form.ALLOCATES,
    graph_safe=True,
    flops=_flops,
    workspace=measured_or(lambda op: 0),
    access=_access,
)
_BACKWARD = dataclasses.replace(
    _FORWARD,
    sliceable=True,
    within_a_sample=_heads,
    flops=lambda op: _flops(op, 3, 2),
    workspace=_backward_workspace,
)
describe("_scaled_dot_product_.*_backward", _BACKWARD, accepts=_accepts)
describe("_scaled_dot_product_.*_cpu", _FORWARD, accepts=_accepts, corrected=_with_real_dtypes)
describe("_scaled_dot_product_.*", _FORWARD, accepts=_accepts)


def is_fused(op: Op) -> bool:
    """Whether it calls one of PyTorch's attention kernels, or the backward of one."""
    return op.kind.access is _access


def is_backward(op: Op) -> bool:
    return op.kind.workspace is _backward_workspace


def _layer_workspace(op: Op, measured: Measured) -> int:
    source, heads = op.args[0], argument(op, "num_heads") or argument(op, "num_head")
    scores = 2 * heads * source.nbytes * source.shape[1] // source.shape[2]
    found = measured(op) if on_cuda(op) else None
    return 8 * source.nbytes + scores if found is None else found


def _layer_access(op: Op, operand: View, place: Place) -> Places | None:
    if place.dim != 0 or argument(op, "mask") is not None:
        return None
    return {view: place for view in op.operands if len(view.shape) > 2}


describe(
    "_transformer_encoder_layer_fwd|_native_multi_head_attention",
    dataclasses.replace(ATEN, uses_cublas=True, workspace=_layer_workspace, access=_layer_access),
)


@rule(
    torch.ops.aten._transformer_encoder_layer_fwd.default,
    torch.ops.aten._native_multi_head_attention.default,
)
def fused_layer(b: Builder, node: fx.Node, source: View, *args: Any, **kwargs: Any) -> None:
    """The CPU's autocast does not turn these off. It acts inside them, where no trace sees it."""
    weight = next(view for view in views_in(args) if len(view.shape) == 2)
    if weight.dtype != source.dtype:
        raise Unsupported("PyTorch's fused transformer layer runs under the CPU's autocast")
