"""A fused loop: elementwise arithmetic and reductions over one iteration space.

The space has three groups of dimensions: batch, rows and columns. A program holds a tile of rows
by columns, and walks down its share of the rows. That one form is every fused kernel:

| kernel | rows | columns | reduces |
|---|---|---|---|
| batch norm + add + ReLU | N, H, W | C | nothing |
| batch-norm statistics, bias gradients | N, H, W | C | down the rows, to one partial a program |
| layer norm, softmax | tokens | features | across the columns, for use in the same loop |
| squeeze-excite mean | H, W (batch: N) | C | down the rows |
| 1x1 convolution + statistics | N, H, W | C | a product along its depth, then down the rows |

Each operand is read or written once. Partials are combined by a second, tiny loop rather than by
atomics, so results do not vary between runs. An output may overwrite an input that it is computed
from, if both have the same strides and element size.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

MAX_ROW = 8192  # the widest row that a program reduces in its registers


class Operand(NamedTuple):
    dtype: torch.dtype | None  # None: no memory; the value is the offset itself
    strides: tuple[int, ...]  # negative only where it is read
    padded: bool = False  # rows may be touched up to a multiple of 8, which allows wide accesses
    deep: tuple[int, ...] = ()  # its strides along the depth of the product that reads it


class Value(NamedTuple):
    """One instruction. `op` is a primitive, or one of:

    load (`detail` is an operand), literal (a number), scalar (a number that is passed at launch),
    cast (a dtype to round to), sum and max (across the columns), product (its depth's shape).

    A product's first factor is the same in all columns. Its second is a load, the same in all rows.
    """

    op: str
    args: tuple[int, ...] = ()
    detail: Any = None


class Store(NamedTuple):
    """Write a value or, a slot for each split, its sum, count, mean or m2 down the rows."""

    operand: int
    value: int
    kind: str = "value"


@dataclass(frozen=True)
class Loop:
    batch: tuple[int, ...]
    rows: tuple[int, ...]
    cols: tuple[int, ...]
    operands: tuple[Operand, ...]
    values: tuple[Value, ...]
    stores: tuple[Store, ...]
    splits: int = 0  # slots in each partial; 0 if nothing is reduced down the rows
    barrier: bool = False  # an overwritten input is shared between threads

    @property
    def shape(self) -> tuple[int, ...]:
        return self.batch + self.rows + self.cols

    @property
    def slot_stride(self) -> int:
        return math.prod(self.batch) * math.prod(self.cols)

    @functools.cached_property
    def products(self) -> list[int]:
        return [index for index, value in enumerate(self.values) if value.op == "product"]

    @functools.cached_property
    def depths(self) -> dict[int, tuple[int, ...]]:
        """For each operand that varies along a product's depth, the shape of that."""
        return {
            self.values[at].detail: self.values[index].detail
            for index in self.products
            for at in self.needed_for([index]) & self.deep
            if self.values[at].op == "load"
        }

    @functools.cached_property
    def deep(self) -> set[int]:
        """The values that vary along a product's depth."""
        found = set[int]()
        for index, (op, args, detail) in enumerate(self.values):
            inherits = op != "product" and not found.isdisjoint(args)
            if inherits or (op == "load" and self.operands[detail].deep):
                found.add(index)
        return found

    def needed_for(self, roots: Iterable[int]) -> set[int]:
        needed = set(roots)
        for index in range(max(needed, default=-1), -1, -1):
            if index in needed:
                needed.update(self.values[index].args)
        return needed

    @functools.cached_property
    def reduces_across(self) -> bool:
        """Whether some values are one to a row, so that a program must hold whole rows."""
        if any(value.op in ("sum", "max") for value in self.values):
            return True
        written = (self.operands[store.operand] for store in self.stores if store.kind == "value")
        return bool(self.cols) and any(operand.strides[-1] == 0 for operand in written)
