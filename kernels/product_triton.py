"""Write a fused loop that has matrix products in it as Triton source.

For each tile, a product walks its depth and works out its first factor on the way in. The rest of
the loop then finds the result in registers. No sum depends on the tile, so a product gives the same
bits in every loop that repeats it.
"""

import itertools
import math
from typing import NamedTuple

import torch

from . import product_tiling
from .loop import Loop
from .loop_triton import MOMENTS, TYPES, Writer
from .product_tiling import Walk
from .support import interpreting
from .tiling import ceil_div

_OVER_TILES = {
    Walk.STEPS: "num_stages=1",
    Walk.FLAT: "flatten=True",
    Walk.WHOLE: "num_stages={}",
    Walk.LEAN: "",  # by default Triton fetches only a product's factors ahead, in three stages
}


def _repeated(name: str, start: str, stop: str, step: str, how: str, body: list[str]) -> list[str]:
    inner = ["    " + line for line in body]
    if interpreting():  # its `range` fails on run-time bounds with Triton 3.6 and NumPy 2.4
        return [f"{name} = {start}", f"while {name} < {stop}:", *inner, f"    {name} += {step}"]
    return [f"for {name} in tl.range({start}, {stop}, {step}, {how}):", *inner]


class _Piece(NamedTuple):
    """One step along a product's depth, as source."""

    name: str
    run: str  # along the outer dimension, if there are two
    start: str
    length: int
    limit: str  # of the inner dimension, if the piece may pass it


