"""Tiles for loops that have matrix products in them. They depend on shapes alone.

The choices are the fastest, or nearly, of some twenty for each of 44 loops of vision models on an
H200. bench/test_products.py times them beside cuBLAS and a separate pass.
"""

import math
from enum import Enum
from typing import NamedTuple

from .loop import Loop
from .tiling import Tile, ceil_div, power_of_two, tile_width

MULTIPROCESSORS = 132
SHARED_BYTES = 227 << 10  # of one of those
_TWO_FIT = 128 << 10  # by the estimate of it, which is generous
MOST_PRODUCTS = 2  # in one loop
# These branch for each element, and a whole tile of branches takes minutes to compile.
_BRANCHING = frozenset(["erf", "tanh", "sin", "cos", "log", "log1p"])
_STEP = 64  # along the depth
_LIGHT_LOOP = 16  # values
_VECTOR_BYTES = 8 << 10  # of shared memory, for operands that vary in one direction


class Walk(Enum):
    """How a program goes through a product's depth, and what it fetches ahead."""

    STEPS = "in a loop, which fetches the next steps"
    FLAT = "in one loop with the tiles, so that the next tile's first steps are fetched too"
    WHOLE = "unrolled. All that the next tiles read is fetched ahead"
    LEAN = "unrolled. Only the next tiles' factors are, which leaves room for more programs"


class Blocks(NamedTuple):
    tile: Tile
    walk: Walk
    stages: int
    # The tensor cores compute the transpose. A thread then holds few columns, and sums down the
    # rows by itself. Otherwise it keeps a total for each of its elements.
    swapped: bool
    resident: int  # programs for each multiprocessor. 0: one program for each tile

    @property
    def unrolled(self) -> bool:
        return self.walk in (Walk.WHOLE, Walk.LEAN)


def choose(loop: Loop) -> Blocks:
    blocks = _fastest(loop)
    fewer = blocks._replace(stages=2)
    needed, least = (shared_bytes(loop, each) for each in (blocks, fewer))
    doubles = blocks.unrolled and not blocks.swapped and least <= _TWO_FIT < needed
    return fewer if doubles or needed > SHARED_BYTES else blocks


def is_feasible(loop: Loop) -> bool:
    used = (value.op for value in loop.values)
    return _BRANCHING.isdisjoint(used) and shared_bytes(loop, choose(loop)) <= SHARED_BYTES


