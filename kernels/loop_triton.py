"""Write a fused loop as Triton source.

Sizes and strides are launch arguments, so the source, and with it the compiled kernel, is shared by
layers of different widths and by a smaller last batch. Each is passed divided by a power of two and
multiplied back, which tells the compiler that rows are aligned for wide loads.
"""

import math

import torch

from ..ir.symbolic import factor, hint, is_symbolic
from . import tiling
from .launch import Launch, define
from .loop import Loop, Value
from .primitives import PRIMITIVES
from .support import interpreting
from .tiling import ceil_div

TYPES = {
    torch.bool: "tl.int1",
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.bfloat16",
    torch.float32: "tl.float32",
}
_MASKS = {(True, True): "mask", (True, False): "rmask", (False, True): "cmask"}
MOMENTS = ("mean", "m2")


def _rounded_to_bfloat16(name: str) -> str:
    """From and to float32."""
    if not interpreting():
        # The upper half of a packed pair is the result already. A single conversion would queue
        # for the unit that computes `exp`, and then need a shift.
        pack = "'cvt.rn.bf16x2.f32 $0, $1, 0f00000000;', '=r,r'"
        return f"tl.inline_asm_elementwise({pack}, [{name}], tl.float32, True, 1)"
    # The interpreter's own conversion does not round to nearest.
    bits = f"{name}.to(tl.uint32, bitcast=True)"
    nearest = f"((({bits} + 0x7FFF + (({bits} >> 16) & 1)) >> 16) << 16)"
    return f"tl.where({name} != {name}, {name}, {nearest}.to(tl.float32, bitcast=True))"


