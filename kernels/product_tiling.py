"""Tiles for loops that have matrix products in them. They depend on shapes alone."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from ..ir.strides import extent
from .loop import Loop
from .tiling import Tile, ceil_div, power_of_two, tile_width

MULTIPROCESSORS = 132
MOST_PRODUCTS = 2  # in one loop
# These branch for each element, and a whole tile of branches takes minutes to compile.
BRANCHING = frozenset(["erf", "tanh", "sin", "cos", "log", "log1p"])
_INSTRUCTIONS = {"literal": 0, "scalar": 0, "normal_cdf": 14, "sigmoid": 10, "exp": 5}


class Blocks(NamedTuple):
    tile: Tile
    depth: int  # of a step
    stages: int
    walk: int
    swapped: bool
    resident: int  # programs for each multiprocessor. 0: one program for each tile
    late: bool = True
    keep: bool = False

    @property
    def unrolled(self) -> bool:
        return self.walk % 2 == 1


def choose(loop: Loop) -> Blocks:
    depth = sum(math.prod(loop.values[each].detail) for each in loop.products)
    width = tile_width(math.prod(loop.cols), 128)
    tile = Tile(64 if len(loop.products) > 1 else 128, width, 8 if width == 128 else 4)
    return Blocks(tile, 64, 3, 3 * (depth <= 128), width >= 64, 2)


class Work(NamedTuple):
    nbytes: int
    flops: int  # of the tensor cores
    instructions: int  # of the other cores


def work(loop: Loop) -> Work:
    points, nbytes, blocks = math.prod(loop.shape), 0, choose(loop)
    depths = {each: padded_depth(loop.values[each].detail, blocks) for each in loop.products}
    inside = {index: loop.needed_for([index]) & loop.deep for index in depths}
    for at, (dtype, strides, _, deep) in enumerate(loop.operands):
        shape, strides = (*loop.shape, *loop.depths.get(at, ())), (*strides, *deep)
        count = math.prod(size for size, stride in zip(shape, strides) if stride)
        nbytes += min(count, extent(shape, strides)) * (dtype.itemsize if dtype else 0)

    def weight(values: Iterable[int]) -> int:
        return sum(_INSTRUCTIONS.get(loop.values[at].op, 1) for at in values)

    cols = math.prod(loop.cols)
    repeats = points // cols * ceil_div(cols, blocks.tile.cols)
    after = weight(set(range(len(loop.values))) - loop.deep) + 2 * len(loop.stores)
    before = sum(depths[at] * weight(values) for at, values in inside.items() if len(values) > 2)
    return Work(nbytes, 2 * points * sum(depths.values()), points * after + repeats * before)


def depth_splits(results: int, depth: tuple[int, ...]) -> tuple[int, ...]:
    """Into how many equal parts to cut a sum's outer dimensions, so that it fills the card.

    At most two dimensions are left to each part.
    """
    tiles = ceil_div(results, 128 * 128)
    wanted, whole = min(2 * MULTIPROCESSORS // tiles, math.prod(depth) // 256), depth[:-2]
    wanted = min(wanted // math.prod(whole), size := depth[len(whole)])
    return *whole, next((count for count in range(wanted, 1, -1) if not size % count), 1)


def depth_step(depth: tuple[int, ...], blocks: Blocks) -> int:
    return max(16, min(blocks.depth, power_of_two(depth[-1])))


def padded_depth(depth: tuple[int, ...], blocks: Blocks) -> int:
    return math.prod(depth[:-1]) * (depth[-1] + -depth[-1] % depth_step(depth, blocks))


def walkers(loop: Loop, blocks: Blocks) -> int:
    """How many programs share the rows."""
    tiles = ceil_div(math.prod(loop.rows), blocks.tile.rows)
    others = math.prod(loop.batch) * ceil_div(math.prod(loop.cols), blocks.tile.cols)
    wanted = max(1, blocks.resident * MULTIPROCESSORS // others) if blocks.resident else tiles
    return min(tiles, wanted, loop.splits or tiles)
