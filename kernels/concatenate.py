"""Put matrices side by side, in one launch. Every byte is read once and written once.

A program copies one tile, from whichever part its columns fall in. ATen's `cat` reaches a third of
the bandwidth on the narrow parts of a channels-last DenseNet.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..ir.symbolic import factor
from .launch import Launch, define
from .tiling import ceil_div

MAX_PARTS = 32
ALIGNMENT = 8  # of every width and row stride, in elements
_TILE, _SHORT_TILE = 4096, 256


@dataclass(frozen=True)
class Concatenate:
    """Takes the parts, then the result. Spare parts of width 0 let many counts share a kernel."""

    rows: int
    widths: tuple[int, ...]
    row_strides: tuple[int, ...]
    dtype: torch.dtype
    reference_workspace = 0

    def reference(self, *tensors: torch.Tensor) -> None:
        for part, place in zip(tensors, tensors[-1].split(list(self.widths), 1)):
            place.copy_(part[:, : place.shape[1]])

    def launch(self) -> Launch:
        cols = math.gcd(*(factor(width, 64) for width in self.widths))
        blocks = sum(self.widths) // cols
        starts = [start // cols for start in itertools.accumulate(self.widths[:-1], initial=0)]
        scalars = (self.rows, blocks, *starts, *(s // ALIGNMENT for s in self.row_strides))
        dtypes = (self.dtype,) * (len(self.widths) + 1)
        programs = ceil_div(self.rows, _TILE // cols) * blocks
        return Launch(_kernel(len(self.widths), cols), dtypes, scalars, programs)


@dataclass(frozen=True)
class JoinPairs:
    """Takes vectors `a, b, c, d`, and then the results `cat(a, b)` and `cat(c, d)`."""

    first: int  # the length of `a` and `c`
    second: int
    dtype: torch.dtype
    reference_workspace = 0

    def reference(self, *tensors: torch.Tensor) -> None:
        torch.cat(tensors[:2], out=tensors[4])
        torch.cat(tensors[2:4], out=tensors[5])

    def launch(self) -> Launch:
        total = self.first + self.second
        programs = ceil_div(total, _SHORT_TILE)
        return Launch(define(_JOIN_PAIRS), (self.dtype,) * 6, (self.first, total), programs)


_JOIN_PAIRS = f"""def kernel(a, b, c, d, ab, cd, first, total):
    at = tl.program_id(0) * {_SHORT_TILE} + tl.arange(0, {_SHORT_TILE})
    early, late = at < first, (at >= first) & (at < total)
    one = tl.where(early, tl.load(a + at, early), tl.load(b + (at - first), late))
    other = tl.where(early, tl.load(c + at, early), tl.load(d + (at - first), late))
    tl.store(ab + at, one, at < total)
    tl.store(cd + at, other, at < total)
"""


@functools.cache
def _kernel(count: int, cols: int) -> Callable[..., None]:
    parts, starts, strides = (
        ", ".join(f"{name}{i}" for i in range(count)) for name in ("part", "start", "stride")
    )
    choices = "".join(
        f"    if block >= start{i}:\n        part, start, stride = part{i}, start{i}, stride{i}\n"
        for i in range(1, count)
    )
    return define(f"""def kernel({parts}, out, rows, blocks, {starts}, {strides}):
    block = tl.program_id(0) % blocks
    part, start, stride = part0, start0, stride0
{choices}
    row = (tl.program_id(0) // blocks).to(tl.int64) * {_TILE // cols}
    row += tl.arange(0, {_TILE // cols})[:, None]
    col = tl.arange(0, {cols})[None, :]
    values = tl.load(part + row * stride * {ALIGNMENT} + (block - start) * {cols} + col, row < rows)
    tl.store(out + (row * blocks + block) * {cols} + col, values, row < rows)
""")