class Writer:
    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.scalars: list[int | float] = []
        self.before: list[str] = []  # what does not depend on the row
        self.offsets: dict[tuple[str, tuple[int, ...]], str] = {}
        self.row_offsets: list[str] = []
        first_row, first_col = len(loop.batch), len(loop.batch) + len(loop.rows)
        self.groups = {"b": slice(first_row), "r": slice(first_row, first_col)}
        self.groups["c"] = slice(first_col, None)

        self.rows, self.cols = math.prod(loop.rows), math.prod(loop.cols)
        self.lay_out()
        spans = (
            zip((*loop.shape, *loop.depths.get(at, ())), (*each.strides, *each.deep))
            for at, each in enumerate(loop.operands)
        )
        reach = [sum(size * abs(stride) for size, stride in span) for span in spans]
        self.wide = tiling.is_wide(*reach, math.prod(loop.shape), self.splits * self.span)

        self.varies: list[bool] = []  # with the row
        for value in loop.values:
            loads = value.op == "load" and self.extent(value.detail)[0]
            self.varies.append(loads or any(self.varies[arg] for arg in value.args))

    def lay_out(self) -> None:
        """Choose the tile, and share the rows out between programs."""
        loop, last_row = self.loop, self.groups["r"].stop - 1
        transposed = [
            (operand.dtype or torch.int32).itemsize
            for operand in loop.operands
            if loop.rows and operand.strides[last_row] == 1 and operand.strides[-1] > 1
        ]
        self.tile = tiling.choose_tile(
            not loop.rows,
            self.cols,
            loop.reduces_across,
            loop.splits > 0,
            min(transposed, default=0),
        )
        self.splits = loop.splits or ceil_div(self.rows, self.tile.rows)
        trips = ceil_div(ceil_div(self.rows, loop.splits), self.tile.rows) if loop.splits else 1
        self.span = trips * self.tile.rows

    def launch(self) -> Launch:
        dtypes = [operand.dtype for operand in self.loop.operands]
        body = "".join(f"    {line}\n" for line in self.lines())
        pointers = [f"p{at}" for at, dtype in enumerate(dtypes) if dtype is not None]
        parameters = ", ".join(pointers + [f"s{at}" for at in range(len(self.scalars))])
        function = define(f"def kernel({parameters}):\n{body}")
        programs = math.prod(self.loop.batch) * self.splits * ceil_div(self.cols, self.tile.cols)
        pointees = tuple(dtype for dtype in dtypes if dtype is not None)
        return Launch(function, pointees, tuple(self.scalars), programs, self.tile.warps)

    def scalar(self, number: int | float) -> str:
        self.scalars.append(number)
        return f"s{len(self.scalars) - 1}"

    def multiple(self, number: int) -> str:
        unit = factor(number, 8)
        name = self.scalar(number // unit)
        return f"({name}.to(tl.int64) * {unit})" if self.wide else f"({name} * {unit})"

    def extent(self, operand: int) -> tuple[bool, bool]:
        """Whether an operand changes along the rows, and along the columns."""
        strides = self.loop.operands[operand].strides
        return any(strides[self.groups["r"]]), any(strides[self.groups["c"]])

    def mask(self, operand: int, exact: str | None) -> str | None:
        return "rmask & padded" if exact == "mask" and self.loop.operands[operand].padded else exact

    def coordinates(self, group: str) -> list[str]:
        """Lines that split a group's flat index into one index a dimension."""
        sizes = self.loop.shape[self.groups[group]]
        lines = [f"{group}0 = {group}"]
        for dim in range(len(sizes) - 1, 0, -1):
            # Columns keep their alignment; small sizes are cheap to divide by when known.
            small = not is_symbolic(sizes[dim]) and sizes[dim] <= 4
            size = str(sizes[dim]) if small else self.multiple(sizes[dim])
            lines += [f"{group}{dim} = {group}0 % {size}", f"{group}0 = {group}0 // {size}"]
        return lines

    def offset(self, operand: int) -> str:
        terms = ["origin"]
        for group, dims in self.groups.items():
            sizes, strides = self.loop.shape[dims], self.loop.operands[operand].strides[dims]
            if not any(strides):
                continue
            if (group, strides) not in self.offsets:
                flat = all(a == b * n for a, b, n in zip(strides, strides[1:], sizes[1:]))
                parts = [(group, strides[-1])]
                if not flat:
                    parts = [(f"{group}{dim}", s) for dim, s in enumerate(strides) if s]
                total = " + ".join(i if s == 1 else f"{i} * {self.multiple(s)}" for i, s in parts)
                name = self.offsets[group, strides] = f"o{len(self.offsets)}"
                (self.row_offsets if group == "r" else self.before).append(f"{name} = {total}")
            terms.append(self.offsets[group, strides])
        return " + ".join(terms)

    def instruction(self, value: Value) -> str:
        args = [f"v{arg}" for arg in value.args]
        if value.op == "load":
            dtype = self.loop.operands[value.detail].dtype
            if dtype is None:
                return self.offset(value.detail)
            mask = self.mask(value.detail, _MASKS.get(self.extent(value.detail)))
            loaded = f"tl.load(p{value.detail} + ({self.offset(value.detail)})"
            loaded += f", {mask})" if mask else ")"
            return loaded + (".to(tl.float32)" if dtype.is_floating_point else "")
        if value.op in ("literal", "scalar"):
            kind = "tl.float32" if isinstance(hint(value.detail), float) else "tl.int64"
            if repr(value.detail) == "-0.0":  # Triton makes every zero a positive one
                return "tl.full([1, 1], 0x80000000, tl.uint32).to(tl.float32, bitcast=True)"
            written = value.op == "literal" and math.isfinite(value.detail)
            number = repr(value.detail) if written else self.scalar(value.detail)
            return f"tl.full([1, 1], {number}, {kind})"
        if value.op == "cast":
            if self.exact_dtype(value.args[0]) == value.detail == torch.bfloat16:
                return args[0]
            if value.detail == torch.bool:
                return f"{args[0]} != 0"
            if value.detail == torch.bfloat16:
                return _rounded_to_bfloat16(f"{args[0]}.to(tl.float32)")
            return f"{args[0]}.to(tl.float32).to({TYPES[value.detail]}).to(tl.float32)"
        if value.op == "sum":
            return f"tl.sum(tl.where(cmask, {args[0]}, 0.0), 1)[:, None]"
        if value.op == "max":
            return f"tl.max(tl.where(cmask, {args[0]}, float('-inf')), 1)[:, None]"
        primitive = PRIMITIVES[value.op]
        return ((interpreting() and primitive.interpreted) or primitive.triton).format(*args)

    def exact_dtype(self, index: int) -> torch.dtype | None:
        """A dtype that is known to hold the value exactly."""
        op, _, detail = self.loop.values[index]
        if op == "load":
            return self.loop.operands[detail].dtype
        return detail if op == "cast" else None

    def enter_program(self) -> None:
        """Find its columns, its batch and its split of the rows."""
        width, widen = self.tile.cols, ".to(tl.int64)" if self.wide else ""
        blocks, splits = map(self.scalar, (ceil_div(self.cols, width), self.splits))
        self.before += [
            f"program = tl.program_id(0){widen}",
            "origin = tl.zeros([1, 1], tl.int32)",
            f"c = program % {blocks} * {width} + tl.arange(0, {width})[None, :]",
            f"cmask = c < {self.multiple(self.cols)}",
            f"split = program // {blocks} % {splits}",
            f"b = program // {blocks} // {splits}",
            *self.coordinates("b"),
            *self.coordinates("c"),
        ]
        if any(operand.padded for operand in self.loop.operands):
            self.before.append(f"padded = c < {self.multiple(self.cols + -self.cols % 8)}")

    def enter_tile(self) -> list[str]:
        rows = f"r = top + tl.arange(0, {self.tile.rows})[:, None]"
        masks = [f"rmask = r < {self.row_count()}", "mask = rmask & cmask"]
        return [rows, *masks, *self.coordinates("r")]

    def lines(self) -> list[str]:
        loop, height = self.loop, self.tile.rows
        self.enter_program()
        span = self.scalar(self.span // height)
        self.before += [
            f"first = split * {span} * {height}",
            f"last = tl.minimum(first + {span} * {height}, {self.row_count()})",
        ]
        enter_tile = self.enter_tile()

        lines = {}
        for index, value in enumerate(loop.values):
            lines[index] = f"v{index} = {self.instruction(value)}"
            if not self.varies[index]:
                self.before.append(lines.pop(index))
        start, accumulate, finish = self.reductions()
        writes = [self.write(s.operand, s.value) for s in loop.stores if s.kind == "value"]
        enter_tile += self.row_offsets

        body = [*enter_tile, *lines.values(), *accumulate]
        body += ["tl.debug_barrier()"] * loop.barrier + writes
        return self.before + self.pivots(enter_tile, lines) + start + self.walk(body) + finish

    def row_count(self) -> str:
        # Alignment of the rows helps only operands that are contiguous along them.
        last = self.groups["r"].stop - 1
        contiguous = self.loop.rows and any(o.strides[last] == 1 for o in self.loop.operands)
        along = contiguous and (self.cols == 1 or not self.loop.reduces_across)
        return self.multiple(self.rows) if along else self.scalar(self.rows)

    def walk(self, body: list[str]) -> list[str]:
        rows = self.tile.rows
        if not self.loop.splits:
            return ["top = first", *body]
        inner = ["    " + line for line in body]
        if interpreting():  # its `range` fails on run-time bounds with Triton 3.6 and NumPy 2.4
            return ["top = first", "while top < last:", *inner, f"    top = top + {rows}"]
        loads = (value.detail for value in self.loop.values if value.op == "load")
        dtypes = (self.loop.operands[each].dtype for each in loads if all(self.extent(each)))
        stages = tiling.choose_stages(self.tile, sum(each.itemsize for each in dtypes if each))
        head = f"for trip in tl.range(0, tl.cdiv(last - first, {rows}), num_stages={stages}):"
        return [head, f"    top = first + trip * {rows}", *inner]

    def pivots(self, enter_tile: list[str], lines: dict[int, str]) -> list[str]:
        """Moments are taken about the first tile's mean, lest a large mean swamp the variance."""
        values = sorted({s.value for s in self.loop.stores if s.kind in MOMENTS})
        if not values:
            return []
        needed = self.loop.needed_for(values)
        text = ["top = first", *enter_tile, *(line for i, line in lines.items() if i in needed)]
        count = f"tl.maximum(tl.minimum(last - first, {self.tile.rows}), 1).to(tl.float32)"
        for value in values:
            text.append(
                f"pivot{value} = tl.sum(tl.where(mask, v{value}, 0.0), 0)[None, :] / {count}"
            )
        return text

    def reductions(self) -> tuple[list[str], list[str], list[str]]:
        """Lines for before the walk, for each tile, and for after it."""
        stores = [store for store in self.loop.stores if store.kind != "value"]
        if not stores:
            return [], [], []
        zeros = f"tl.zeros([{self.tile.rows}, {self.tile.cols}], tl.float32)"
        start, accumulate = [], []
        finish = ["count = tl.maximum(last - first, 0).to(tl.float32)"]
        for v in sorted({store.value for store in stores if store.kind == "sum"}):
            start.append(f"total{v} = {zeros}")
            accumulate.append(f"total{v} += tl.where(mask, v{v}, 0.0)")
            finish.append(f"sum{v} = tl.sum(total{v}, 0)[None, :]")
        for v in sorted({store.value for store in stores if store.kind in MOMENTS}):
            start += [f"linear{v} = {zeros}", f"square{v} = {zeros}"]
            accumulate.append(f"d{v} = tl.where(mask, v{v} - pivot{v}, 0.0)")
            accumulate += [f"linear{v} += d{v}", f"square{v} += d{v} * d{v}"]
            finish += [
                f"drift{v} = tl.sum(linear{v}, 0)[None, :] / tl.maximum(count, 1.0)",
                f"mean{v} = pivot{v} + drift{v}",
                f"raw{v} = tl.sum(square{v}, 0)[None, :] - drift{v} * drift{v} * count",
                f"m2{v} = tl.maximum(raw{v}, 0.0, tl.PropagateNan.ALL)",
            ]
        return start, accumulate, finish + self.write_partials()

    def write_partials(self) -> list[str]:
        lines = [f"slot = split * {self.multiple(self.loop.slot_stride)}"]
        for store in (each for each in self.loop.stores if each.kind != "value"):
            result = "count" if store.kind == "count" else f"{store.kind}{store.value}"
            offset = self.offset(store.operand) + ("" if self.cols > 1 else " + c * 0")
            lines.append(f"tl.store(p{store.operand} + slot + ({offset}), {result}, cmask)")
        return lines

    def write(self, operand: int, value: int) -> str:
        name = f"v{value}"
        dtype, (op, args, detail) = self.loop.operands[operand].dtype, self.loop.values[value]
        if dtype == torch.bfloat16 and interpreting():
            bits = f"{_rounded_to_bfloat16(name)}.to(tl.uint32, bitcast=True)"
            name = f"({bits} >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)"
        elif op == "cast" and detail == dtype == torch.bfloat16:
            name = f"v{args[0]}.to(tl.float32)"  # the store rounds it, two at a time
        along_rows, along_cols = self.extent(operand)
        if not along_cols and self.loop.reduces_across and along_rows:
            return f"tl.store(p{operand} + ({self.offset(operand)}), {name}, rmask)"
        if not along_cols and self.loop.reduces_across:
            return f"tl.store(p{operand} + ({self.offset(operand)}) + r * 0, {name}, rmask)"
        # A group of one element adds no offset of its own, but the store needs the tile's shape.
        offset = (
            self.offset(operand) + " + r * 0" * (not along_rows) + " + c * 0" * (not along_cols)
        )
        return f"tl.store(p{operand} + ({offset}), {name}, {self.mask(operand, 'mask')})"
