"""A mixture of experts: tokens are sorted by expert, and each group has its own matrix."""

import math

from ..ir import Form, Op, OpKind
from .base.library import describe


def _flops(op: Op) -> int:
    """The groups' sizes depend on the data, but they add up to the dimension that is split."""
    left, right = op.args[:2]
    batch = left.shape[0] if len(left.shape) == len(right.shape) == 3 else 1
    return 2 * batch * math.prod(left.shape[-2:]) * right.shape[-1]


# Never in a CUDA graph: on most cards, and for most dtypes, the host reads the groups' sizes.
_GROUPED = OpKind(Form.ALLOCATES, uses_cublas=True, flops=_flops)
describe("_grouped_mm", _GROUPED)
describe("memopt::grouped_mm", _GROUPED)

# A choice is made once. From recomputed scores a near tie could fall the other way, and backward
# would then mix rows in the new order with saved rows in the old one.
describe("topk|sort|argmax|argmin", OpKind(Form.ALLOCATES, recomputable=False))
