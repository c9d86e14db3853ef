"""Stack blocks tightly, and search for the priorities that stack them lowest.

Stacking always places the block that would come to rest lowest on those already placed, and breaks
ties by priority. That leaves few holes and turns packing into a choice of priorities. Given A alive
over [0, 2), B over [1, 3) and C over [2, 4), in that order of priority, it puts A on the floor,
then C beside it, and only then B on top of both.

Stacking n blocks takes n steps of O(n) vector work. Several attempts run in the same arrays, one to
a row, because for a few hundred blocks a step costs little more than its calls into numpy.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

Bits = NDArray[np.uint8]  # a square matrix of booleans, with its rows packed
Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

# Work is counted in array cells. The numpy calls of one step cost about as much as 3,000 of them.
_STEP_CELLS = 3_000
# Times the root of the number of blocks, this is the work allowed for a unit of effort.
_EFFORT_CELLS = 11_000_000

# Tuned on bench/test_packing.py, where nearby values differ by little more than the seed does.
_MIN_ROWS, _MAX_ROWS = 4, 16
_PARENTS = 3
_BOOST = 0.5
_SHAKEN_SHARE = 0.15


def stack(sizes: Integers, conflicts: Bits, priorities: Floats) -> Integers:
    """A row of offsets for each row of `priorities`."""
    rows, count = priorities.shape
    # A key holds a block's resting height above its rank, so that one argmin compares both.
    shift = count.bit_length()
    ranks = np.argsort(-priorities, kind="stable").argsort()
    keys, raised = ranks.copy(), np.empty_like(ranks)
    placed = np.iinfo(np.int64).max
    key_cells, row_starts = keys.ravel(), np.arange(rows) * count
    key_to_top = ((sizes << shift) - ranks).ravel()
    tops = np.empty_like(key_cells)
    for _ in range(count):
        chosen = keys.argmin(axis=1)
        cells = row_starts + chosen
        top = tops[cells] = key_cells[cells] + key_to_top[cells]
        key_cells[cells] = placed
        raised[:] = np.unpackbits(conflicts.take(chosen, axis=0), axis=1, count=count)
        raised *= top[:, None]
        raised += ranks
        np.maximum(keys, raised, out=keys)
    return (tops.reshape(rows, count) >> shift) - sizes


def search(
    sizes: Integers, conflicts: Bits, priorities: Floats, *, bound: int, effort: float
) -> Iterator[Integers]:
    """Yield ever lower packings, first the best of `priorities`, until one is as low as `bound`.

    Each round breeds from the attempts that stick out least above a line halfway between the best
    height and the bound. A child picks one block that sticks out and boosts everything alive with
    it, so that this moment is packed first and the holes go to moments that can afford them. It
    also shakes a few of those priorities, and leaves the rest of the timeline alone.
    """
    count = len(sizes)
    rows = min(max(_STEP_CELLS // count, _MIN_ROWS), _MAX_ROWS)
    round_cells = count * (_STEP_CELLS + rows * count)
    rounds = int(effort * _EFFORT_CELLS * math.sqrt(count) / round_cells)
    rng = np.random.default_rng(0)

    offsets = stack(sizes, conflicts, priorities)
    best = math.inf
    for rounds_left in range(rounds, -1, -1):
        heights = (offsets + sizes).max(axis=1)
        if heights.min() < best:
            best = int(heights.min())
            yield offsets[heights.argmin()]
        if best <= bound or not rounds_left:
            return

        line = (best + bound) / 2
        above = np.maximum(offsets + sizes - line, 0)
        excess = (above**2 - np.maximum(offsets - line, 0) ** 2).sum(axis=1)
        fittest = np.argsort(excess, kind="stable")[:_PARENTS]
        parents = rng.choice(fittest, size=rows)
        shape = rows, count
        culprits = (above[parents] * rng.random(shape)).argmax(axis=1)
        neighbours = np.unpackbits(conflicts[culprits], axis=1, count=count)
        shake = rng.standard_normal(shape) * (rng.random(shape) < _SHAKEN_SHARE)
        children = priorities[parents] + neighbours * (_BOOST + shake)

        # Children go first and so win ties, which lets the search drift across plateaus.
        priorities = np.vstack([children, priorities[fittest[0]]])
        offsets = np.vstack([stack(sizes, conflicts, children), offsets[fittest[0]]])
