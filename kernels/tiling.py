"""Tile sizes for fused loops. They depend on shapes alone, so runs are repeatable.

A symbolic size gets the tile of its hint, so no new size needs a new kernel.
"""

from typing import NamedTuple

from ..ir.symbolic import hint, is_symbolic, require

# Tuned on an H100 with bench/test_kernels.py.
MAP_TILE = 2048
REDUCTION_TILE = 2048
MAX_TILE_COLS = 128
TRANSPOSING_COLS = 64
REDUCTION_PROGRAMS = 528  # four for each multiprocessor; twice that is 6 µs slower on 25 MiB
MAX_SPLITS = 512
STAGES = 3  # tiles in flight in a reduction; with 1 it is 8 to 38% slower
WARPS = 4
SHARED_BYTES = 96 << 10  # for the tiles that wait; consumer cards give a program 99 KiB


class Tile(NamedTuple):
    rows: int
    cols: int
    warps: int


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The least power of two that is at least n."""
    return 1 << max(0, hint(n) - 1).bit_length()


def is_wide(*reaches: int) -> bool:
    """Whether offsets up to these need 64 bits. Those that may soon grow so far get them now."""
    limits = (1 << 27 if is_symbolic(each) else 1 << 30 for each in reaches)
    soon = any(hint(reach) >= limit for reach, limit in zip(reaches, limits))
    return soon or any(reach >= 1 << 30 for reach in reaches)


def tile_width(cols: int, limit: int) -> int:
    """The widest tile that leaves few lanes idle."""
    cols = hint(cols)
    width = min(power_of_two(cols), limit)
    while width > 16 and cols < 0.7 * width * ceil_div(cols, width):
        width //= 2
    return width


def choose_tile(flat: bool, cols: int, across: bool, down: bool, transposed: int = 0) -> Tile:
    """`flat` loops have no rows; `across` and `down` say what is reduced.

    `transposed` is the least item size of the operands that lie along the rows, if there are any.
    """
    size = REDUCTION_TILE if down else MAP_TILE
    if across:
        width = power_of_two(cols)
        require(cols <= width)
        return Tile(max(1, size // width), width, WARPS if width <= 2048 else 8)
    if flat:
        return Tile(1, size, WARPS)
    if transposed:
        width = tile_width(cols, TRANSPOSING_COLS)
        # Two-byte items need twice the rows to fill a cache line, and are then up to 20% faster.
        return Tile(size // width * (2 if transposed == 2 and not down else 1), width, WARPS)
    width = tile_width(cols, MAX_TILE_COLS if hint(cols) < 8192 or down else 1024)
    return Tile(size // width, width, WARPS)


def choose_stages(tile: Tile, bytes_an_element: int) -> int:
    return min(STAGES, 1 + SHARED_BYTES // max(1, tile.rows * tile.cols * bytes_an_element))


def choose_splits(batch: int, rows: int, cols: int, across: bool) -> int:
    """How many programs share a reduction down the rows: enough to fill the card."""
    batch, rows, cols = hint(batch), hint(rows), hint(cols)
    tile = choose_tile(False, cols, across, down=True)
    others = batch * ceil_div(cols, tile.cols)
    return max(1, min(REDUCTION_PROGRAMS // others, MAX_SPLITS, rows // (4 * tile.rows)))
