"""Give every block an offset in one arena, so that blocks alive together never overlap.

The blocks that decide the height are stacked by `skyline`, from a few rules of thumb and then by
search. The tiny ones would only slow that down, so they go into the gaps afterwards. For n blocks
this takes O(n^2) vector work and n^2 bits, plus the search, which grows with `effort`.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from . import skyline
from .skyline import Bits, Floats, Integers

# Blocks are tiny if all of them together never hold more than this share of the live bound.
_TINY_SHARE = 0.01


@dataclass(frozen=True)
class Block:
    """An aligned size and the half-open spans, sorted and disjoint, in which it is alive."""

    nbytes: int
    spans: tuple[tuple[int, int], ...]

    def __post_init__(self) -> None:
        if self.nbytes < 0:
            raise ValueError(f"A block cannot have a negative size, but got {self.nbytes} bytes.")
        times = list(chain.from_iterable(self.spans))
        if times != sorted(times):
            raise ValueError(f"A block's spans must be sorted and disjoint, but got {self.spans}.")


def live_bound(blocks: Sequence[Block]) -> int:
    """The most bytes alive at once, which no packing can beat."""
    return _Timeline(blocks).peak(slice(None))


def pack(blocks: Sequence[Block], *, effort: float = 1.0, good_enough: int = 0) -> list[int]:
    """An offset for each block. Each is a sum of block sizes, so alignment is kept.

    The search ends at a height of `good_enough` or the live bound, or when its work is spent. An
    `effort` of 0 skips it, and 1 allows under a second for 1,000 blocks. Equal arguments give equal
    offsets, and more effort never gives a greater height. A block that is never alive gets 0.
    """
    if not 0 <= effort < math.inf:
        raise ValueError(f"The packing effort must be finite and at least 0, but got {effort}.")
    order = [
        index
        for index, block in enumerate(blocks)
        if block.nbytes and any(start < end for start, end in block.spans)
    ]
    order.sort(key=lambda index: -blocks[index].nbytes)
    offsets = np.zeros(len(blocks), dtype=np.int64)
    if order:
        timeline = _Timeline([blocks[index] for index in order])
        offsets[order] = _pack_largest_first(timeline, effort, good_enough)
    return offsets.tolist()


class _Timeline:
    """Blocks as arrays, with time cut down to the moments just before something is freed.

    Spans overlap exactly if they share such a moment, and the number of moments in a span says
    more about how much it is in the way than its length does.
    """

    def __init__(self, blocks: Sequence[Block]) -> None:
        spans = [
            (index, start, end)
            for index, block in enumerate(blocks)
            for start, end in block.spans
            if start < end
        ]
        self.sizes = np.array([block.nbytes for block in blocks], dtype=np.int64)
        self.owners, starts, ends = np.array(spans, dtype=np.int64).reshape(-1, 3).T.copy()
        births = np.unique(starts)
        moments = np.unique(births[births.searchsorted(ends) - 1])
        self.duration = len(moments)
        self.starts = moments.searchsorted(starts).astype(np.int32)
        self.ends = moments.searchsorted(ends).astype(np.int32)

    def peak(self, blocks: slice) -> int:
        """The most bytes that these blocks hold at once."""
        sizes = np.zeros_like(self.sizes)
        sizes[blocks] = self.sizes[blocks]
        change = np.zeros(self.duration + 1, dtype=np.int64)
        np.add.at(change, self.starts, sizes[self.owners])
        np.subtract.at(change, self.ends, sizes[self.owners])
        return int(change.cumsum().max())

    def lifetimes(self) -> Integers:
        """The number of moments in which each block is alive."""
        return np.bincount(self.owners, self.ends - self.starts).astype(np.int64)

    def conflicts(self) -> Bits:
        """Which pairs of blocks are ever alive together."""
        count = len(self.sizes)
        conflicts = np.zeros((count, (count + 7) // 8), dtype=np.uint8)
        for owner, start, end in zip(self.owners, self.starts, self.ends):
            row = np.zeros(count, dtype=bool)
            row[self.owners[(self.starts < end) & (self.ends > start)]] = True
            conflicts[owner] |= np.packbits(row)
        return conflicts


def _pack_largest_first(timeline: _Timeline, effort: float, good_enough: int) -> Integers:
    """Offsets for a timeline whose blocks are in order of falling size."""
    sizes, conflicts = timeline.sizes, timeline.conflicts()
    bound = timeline.peak(slice(None))
    first_tiny = bisect_left(
        range(len(sizes)), True, key=lambda i: timeline.peak(slice(i, None)) <= bound * _TINY_SHARE
    )
    large = slice(first_tiny)
    tiny = first_tiny + np.argsort(-timeline.lifetimes()[first_tiny:], kind="stable")
    priorities = _rules_of_thumb(timeline)[:, large]

    packings = []
    for stacked in skyline.search(
        sizes[large], conflicts[large], priorities, bound=timeline.peak(large), effort=effort
    ):
        packings.append(_fill_gaps(sizes, conflicts, stacked, tiny))
        if (packings[-1] + sizes).max() <= max(bound, good_enough):
            break
    return min(packings, key=lambda offsets: (offsets + sizes).max())


def _rules_of_thumb(timeline: _Timeline) -> Floats:
    """Rows of priorities, on a scale where 1 is a clear preference."""
    size, lifetime = np.log(timeline.sizes), np.log(timeline.lifetimes())
    last_use = np.zeros(len(size))
    np.maximum.at(last_use, timeline.owners, timeline.ends / timeline.duration)
    return np.array(
        [
            lifetime + size,
            lifetime + size / 2,
            lifetime,
            10 * last_use + lifetime / timeline.duration,  # exact for lifetimes that nest
        ]
    )


def _fill_gaps(sizes: Integers, conflicts: Bits, stacked: Integers, rest: Integers) -> Integers:
    """Extend the offsets of the leading blocks: each of `rest` takes the lowest gap that fits."""
    offsets = np.zeros_like(sizes)
    offsets[: len(stacked)] = stacked
    placed = np.arange(len(sizes)) < len(stacked)
    for block in rest:
        meets = np.unpackbits(conflicts[block], count=len(sizes)).view(bool)
        (others,) = (meets & placed).nonzero()
        # Sorted apart, the k-th top and the next bottom enclose a gap wherever they are in order.
        bottoms = np.sort(offsets[others])
        floors = np.concatenate(([0], np.sort(offsets[others] + sizes[others])))
        (gaps,) = (bottoms - floors[:-1] >= sizes[block]).nonzero()
        offsets[block] = floors[gaps[0] if len(gaps) else -1]
        placed[block] = True
    return offsets
