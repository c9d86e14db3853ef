"""Embeddings. Each token's row depends on that token alone."""

import dataclasses

import torch

from ..ir import Form, Measured, Op, OpKind, Place, Places, View, views
from ..ir import strides as layouts
from . import routing
from .base.builder import Builder, accumulator
from .base.kinds import on_cuda
from .base.library import ATEN, describe

_TOKENS_A_THREAD = 10
_WORTH_SAVING = 32 << 20  # bytes. ATen is the faster where most tokens pick one of a few rows


def _access(op: Op, operand: View, place: Place) -> Places:
    _, tokens, rows = op.operands
    return {tokens: place, rows: place}


def _partial_sums(op: Op, measured: Measured | None = None) -> int:
    """A card sums each row's gradient in parts, and takes room for as many as there could be."""
    slope, tokens, rows = op.args[:3]
    parts = tokens.numel // _TOKENS_A_THREAD + min(tokens.numel, rows)
    return parts * slope.shape[-1] * accumulator(slope.dtype).itemsize * on_cuda(op)


def emit_gradient(b: Builder, op: Op) -> bool:
    """Ops that need no partial sums, if it is an embedding's gradient that would need many."""
    if op.kind.run is not torch.ops.aten.embedding_dense_backward.default:
        return False
    (slope, tokens, _, padding, by_frequency), out = op.args, op.operands[-1]
    if by_frequency or _partial_sums(op.at_hints()) < _WORTH_SAVING or not b.can_fuse(slope, out):
        return False
    rows = views.reshaped(slope, (tokens.numel, out.shape[1]))
    plain = layouts.same_layout(out.shape, out.strides, layouts.dense(out.shape))
    if not (rows and rows.strides[1] == 1 and plain) or out.dtype == torch.float64:
        return False
    routing.sum_rows(b, rows, tokens, out, int(padding))
    return True


describe("embedding_dense_backward", dataclasses.replace(ATEN, workspace=_partial_sums))
describe("embedding", OpKind(Form.ALLOCATES, access=_access))
