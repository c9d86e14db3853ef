"""What a loop with matrix products asks of the card, for the planner to price.

The weights are fitted to the loops that `product_tiling` was tuned on, whose times they give within
10% on average.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from ..ir.strides import extent
from . import product_tiling
from .loop import Loop
from .tiling import ceil_div

_FLOPS_AN_INSTRUCTION = 22  # that the tensor cores do in the same time
_SLOWER, _SLOWER_IN_SMALL_TILES = 1.2, 1.35  # than cuBLAS's products
_INSTRUCTIONS = {"literal": 0, "scalar": 0, "normal_cdf": 12, "sigmoid": 8, "exp": 4}
_AFTER, _BEFORE = 0.7, 1.35  # the cost of one after the products, and of one in a prologue
# For each element: summing down the rows, starting a loop over a depth, and waiting for a byte.
_SUMMING, _STARTING, _WAITING = 15, 15, 5


class Work(NamedTuple):
    nbytes: int
    flops: float  # that would take cuBLAS as long as all its arithmetic and waiting


def work(loop: Loop) -> Work:
    blocks, cols = product_tiling.choose(loop), math.prod(loop.cols)
    height, width, _ = blocks.tile
    rows = math.prod(loop.shape) // cols * ceil_div(cols, width)  # of all tiles

    def instructions(values: Iterable[int]) -> int:
        return sum(_INSTRUCTIONS.get(loop.values[at].op, 1) for at in values)

    each = _AFTER * instructions(set(range(len(loop.values))) - loop.deep) + len(loop.rows) - 1
    each += _SUMMING * any(store.kind == "sum" for store in loop.stores)
    if not blocks.unrolled:
        each += _STARTING * len(loop.products) + _WAITING * product_tiling.tile_bytes(loop)
    for index in loop.products:
        if len(inside := loop.needed_for([index]) & loop.deep) > 2:
            depth = product_tiling.padded_depth(loop.values[index].detail)
            each += _BEFORE * instructions(inside) * depth / width
    slower = _SLOWER if height * width >= 128 * 128 else _SLOWER_IN_SMALL_TILES
    flops = slower * 2 * product_tiling.total_depth(loop) + _FLOPS_AN_INSTRUCTION * each
    return Work(_moved_bytes(loop), rows * width * flops)


def _moved_bytes(loop: Loop) -> int:
    nbytes = 0
    for at, (dtype, strides, _, deep) in enumerate(loop.operands):
        shape, strides = (*loop.shape, *loop.depths.get(at, ())), (*strides, *deep)
        count = math.prod(size for size, stride in zip(shape, strides) if stride)
        nbytes += min(count, extent(shape, strides)) * (dtype.itemsize if dtype else 0)
    return nbytes
