"""2-d max pooling that saves one byte an output, where ATen saves eight.

The byte is the winner's place in its window. Forward reads the input and writes output and places;
backward gathers from the windows that cover each input, so it needs no atomics. As in ATen, the
first of equal values wins, and NaN beats everything.
"""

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
_PLAIN = (
    *("points", "down", "across", "height", "width", "pooled_height", "pooled_width"),
    *("x_c", "pooled_c"),
)
_ALIGNED = ("channels", "x_n", "x_h", "x_w", "pooled_n", "pooled_h", "pooled_w")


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

    def launch(self, pointers: Sequence[str], body: Sequence[str], grid: Sequence[int]) -> Launch:
        """`body` runs for a tile of channels `c` at points `n, row, col` of a `grid`.

        Its pointers are `x` (the input's shape), `pooled` and `places`. `in_x` and `in_pooled`
        are where the tile starts in them, at row 0 and column 0.
        """
        batch, channels, *sides = self.shape
        last = self.strides[1] == 1 and self.pooled_strides[1] == 1
        cols = tile_width(channels, 128) if last else 1
        rows, points = _TILE // cols, batch * math.prod(grid)
        outer = [s[dim] for s in (self.strides, self.pooled_strides) for dim in (0, 2, 3)]
        # Passed divided by this and multiplied back, so that the compiler uses wide loads.
        unit = math.gcd(*(factor(each, 8) for each in (channels, *outer))) if last else 1
        aligned = dict(zip(_ALIGNED, (channels, *outer)))
        plain = (points, *grid, *sides, *self.pooled_shape[2:])
        scalars = dict(zip(_PLAIN, (*plain, self.strides[1], self.pooled_strides[1])))
        scalars |= {f"{name}_units": value // unit for name, value in aligned.items()}
        wide = is_wide(*(n * stride for n, stride in zip(self.shape, self.strides)))
        widen = ".to(tl.int64)" * wide
        lines = [
            *(f"{name} = {name}_units{widen} * {unit}" for name in aligned),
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
        return Launch(function, dtypes, tuple(scalars.values()), programs, _WARPS)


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
        body = [
            f"top, left = row * {step[0]} - {padding[0]}, col * {step[1]} - {padding[1]}",
            "corner = x + in_x + top * x_h + left * x_w",
            # Where all is -inf nothing wins, and the first place that is no padding stands.
            f"place = (tl.maximum(-top, 0) * {wide} + tl.maximum(-left, 0)).to(tl.int32)",
        ]
        for place, (i, j) in enumerate(itertools.product(range(high), range(wide))):
            inside = f"(top >= {-i}) & (top + {i} < height) & (left >= {-j}) & (left + {j} < width)"
            at = f"corner + ({i} * x_h + {j} * x_w)"
            body.append(f"v{place} = tl.load({at}, mask & {inside}, float('-inf')).to(tl.float32)")
        body += ["best = v0", "place += tl.zeros(best.shape, tl.int32)"]
        for place in range(1, high * wide):
            body.append(f"place = tl.where(v{place} > best, {place}, place)")
            body.append(f"best = tl.maximum(best, v{place}, tl.PropagateNan.ALL)")
        # Arithmetic bounds this kernel, and looking for NaN at every place would double it.
        body.append("if tl.max((best != best).to(tl.int32)):")
        body += [f"    place = tl.where(v{k} != v{k}, {k}, place)" for k in range(high * wide)]
        body += [
            "at = in_pooled + row * pooled_h + col * pooled_w",
            "tl.store(pooled + at, best, mask)",
            "tl.store(places + at, place.to(tl.int8), mask)",
        ]
        return pooling.launch(("x", "pooled", "places"), body, pooling.pooled_shape[2:])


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
        """A point is a cell of one step by one step of the padded input.

        All its inputs lie in the same few windows, at places that are known when compiling.
        """
        pooling = self.pooling
        (high, wide), step, padding = pooling.window, pooling.step, pooling.padding
        windows = list(itertools.product(*map(range, map(ceil_div, pooling.window, step))))
        body = []
        for up, back in windows:
            body += [
                f"exists = mask & (row >= {up}) & (row - {up} < pooled_height)",
                f"exists = exists & (col >= {back}) & (col - {back} < pooled_width)",
                f"at = in_pooled + (row - {up}) * pooled_h + (col - {back}) * pooled_w",
                f"place{up}_{back} = tl.load(places + at, exists, -1).to(tl.int32)",
                f"value{up}_{back} = tl.load(pooled + at, exists).to(tl.float32)",
            ]
        for i, j in itertools.product(*map(range, step)):
            taps = ((up, back, i + up * step[0], j + back * step[1]) for up, back in windows)
            shares = [
                f"tl.where(place{up}_{back} == {y * wide + x}, value{up}_{back}, 0.0)"
                for up, back, y, x in taps
                if y < high and x < wide
            ]
            body += [
                f"h, w = row * {step[0]} + {i - padding[0]}, col * {step[1]} + {j - padding[1]}",
                "inside = mask & (h >= 0) & (h < height) & (w >= 0) & (w < width)",
                f"tl.store(x + in_x + h * x_h + w * x_w, {' + '.join(shares) or 0.0}, inside)",
            ]
        cells = [ceil_div(n + pad, by) for n, pad, by in zip(pooling.shape[2:], padding, step)]
        return pooling.launch(("pooled", "places", "x"), body, cells)
