"""Add up the rows that share a target: the gradient of picking rows by index.

A program owns part of one row of the result, and walks the rows that are its own. So nothing is
zeroed first, and without atomics the result does not vary between runs.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ..ir.symbolic import factor
from .language import tl
from .launch import Launch
from .tiling import ceil_div, power_of_two

_MANY = 8  # rows whose loads are under way together


@dataclass(frozen=True)
class SumRows:
    """Takes the rows, their `order` by target, where each target `starts` in it, and the result.

    Rows that come after the last target's end are left out.
    """

    rows: int
    targets: int
    cols: int
    row_stride: int
    dtype: torch.dtype

    @property
    def reference_workspace(self) -> int:
        sums = self.rows + self.targets * (self.dtype.itemsize < 4)
        return max(4, self.dtype.itemsize) * self.cols * sums + 24 * self.rows

    def reference(self, *tensors: torch.Tensor) -> None:
        rows, order, starts, out = tensors
        places = torch.empty_like(order)
        places[order] = torch.arange(len(order), device=order.device)
        targets = torch.searchsorted(starts[1:-1], places, right=True)
        total = out if out.itemsize >= 4 else torch.empty_like(out, dtype=torch.float32)
        terms = rows.to(total.dtype, copy=True).masked_fill_((places >= starts[-1])[:, None], 0)
        out.copy_(total.zero_().index_put_((targets,), terms, accumulate=True))

    def launch(self) -> Launch:
        unit = min(factor(self.cols, 8), factor(self.row_stride, 8))
        block = min(1024, max(32, power_of_two(self.cols)))
        blocks = ceil_div(self.cols, block)
        scalars = (blocks, self.cols // unit, self.row_stride // unit)
        dtypes = (self.dtype, torch.int64, torch.int64, self.dtype)
        warps = max(1, block // 256)
        return Launch(_kernel, dtypes, scalars, self.targets * blocks, warps, (unit, block, _MANY))


def _kernel(
    rows: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    blocks: tl.tensor,
    cols: tl.tensor,
    row_stride: tl.tensor,
    UNIT: tl.constexpr,
    BLOCK: tl.constexpr,
    MANY: tl.constexpr,
) -> None:
    target = (tl.program_id(0) // blocks).to(tl.int64)
    col = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = col < cols * UNIT
    total = tl.full([BLOCK], 0, tl.float32)
    at, end = tl.load(starts + target), tl.load(starts + target + 1)
    while at + MANY <= end:  # a frequent target, such as padding, would wait for each row in turn
        for turn in tl.static_range(MANY):
            row = rows + tl.load(order + at + turn) * row_stride * UNIT
            total += tl.load(row + col, inside).to(tl.float32)
        at += MANY
    while at < end:
        row = rows + tl.load(order + at) * row_stride * UNIT
        total += tl.load(row + col, inside).to(tl.float32)
        at += 1
    tl.store(out + target * cols * UNIT + col, total, inside)
