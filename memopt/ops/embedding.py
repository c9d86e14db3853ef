"""Embeddings stay with ATen. Each token's row depends on that token alone."""

import dataclasses

from ..ir import Form, Measured, Op, OpKind, Place, Places, View
from .base.builder import accumulator
from .base.kinds import on_cuda
from .base.library import ATEN, describe

_TOKENS_A_THREAD = 10


def _access(op: Op, operand: View, place: Place) -> Places:
    _, tokens, rows = op.operands
    return {tokens: place, rows: place}


def _partial_sums(op: Op, measured: Measured) -> int:
    """A card sums each row's gradient in parts, and takes room for as many as there could be."""
    slope, tokens, rows = op.args[:3]
    parts = tokens.numel // _TOKENS_A_THREAD + min(tokens.numel, rows)
    return parts * slope.shape[-1] * accumulator(slope.dtype).itemsize * on_cuda(op)


describe("embedding_dense_backward", dataclasses.replace(ATEN, workspace=_partial_sums))
describe("embedding", OpKind(Form.ALLOCATES, access=_access))
