"""Tiles for loops that have matrix products in them. They depend on shapes alone."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from .loop import Loop
from .tiling import Tile, ceil_div, power_of_two, tile_width

MULTIPROCESSORS = 132
MOST_PRODUCTS = 2  # in one loop
_INSTRUCTIONS = {
    "literal": 0,
    "scalar": 0,
    "erf": 22,
    "tanh": 16,
    "sigmoid": 10,
    "exp": 5,
    "div": 5,
}


class Blocks(NamedTuple):
    tile: Tile
    depth: int  # of a step
    stages: int
    walk: int
    swapped: bool
    resident: int  # programs for each multiprocessor. 0: one program for each tile
    late: bool = True

    @property
    def unrolled(self) -> bool:
        return self.walk % 2 == 1


def choose(loop: Loop) -> Blocks:
    depth = sum(loop.values[each].detail for each in loop.products)
    width = tile_width(math.prod(loop.cols), 128)
    tile = Tile(64 if len(loop.products) > 1 else 128, width, 8 if width == 128 else 4)
    return Blocks(tile, 64, 3, 3 * (depth <= 128), width >= 64, 2)


class Work(NamedTuple):
    nbytes: int
    flops: int  # of the tensor cores
    instructions: int  # of the other cores


def work(loop: Loop) -> Work:
    points, nbytes = math.prod(loop.shape), 0
    depths = {each: loop.values[each].detail for each in loop.products}
    inside = {index: loop.needed_for(loop.values[index].args) & loop.deep for index in depths}
    reach = {
        loop.values[at].detail: depths[index]
        for index, values in inside.items()
        for at in values
        if loop.values[at].op == "load"
    }
    for at, (dtype, strides, *_) in enumerate(loop.operands):
        count = math.prod(size for size, stride in zip(loop.shape, strides) if stride)
        nbytes += count * reach.get(at, 1) * (dtype.itemsize if dtype else 0)

    def weight(values: Iterable[int]) -> int:
        return sum(_INSTRUCTIONS.get(loop.values[at].op, 1) for at in values)

    cols = math.prod(loop.cols)
    repeats = points // cols * ceil_div(cols, choose(loop).tile.cols)
    after = weight(set(range(len(loop.values))) - loop.deep) + 2 * len(loop.stores)
    before = sum(depths[at] * weight(values) for at, values in inside.items() if len(values) > 2)
    return Work(nbytes, 2 * points * sum(depths.values()), points * after + repeats * before)


def depth_splits(results: int, depth: int) -> int:
    """Into how many equal parts to cut a product's sum, so that it fills the card."""
    wanted = min(2 * MULTIPROCESSORS * 128 * 128 // max(results, 128 * 128), depth // 256)
    return next((count for count in range(wanted, 1, -1) if not depth % count), 1)


def depth_step(depth: int, blocks: Blocks) -> int:
    return max(16, min(blocks.depth, power_of_two(depth)))


def walkers(loop: Loop, blocks: Blocks) -> int:
    """How many programs share the rows."""
    tiles = ceil_div(math.prod(loop.rows), blocks.tile.rows)
    others = math.prod(loop.batch) * ceil_div(math.prod(loop.cols), blocks.tile.cols)
    wanted = max(1, blocks.resident * MULTIPROCESSORS // others) if blocks.resident else tiles
    return min(tiles, wanted, loop.splits or tiles)
