"""Embeddings stay with ATen. Each token's row depends on that token alone."""

from ..ir import Form, Op, OpKind, Place, Places, View
from .base.library import describe


def _access(op: Op, operand: View, place: Place) -> Places:
    _, tokens, rows = op.operands
    return {tokens: place, rows: place}


describe("embedding", OpKind(Form.ALLOCATES, access=_access))