def _fastest(loop: Loop) -> Blocks:
    depth, single = total_depth(loop), len(loop.products) == 1
    width = max(64, tile_width(math.prod(loop.cols), 128))
    loads, kinds = tile_bytes(loop) > 0, {store.kind for store in loop.stores}
    windowed = any(len(each) > 1 for each in loop.depths.values())
    shallow = depth <= (128 if single and width > 64 else 256)
    if loads and shallow and "sum" in kinds and "m2" not in kinds:
        return Blocks(Tile(64, 64, 4), Walk.WHOLE, 3, False, 6)
    if loads and depth <= 128 and not loop.splits:
        return Blocks(Tile(64, width, width // 16), Walk.LEAN, 3, True, 4)
    if depth <= 256 and not (loads or windowed):
        light = "sum" in kinds or (len(loop.values) <= _LIGHT_LOOP and not has_prologue(loop))
        return Blocks(Tile(64, width, width // 16 if light else 4), Walk.WHOLE, 3, True, 4)
    if width == 64:
        return Blocks(Tile(128, 64, 4), Walk.STEPS, 3 + (depth > 2048), True, 3 * bool(loop.splits))
    walk = Walk.FLAT if loop.splits and single and 256 < depth <= 512 else Walk.STEPS
    stages = 3 + (depth > 256 and single)
    # A prologue is never unswapped here: with a first factor in registers, and four stages,
    # Triton 3.6 has given wrong sums.
    if has_prologue(loop) or (loop.splits and loads):
        return Blocks(Tile(64, 128, 4), walk, stages, True, 2 * bool(loop.splits))
    if loop.splits:
        return Blocks(Tile(128, 128, 8), walk, stages, True, 1)
    if loads:
        return Blocks(Tile(64, 128, 8), Walk.STEPS, 3, True, 0)
    return Blocks(Tile(128, 128, 8), Walk.STEPS, 3, not single or _column_vectors(loop) > 1, 0)


def shared_bytes(loop: Loop, blocks: Blocks) -> int:
    """At most."""
    (height, width, _), stages, pieces = blocks.tile, blocks.stages, []
    for index in loop.products:
        (first, _), depth = loop.values[index].args, loop.values[index].detail
        deep = _loaded(loop, first) & loop.depths.keys()
        row = sum(_itemsize(loop, at) for at in deep if _along_rows(loop, at))
        staged = 2 * (loop.values[first].op != "load" and blocks.swapped)
        if blocks.unrolled:
            pieces.append(padded_depth(depth) * (height * stages * row + 2 * width))
        else:
            pieces.append(_STEP * stages * (height * row + 2 * width))
        pieces[-1] += _STEP * height * staged
    transposing = 4 * height * width
    if blocks.walk is Walk.STEPS:  # these take turns
        return max(*pieces, transposing) + _VECTOR_BYTES
    ahead = height * width * (stages - 1) * tile_bytes(loop) * (blocks.walk is Walk.WHOLE)
    return sum(pieces) + ahead + transposing + _VECTOR_BYTES


def _loaded(loop: Loop, value: int) -> set[int]:
    values = (loop.values[at] for at in loop.needed_for([value]))
    return {each.detail for each in values if each.op == "load"}


def _itemsize(loop: Loop, operand: int) -> int:
    dtype = loop.operands[operand].dtype
    return dtype.itemsize if dtype else 0


def _along_rows(loop: Loop, operand: int) -> bool:
    return any(loop.operands[operand].strides[len(loop.batch) : -len(loop.cols)])


def _along_columns(loop: Loop) -> list[int]:
    """The operands that it loads, other than factors, which vary so."""
    loaded = {value.detail for value in loop.values if value.op == "load"} - loop.depths.keys()
    return [at for at in loaded if any(loop.operands[at].strides[-len(loop.cols) :])]


def _column_vectors(loop: Loop) -> int:
    return sum(not _along_rows(loop, at) for at in _along_columns(loop))


def tile_bytes(loop: Loop) -> int:
    """What it loads for each element, beside the factors."""
    return sum(_itemsize(loop, at) for at in _along_columns(loop) if _along_rows(loop, at))


def has_prologue(loop: Loop) -> bool:
    return any(loop.values[loop.values[each].args[0]].op != "load" for each in loop.products)


def depth_step(depth: tuple[int, ...]) -> int:
    return max(16, min(_STEP, power_of_two(depth[-1])))


def padded_depth(depth: tuple[int, ...]) -> int:
    return math.prod(depth[:-1]) * (depth[-1] + -depth[-1] % depth_step(depth))


def total_depth(loop: Loop) -> int:
    return sum(padded_depth(loop.values[each].detail) for each in loop.products)


def depth_splits(results: int, depth: tuple[int, ...]) -> tuple[int, ...]:
    """Into how many equal parts to cut a sum's outer dimensions, so that it fills the card.

    At most two dimensions are left to each part.
    """
    tiles = ceil_div(results, 128 * 128)
    wanted, whole = min(2 * MULTIPROCESSORS // tiles, math.prod(depth) // 256), depth[:-2]
    wanted = min(wanted // math.prod(whole), size := depth[len(whole)])
    return *whole, next((count for count in range(wanted, 1, -1) if not size % count), 1)


def walkers(loop: Loop, blocks: Blocks) -> int:
    """How many programs share the rows."""
    tiles = ceil_div(math.prod(loop.rows), blocks.tile.rows)
    others = math.prod(loop.batch) * ceil_div(math.prod(loop.cols), blocks.tile.cols)
    wanted = max(1, blocks.resident * MULTIPROCESSORS // others) if blocks.resident else tiles
    return min(tiles, wanted, loop.splits or tiles)
