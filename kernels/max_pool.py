"""2-d max pooling that saves one byte an output, where ATen saves eight.

The byte is the winner's place in its window. Forward reads the input and writes output and places;
backward gathers from the windows that cover each input, so it needs no atomics. As in ATen, the
first of equal values wins, and NaN beats everything.

Channels-last, a thread takes neighbouring channels. Channels-first, it takes a *run* of outputs in
a row, whose inputs it moves in one wide access.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from ..ir.symbolic import factor
from .launch import Launch, define
from .tiling import ceil_div, is_wide, tile_width

MAX_WINDOW = 64  # windows and steps are unrolled
# On an H100 one warp is the fastest: it needs no barrier to look for NaN.
_TILE = 256
_WARPS = 1
_RUNS, _RUN_WARPS = 64, 1  # the same, channels-first
_WIDEST = 16  # bytes in one access


@dataclass(frozen=True)
class Pooling:
    shape: tuple[int, ...]  # N, C, H, W
    strides: tuple[int, ...]
    pooled_shape: tuple[int, ...]
    pooled_strides: tuple[int, ...]  # of the places too
    window: tuple[int, ...]
    step: tuple[int, ...]
    padding: tuple[int, ...]
    dtype: torch.dtype

    def taps(self) -> Iterator[tuple[int, tuple[slice, ...], tuple[slice, ...]]]:
        """For each place in the window: the outputs that have it, and their inputs there."""
        for place, tap in enumerate(itertools.product(*map(range, self.window))):
            outputs, inputs = [slice(None)] * 2, [slice(None)] * 2
            for axis, (k, step, pad) in enumerate(zip(tap, self.step, self.padding), 2):
                first = max(0, ceil_div(pad - k, step))
                stop = min(self.pooled_shape[axis], (self.shape[axis] - 1 + pad - k) // step + 1)
                start, count = first * step - pad + k, max(0, stop - first)
                outputs.append(slice(first, first + count))
                inputs.append(slice(start, start + count * step, step))
            yield place, tuple(outputs), tuple(inputs)

    @property
    def channels_last(self) -> bool:
        return self.strides[1] == 1 and self.pooled_strides[1] == 1

    @functools.cached_property
    def run(self) -> int:
        """The most outputs that divide every row into aligned pieces, as do their inputs."""
        step, most = self.step[1], _WIDEST // self.dtype.itemsize
        if self.channels_last or (self.strides[3], self.pooled_strides[3]) != (1, 1) or most % step:
            return 1
        inputs = math.gcd(*(factor(each, most) for each in (self.shape[3], *self.strides[:3])))
        outputs = (factor(each, most) for each in (self.pooled_shape[3], *self.pooled_strides[:3]))
        return math.gcd(max(1, inputs // step), *outputs)

    def _piece(self, pointer: str) -> int:
        """How many columns a point has."""
        return self.run * self.step[1] if pointer == "x" else self.run

    def _access(self, pointer: str, row: str, col: int, wide: bool = False) -> str:
        """An address and its mask, `col` columns from the point's first."""
        name, of = ("x", "") if pointer == "x" else ("pooled", "pooled_")
        column = f"(col * {self._piece(pointer)} + {col})"
        across = column if self.run > 1 else f"{column} * {name}_w"
        across += f" + tl.arange(0, {self._piece(pointer)})[None, :]" * wide
        inside = f"({row} >= 0) & ({row} < {of}height) & ({column} < {of}width)"
        inside += f" & ({column} >= 0)" * (col < 0)
        return f"{pointer} + (in_{name} + ({row}) * {name}_h + {across}), mask & {inside}"

    def loads(self, name: str, pointer: str, row: str, cols: range, other: str) -> list[str]:
        """Lines that load these columns of a row, as `name_0` and so on."""
        lines, wide = [], range(self._piece(pointer) * (self.run > 1))
        kind = "tl.int32" if pointer == "places" else "tl.float32"
        names = {
            col: f"{name}_{col - cols.start}" if col in cols else "_" for col in (*wide, *cols)
        }
        if wide:
            pairs = [2] * (len(wide).bit_length() - 1)
            loaded = f"tl.load({self._access(pointer, row, 0, True)}, {other}).to({kind})"
            lines.append(f"{name} = tl.reshape({loaded}, [col.shape[0], 1, {str(pairs)[1:-1]}])")
            lines += _split(name, [names[col] for col in wide])
        for col in (col for col in cols if col not in wide):
            loaded = f"tl.load({self._access(pointer, row, col)}, {other})"
            lines.append(f"{names[col]} = {loaded}.to({kind})")
        return lines

    def stores(self, pointer: str, row: str, values: Sequence[str]) -> list[str]:
        """Lines that store a point's columns of a row."""
        if self.run == 1:
            places = (self._access(pointer, row, col).split(", ") for col in range(len(values)))
            return [f"tl.store({at}, {value}, {mask})" for value, (at, mask) in zip(values, places)]
        at, _, mask = self._access(pointer, row, 0, True).rpartition(", ")
        joined = f"tl.reshape({_joined(values)}, [col.shape[0], {len(values)}])"
        return [f"tl.store({at}, {joined}, {mask})"]

    def launch(self, pointers: Sequence[str], body: Sequence[str], grid: Sequence[int]) -> Launch:
        """`body` runs for a tile of channels `c` at points `n, row, col` of a `grid`.

        Its pointers are `x` (the input's shape), `pooled` and `places`. `in_x` and `in_pooled`
        are where the tile starts in them, at row 0 and column 0.
        """
        batch, channels, *sides = self.shape
        last, points = self.channels_last, batch * math.prod(grid)
        cols = tile_width(channels, 128) if last else 1
        rows, warps = (_RUNS, _RUN_WARPS) if self.run > 1 else (_TILE // cols, _WARPS)
        names = ("down", "across", "height", "width", "pooled_height", "pooled_width")
        sizes = dict(zip(names, (*grid, *sides, *self.pooled_shape[2:])))
        steps = {
            f"{name}_{dim}": stride
            for name, strides in (("x", self.strides), ("pooled", self.pooled_strides))
            for dim, stride in zip("nchw", strides)
        }
        # Each is passed divided by this and multiplied back, so that the compiler uses wide loads.
        scalars = {"points": points, "channels": channels, **sizes, **steps}
        if last:
            aligned = ["channels", *(name for name in steps if name[-1] != "c")]
            units = dict.fromkeys(aligned, math.gcd(*(factor(scalars[n], 8) for n in aligned)))
        else:
            aligned = [name for name in steps if name[-1] != "w"] * (self.run > 1)
            units = {name: self._piece(name[:-2]) for name in aligned}
        wide = is_wide(*(n * stride for n, stride in zip(self.shape, self.strides)))
        widen = ".to(tl.int64)" * wide
        lines = [
            *(f"{name} = {name}{widen} * {units.get(name, 1)}" for name in ("channels", *steps)),
            f"program, blocks = tl.program_id(0){widen}, tl.cdiv(channels, {cols})",
            f"c = program % blocks * {cols} + tl.arange(0, {cols})[None, :]",
            f"point = program // blocks * {rows} + tl.arange(0, {rows})[:, None]",
            "col, row, n = point % across, point // across % down, point // across // down",
            "mask = (point < points) & (c < channels)",
            f"in_x = n * x_n + {'c' if last else 'c * x_c'}",
            f"in_pooled = n * pooled_n + {'c' if last else 'c * pooled_c'}",
            *body,
        ]
        header = f"def kernel({', '.join([*pointers, *scalars])}):"
        dtypes = tuple(torch.int8 if name == "places" else self.dtype for name in pointers)
        function = define("\n    ".join([header, *lines]) + "\n")
        programs = ceil_div(points, rows) * ceil_div(channels, cols)
        passed = tuple(value // units.get(name, 1) for name, value in scalars.items())
        return Launch(function, dtypes, passed, programs, warps)


def _split(name: str, names: Sequence[str]) -> list[str]:
    """Lines that take apart a tensor whose last dimensions are all 2."""
    if len(names) == 2:
        return [f"{names[0]}, {names[1]} = tl.split({name})"]
    halves = _split(f"{name}e", names[::2]) + _split(f"{name}o", names[1::2])
    return [f"{name}e, {name}o = tl.split({name})", *halves]


def _joined(values: Sequence[str]) -> str:
    if len(values) == 1:
        return values[0]
    return f"tl.join({_joined(values[::2])}, {_joined(values[1::2])})"


@dataclass(frozen=True)
class MaxPool:
    """Takes the input, then the output and the places."""

    pooling: Pooling

    @property
    def reference_workspace(self) -> int:
        return 2 * math.prod(self.pooling.pooled_shape)

    def reference(self, *tensors: torch.Tensor) -> None:
        x, best, places = tensors
        best.fill_(-math.inf)
        taps = list(self.pooling.taps())
        for place, outputs, _ in reversed(taps):
            places[outputs].fill_(place)
        for place, outputs, inputs in taps:
            wins = (x[inputs] > best[outputs]).logical_or_(x[inputs].isnan())
            torch.where(wins, x[inputs], best[outputs], out=best[outputs])
            places[outputs].masked_fill_(wins, place)

    def launch(self) -> Launch:
        pooling = self.pooling
        (high, wide), step, padding = pooling.window, pooling.step, pooling.padding
        run, cols = pooling.run, range(-padding[1], (pooling.run - 1) * step[1] + wide - padding[1])
        body, taps = [f"top = row * {step[0]} - {padding[0]}"], list[list[str]]()
        for i in range(high):
            body += pooling.loads(f"v{i}", "x", f"top + {i}", cols, "float('-inf')")
        for k in range(run):
            taps.append([f"v{i}_{k * step[1] + j}" for i in range(high) for j in range(wide)])
            left = f"(col * {run} + {k}) * {step[1]} - {padding[1]}"
            # Where all is -inf nothing wins, and the first place that is no padding stands.
            first = f"(tl.maximum(-top, 0) * {wide} + tl.maximum(-({left}), 0)).to(tl.int32)"
            body += [
                f"best{k} = {taps[k][0]}",
                f"place{k} = {first} + tl.zeros(best{k}.shape, tl.int32)",
            ]
            for place, value in list(enumerate(taps[k]))[1:]:
                body.append(f"place{k} = tl.where({value} > best{k}, {place}, place{k})")
                body.append(f"best{k} = tl.maximum(best{k}, {value}, tl.PropagateNan.ALL)")
        # Arithmetic bounds this kernel, and looking for NaN at every place would double it.
        any_nan = " | ".join(f"(best{k} != best{k})" for k in range(run))
        body.append(f"if tl.max(({any_nan}).to(tl.int32)):")
        body += [
            f"    place{k} = tl.where({value} != {value}, {place}, place{k})"
            for k in range(run)
            for place, value in enumerate(taps[k])
        ]
        body += pooling.stores("pooled", "row", [f"best{k}" for k in range(run)])
        body += pooling.stores("places", "row", [f"place{k}.to(tl.int8)" for k in range(run)])
        grid = pooling.pooled_shape[2], pooling.pooled_shape[3] // run
        return pooling.launch(("x", "pooled", "places"), body, grid)


@dataclass(frozen=True)
class MaxPoolBackward:
    """Takes the output's gradient and the places, then the input's gradient."""

    pooling: Pooling

    @property
    def reference_workspace(self) -> int:
        return (1 + self.pooling.dtype.itemsize) * math.prod(self.pooling.pooled_shape)

    def reference(self, *tensors: torch.Tensor) -> None:
        gradient, places, result = tensors
        result.zero_()
        for place, outputs, inputs in self.pooling.taps():
            result[inputs].add_(torch.where(places[outputs] == place, gradient[outputs], 0))

    def launch(self) -> Launch:
        """A point is a cell of the input, one step high and a run of steps wide.

        All its inputs lie in the same few windows, at places that are known when compiling.
        """
        pooling = self.pooling
        wide, step, padding = pooling.window[1], pooling.step, pooling.padding
        cell = step[0], pooling.run * step[1]
        # For each of its rows, and each column: the windows that have it, and where in them.
        downs, acrosses = (
            [
                [((at + pad - tap) // by, tap) for tap in range(size) if not (at + pad - tap) % by]
                for at in range(count)
            ]
            for count, size, by, pad in zip(cell, pooling.window, step, padding)
        )
        rows, cols = (
            range(min(found), max(found) + 1)
            for found in ([at for own in each for at, _ in own] for each in (downs, acrosses))
        )
        body = []
        for i, row in enumerate(rows):
            body += pooling.loads(f"place{i}", "places", f"row + {row}", cols, "-1")
            body += pooling.loads(f"value{i}", "pooled", f"row + {row}", cols, "0")
        for i, down in enumerate(downs):
            sums = []
            for across in acrosses:
                windows = (
                    (f"{row - rows.start}_{col - cols.start}", y * wide + x)
                    for (row, y), (col, x) in itertools.product(down, across)
                )
                shares = [
                    f"tl.where(place{at} == {place}, value{at}, 0.0)" for at, place in windows
                ]
                sums.append(" + ".join(shares) or "tl.zeros(value0_0.shape, tl.float32)")
            body += pooling.stores("x", f"row * {step[0]} + {i}", sums)
        cells = [ceil_div(n, by) for n, by in zip(pooling.shape[2:], cell)]
        return pooling.launch(("pooled", "places", "x"), body, cells)
