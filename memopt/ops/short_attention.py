"""Attention on short sequences as kernels, in place of calls of PyTorch's."""

import dataclasses
import functools
from typing import Any

import torch

from ..ir import Op, OpKind, View
from ..kernels.product_tiling import MULTIPROCESSORS
from ..kernels.short_attention import ShortAttention, ShortAttentionBackward
from ..kernels.short_attention_triton import TILE, UNIT, padded
from ..kernels.tiling import ceil_div
from . import attention
from .base.builder import Builder
from .base.kinds import kernel_kind, leading

_LONGEST, _WIDTHS = 272, (32, 64)
_CUDNN_TILE, _SPEED_OF_A_TILE = 128, 0.82  # the second is our forward's, over cuDNN's
_OPERANDS = ("query", "key", "value")


def _described(body: type[ShortAttention], scale: float, *views: View) -> ShortAttention:
    query, key, *_ = tensors = [view for view in views if len(view.shape) == 4]
    strides = tuple(_strides(view) for view in tensors)
    return body(query.shape, key.shape[2], strides, scale, query.dtype, len(views) > len(tensors))


def _strides(view: View) -> tuple[int, ...]:
    return tuple(stride * (size > 1) for size, stride in zip(view.shape[:3], view.strides))


def _kind(body: type[ShortAttention], arguments: int, products: int) -> OpKind:
    """Its arguments are the scale and then views. The kernel takes the floats last."""

    def run(op: Op) -> tuple[ShortAttention, list[View]]:
        views = sorted(op.operands, key=lambda view: -len(view.shape))
        return _described(body, op.args[0], *views), views

    def flops(op: Op) -> int:
        query, key, *_ = op.operands
        return 2 * products * query.numel * key.shape[2]

    kind = kernel_kind(functools.partial(_described, body), flops=flops, access=leading(arguments))
    return dataclasses.replace(kind, run=run)


_FORWARD = _kind(ShortAttention, arguments=3, products=4)
_BACKWARD = _kind(ShortAttentionBackward, arguments=6, products=10)


def is_ours(op: Op) -> bool:
    return op.kind in (_FORWARD, _BACKWARD)


def fits(view: Any) -> bool:
    """Whether the kernels take this layout."""
    if not isinstance(view, View) or len(view.shape) != 4 or view.strides[3] != 1:
        return False
    return not any(each % UNIT for each in (*_strides(view), view.offset))


def beats_the_library(query: View, key: View, trains: bool) -> bool:
    """By timings on an H200. Backward always gains, and forward where cuDNN pads much more."""
    (batch, heads, queries, width), keys = query.shape, key.shape[2]
    short = min(queries, keys) > TILE // 2 and max(queries, keys) <= _LONGEST
    ours = ceil_div(queries, TILE) * TILE * padded(keys)
    theirs = ceil_div(queries, _CUDNN_TILE) * ceil_div(keys, _CUDNN_TILE) * _CUDNN_TILE**2
    gains = trains or width < max(_WIDTHS) or ours <= _SPEED_OF_A_TILE * theirs
    return short and gains and width in _WIDTHS and batch * heads >= MULTIPROCESSORS


def suits(op: Op, trains: bool) -> bool:
    """Whether it is a library's attention, or the backward of one, that the kernels do sooner."""
    if not attention.is_fused(op):
        return False
    query, key, value = operands = [attention.argument(op, name) for name in _OPERANDS]
    settings = ("attn_bias", "attn_mask", "dropout_p", "is_causal", "return_debug_mask")
    plain = not any(attention.argument(op, name) for name in settings) and _scale(op) > 0
    alike = key.shape == value.shape and all(query.shape[d] == key.shape[d] for d in (0, 1, 3))
    others = [*op.results[:3], op.args[0]] if attention.is_backward(op) else op.results[:1]
    laid_out = all(map(fits, (*operands, *others))) and query.dtype.itemsize == 2
    return plain and alike and laid_out and beats_the_library(query, key, trains)


def _scale(op: Op) -> float:
    given = attention.argument(op, "scale")
    return attention.argument(op, "query").shape[-1] ** -0.5 if given is None else float(given)


def _floats(b: Builder, query: View) -> View:
    return b.new((*query.shape[:2], padded(query.shape[2])), torch.float32, device=query.device)


def emit_forward(b: Builder, op: Op, trains: bool) -> list[View]:
    """Returns what its backward needs beside the tensors."""
    operands = [attention.argument(op, name) for name in _OPERANDS]
    floats = [_floats(b, operands[0])] if trains else []
    b.emit(_FORWARD, (_scale(op), *operands), (op.results[0], *floats), name="short_attention")
    return floats


def emit_backward(b: Builder, op: Op, log_sums: View) -> None:
    operands = [attention.argument(op, name) for name in (*_OPERANDS, "out")]
    results = (*op.results[:3], _floats(b, operands[0]))
    args = _scale(op), *operands, op.args[0], log_sums
    b.emit(_BACKWARD, args, results, name="short_attention_backward")