class ProductWriter(Writer):
    def __init__(self, loop: Loop) -> None:
        self.blocks = product_tiling.choose(loop)
        super().__init__(loop)

    def lay_out(self) -> None:
        self.tile = self.blocks.tile
        self.walkers = product_tiling.walkers(self.loop, self.blocks)
        self.splits = self.loop.splits or self.walkers
        self.span = ceil_div(ceil_div(self.rows, self.tile.rows), self.splits) * self.tile.rows

    def lines(self) -> list[str]:
        loop, height = self.loop, self.tile.rows
        self.enter_program()
        enter_tile, body, made = self.enter_tile(), list[str](), set(loop.deep)
        # Other values come after the products, as what waits for one takes its registers.
        loads = (at for at, value in enumerate(loop.values) if value.op == "load")
        early = loads if self.blocks.walk is Walk.LEAN else ()
        whole = [at for at in early if all(self.extent(loop.values[at].detail))]
        for index in [*whole, *sorted(loop.needed_for(loop.products)), *range(len(loop.values))]:
            if index not in made:
                made.add(index)
                body += self.product(index) if index in loop.products else [self.assigned(index)]
        start, accumulate, finish = self.reductions()
        body += accumulate + ["tl.debug_barrier()"] * loop.barrier
        body += [self.write(s.operand, s.value) for s in loop.stores if s.kind == "value"]
        body = enter_tile + self.row_offsets + body
        if self.walkers * height >= self.rows and not loop.splits:
            return [*self.before, f"top = split * {height}", *body]
        walkers = self.scalar(self.walkers)
        self.before.append(f"last = tl.where(split < {walkers}, {self.row_count()}, 0)")
        how = _OVER_TILES[self.blocks.walk].format(self.blocks.stages)
        walk = _repeated("top", f"split * {height}", "last", f"{walkers} * {height}", how, body)
        return self.before + start + walk + finish

    def assigned(self, index: int) -> str:
        return f"v{index} = {self.instruction(self.loop.values[index])}"

    def product(self, index: int) -> list[str]:
        (height, width, _), shape = self.tile, self.loop.values[index].detail
        step, depth, runs = product_tiling.depth_step(shape), shape[-1], math.prod(shape[:-1])
        sizes = [width, height] if self.blocks.swapped else [height, width]
        lines = [f"total{index} = tl.zeros({sizes}, tl.float32)"]
        if self.blocks.unrolled:  # and the second factor stays in shared memory for all tiles
            for run, start in itertools.product(range(runs), range(0, depth, step)):
                limit = str(depth) * (start + step > depth)
                piece = _Piece(f"{index}_{run}_{start}", str(run), str(start), step, limit)
                self.before += self.second(index, piece)
                lines += self.first(index, piece)
        else:
            count, steps = f"step{index}", self.scalar(ceil_div(depth, step))
            outer, inner = (
                (f"{count} // {steps}", f"{count} % {steps}") if runs > 1 else ("0", count)
            )
            limit = self.multiple(depth) if depth % step else ""
            piece = _Piece(str(index), outer, f"{inner} * {step}", step, limit)
            body = self.second(index, piece) + self.first(index, piece)
            stop, how = (
                self.scalar(runs * ceil_div(depth, step)),
                f"num_stages={self.blocks.stages}",
            )
            lines += _repeated(count, f"{stop} * 0", stop, "1", how, body)
        return [*lines, f"v{index} = total{index}{'.T' * self.blocks.swapped}"]

    def load_deep(self, operand: int, k: str, piece: _Piece) -> str:
        along_rows, along_cols = self.extent(operand)
        *outer, inner = self.loop.operands[operand].deep
        terms = [self.offset(operand), k if inner == 1 else f"{k} * {self.multiple(inner)}"]
        terms += [f"{piece.run} * {self.multiple(stride)}" for stride in outer]
        masks = ["rmask"] * along_rows + ["cmask"] * along_cols
        masks += [f"({k} < {piece.limit})"] * bool(piece.limit)
        zeros = f", {' & '.join(masks)}, 0" * bool(masks)
        return f"tl.load(p{operand} + ({' + '.join(terms)}){zeros})"

    def depths(self, piece: _Piece) -> str:
        return f"({piece.start} + tl.arange(0, {piece.length})){'.to(tl.int64)' * self.wide}"

    def factor_dtype(self, index: int) -> torch.dtype:
        dtype = self.exact_dtype(self.loop.values[index].args[1])
        assert dtype is not None
        return torch.float32 if interpreting() else dtype  # NumPy has no bfloat16

    def second(self, index: int, piece: _Piece) -> list[str]:
        name = piece.name
        operand = self.loop.values[self.loop.values[index].args[1]].detail
        loaded = self.load_deep(operand, f"j{name}", piece)
        return [
            f"j{name} = {self.depths(piece)}[:, None]",
            f"w{name} = {loaded}.to({TYPES[self.factor_dtype(index)]}){'.T' * self.blocks.swapped}",
        ]

    def first(self, index: int, piece: _Piece) -> list[str]:
        """Lines that work out a piece of the first factor, and add its product to the total."""
        loop, name, limit = self.loop, piece.name, piece.limit
        factor, k = loop.values[index].args[0], f"k{name}"
        lines = [f"{k} = {self.depths(piece)}[None, :]"]
        for at in sorted(loop.needed_for([factor]) & loop.deep):
            op, _, operand = loop.values[at]
            if op == "load":
                dtype = loop.operands[operand].dtype
                widen = ".to(tl.float32)" * bool(dtype and dtype.is_floating_point)
                lines.append(f"v{at} = {self.load_deep(operand, k, piece)}{widen}")
            else:
                lines.append(self.assigned(at))
        op, args, _ = loop.values[factor]
        value = f"v{args[0] if op == 'cast' and not interpreting() else factor}"
        if limit and op != "load":
            value = f"tl.where({k} < {limit}, {value}, 0.0)"
        x = f"{value}.to(tl.float32).to({TYPES[self.factor_dtype(index)]})"
        factors = f"w{name}, {x}.T" if self.blocks.swapped else f"{x}, w{name}"
        return [*lines, f"total{index} = tl.dot({factors}, total{index})"]

    def reductions(self) -> tuple[list[str], list[str], list[str]]:
        """Swapped, each tile is summed down its rows at once, which saves many registers."""
        if not (stores := [store for store in self.loop.stores if store.kind != "value"]):
            return [], [], []
        height, width, _ = self.tile
        zeros = f"tl.zeros([1, {width}], tl.float32)"

        def masked(value: str) -> str:
            spread = f"tl.broadcast_to({value}, [{height}, {width}])"
            return f"tl.where(rmask, {spread}, 0.0)" if self.rows % height else spread

        def down(value: str) -> str:
            return f"tl.sum({masked(value)}, 0)[None, :]"

        finish: list[str] = []
        start = ["count = tl.zeros([], tl.float32)"]
        more = f"tl.minimum(last - top, {height}).to(tl.float32)"
        accumulate = [f"more = {more}", "count += more"]
        for v in sorted({store.value for store in stores if store.kind == "sum"}):
            if self.blocks.swapped:
                start.append(f"sum{v} = {zeros}")
                accumulate.append(f"sum{v} += {down(f'v{v}')}")
            else:
                start.append(f"all{v} = tl.zeros([{height}, {width}], tl.float32)")
                accumulate.append(f"all{v} += {masked(f'v{v}')}")
                finish.append(f"sum{v} = tl.sum(all{v}, 0)[None, :]")
        for v in sorted({store.value for store in stores if store.kind in MOMENTS}):
            start += [f"mean{v} = {zeros}", f"m2{v} = {zeros}"]
            accumulate += [
                f"centre{v} = {down(f'v{v}')} * (1.0 / more)",
                f"d{v} = v{v} - centre{v}",
                f"gap{v} = centre{v} - mean{v}",
                f"shift{v} = gap{v} * (more / count)",
                f"mean{v} += shift{v}",
                f"m2{v} += {down(f'd{v} * d{v}')} + shift{v} * (count - more) * gap{v}",
            ]
        return start, accumulate, finish + self.write_partials()
