"""log(sum(exp(row))) of rows too wide for registers, such as a language model's logits.

It reads the logits once, in their own dtype, and writes two floats a row. Cross-entropy and its
gradient follow from those, so no float32 copy of the logits is ever made. They are the row's
maximum and the rest, kept apart because beside a maximum of -1e9 the rest would be rounded away.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ..ir.symbolic import factor
from .language import tl
from .launch import Launch
from .tiling import ceil_div, power_of_two

_REFERENCE_SLICES = 16


@dataclass(frozen=True)
class LogSumExp:
    """Takes logits (rows, cols) with unit column stride, then the maxima and rests (rows,)."""

    rows: int
    cols: int
    row_stride: int
    dtype: torch.dtype

    @property
    def reference_workspace(self) -> int:
        itemsize = max(4, self.dtype.itemsize)
        return 2 * itemsize * self.cols * ceil_div(self.rows, _REFERENCE_SLICES)

    def reference(self, *tensors: torch.Tensor) -> None:
        for part, top, rest in zip(*(each.chunk(_REFERENCE_SLICES) for each in tensors)):
            top.copy_(part.amax(1))
            torch.log((part - top[:, None]).exp_().sum(1), out=rest)

    def launch(self) -> Launch:
        unit = factor(self.row_stride, 8)
        scalars = (self.cols, self.row_stride // unit)
        constants = (unit, min(4096, power_of_two(self.cols)))
        dtypes = (self.dtype, torch.float32, torch.float32)
        return Launch(_kernel, dtypes, scalars, self.rows, 8, constants)


def _kernel(
    logits: tl.tensor,
    tops: tl.tensor,
    rests: tl.tensor,
    cols: tl.tensor,
    row_stride: tl.tensor,
    UNIT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK)
    start = logits + row * row_stride * UNIT
    # The ragged end goes first, so that the loop's loads need no mask and can be wide.
    whole = cols // BLOCK
    tail = whole * BLOCK + lanes
    x = tl.where(tail < cols, tl.load(start + tail, tail < cols).to(tl.float32), float("-inf"))
    top = tl.maximum(tl.max(x, 0), -3.4028234663852886e38)  # finite, as -inf - -inf is NaN
    total = tl.exp(x - top)
    block = 0
    while block < whole:
        x = tl.load(start + block * BLOCK + lanes).to(tl.float32)
        new_top = tl.maximum(top, tl.max(x, 0))
        total = total * tl.exp(top - new_top) + tl.exp(x - new_top)
        top = new_top
        block += 1
    tl.store(tops + row, top)
    tl.store(rests + row, tl.log(tl.sum(total, 0)))
