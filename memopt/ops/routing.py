"""The gradient of picking rows by index, as experts' routers and graph networks do.

ATen fills the result with zeros, copies it, and then reads and writes a row for each index.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ..ir import Form, OpKind, View, hint, views
from ..kernels.sum_rows import SumRows
from .base.builder import Builder
from .base.kinds import kernel_kind
from .base.registry import rule

aten = torch.ops.aten
_NARROWEST = 32  # columns


def _by_target(targets: torch.Tensor, count: int, skipped: int) -> tuple[torch.Tensor, ...]:
    """The rows in the order of their targets, and where each target starts."""
    keys = targets.reshape(-1).remainder(count).int()
    if skipped >= 0:
        keys.masked_fill_(keys == skipped, count)
    ranked, order = keys.sort(stable=True)
    every = torch.arange(count + 1, dtype=torch.int32, device=targets.device)
    return order, torch.searchsorted(ranked, every)


def _kernel(rows: View, order: View, starts: View, out: View) -> SumRows:
    return SumRows(rows.shape[0], out.shape[0], out.shape[1], rows.strides[0], out.dtype)


_BY_TARGET = OpKind(Form.ALLOCATES, _by_target, workspace=lambda op, _: 40 * op.args[0].numel)
_SUM_ROWS = kernel_kind(_kernel)


@rule(aten.index_put.default)
def index_backward(
    b: Builder, node: fx.Node, base: View, indices: Sequence[Any], g: View, accumulate: bool = False
) -> View | None:
    # Forward has checked the indices that its own gradient uses.
    zeros = b.backward and node.all_input_nodes[0].target is aten.new_zeros.default
    if not (zeros and accumulate and len(indices) == 1 and b.can_fuse(base, g)):
        return None
    (targets,), count = indices, base.shape[0]
    if targets.dtype != torch.int64 or targets.device != b.device or len(targets.shape) != 1:
        return None
    if g.shape != (targets.numel, *base.shape[1:]):
        return None
    rows = views.reshaped(g, (targets.numel, -1))
    if not rows or rows.strides[1] != 1 or g.dtype != base.dtype:
        return None
    if hint(rows.shape[1]) < _NARROWEST or not count < 2**31:
        return None
    return b.reshape(sum_rows(b, rows, targets, b.new((count, rows.shape[1]), g.dtype)), base.shape)


def sum_rows(b: Builder, rows: View, targets: View, out: View, skipped: int = -1) -> View:
    """Each row of the dense `out` is the sum of those whose target it is, or zero if `skipped`."""
    order, starts = (b.new((size,), torch.int64) for size in (targets.numel, out.shape[0] + 1))
    b.emit(_BY_TARGET, (targets, out.shape[0], skipped), (order, starts), name="sort")
    return b.call(_SUM_ROWS, (rows, order, starts), out)
