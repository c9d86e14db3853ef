"""bitsandbytes' operators. Each depends on its arguments alone, so it may be recomputed."""

from ..ir import Form, Measured, Op, OpKind, Place, Places, View
from .base.library import describe


def _flops(op: Op) -> int:
    rows, out = op.operands[0], op.operands[-1]
    return 2 * out.numel * rows.shape[-1]


def _dequantised_bytes(op: Op) -> int:
    """Unless the rows are few, it unpacks the whole weight, and its scales twice."""
    rows, _, (height, width), _, block = op.args[:5]
    return height * width * rows.dtype.itemsize + 8 * height * width // block


def _by_rows(op: Op, operand: View, place: Place) -> Places | None:
    rows, out = op.operands[0], op.operands[-1]
    if operand not in (rows, out) or place.dim == len(rows.shape) - 1:
        return None
    return {rows: place, out: place}


def _int8_scratch(op: Op) -> int:
    """The rows in float16 and in int8, and the product in int32 and in float16."""
    return 3 * op.operands[0].numel + 6 * op.operands[-1].numel


def _int8_workspace(op: Op, measured: Measured) -> int:
    rows, weight, out = *op.operands[:2], op.operands[-1]
    if rows.device.type == "cuda":  # the search for outliers, or the product
        return max(6 * rows.numel, _int8_scratch(op))
    return max(11 * rows.numel, 7 * rows.numel + 4 * weight.numel + 12 * out.numel)  # in float32


describe("bitsandbytes::dequantize_4bit")
describe("bitsandbytes::dequantize_blockwise")
describe(
    "bitsandbytes::gemm_4bit",
    OpKind(
        Form.ALLOCATES, uses_cublas=True, flops=_flops, scratch=_dequantised_bytes, access=_by_rows
    ),
)
# It is never sliced: an outlier in one row changes how all the others are rounded.
describe(
    "memopt::int8_linear",
    OpKind(
        Form.ALLOCATES,
        uses_cublas=True,
        flops=_flops,
        scratch=_int8_scratch,
        workspace=_int8_workspace,
    ),
)
