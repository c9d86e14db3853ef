"""Triton source for depthwise convolutions and their gradients, channels-last.

These are bound by instructions, so the source is unrolled until nearly all are multiply-adds. A
thread owns a few channels of a strip of columns, and walks down it. It loads and converts each
value once, a step ahead of its use, and keeps the taps and the unfinished rows in registers.

The input is the "fine" image and the output the "coarse" one. Along either side,
`fine = coarse * stride + tap - window // 2`. A step is one coarse row and `stride` fine ones.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

LANES = 32
SCALARS = (
    *("groups", "lanes", "steps", "share"),
    *("fine_height", "fine_width", "fine_n", "fine_h", "fine_w"),
    *("coarse_height", "coarse_width", "coarse_n", "coarse_h", "coarse_w"),
)


class Scheme(NamedTuple):
    """All that decides the source."""

    window: int
    stride: int
    strip: int  # coarse columns a thread
    vector: int  # channels a thread. Strides are passed in this unit
    even: bool  # whether strips and steps cover both images exactly
    wide: bool  # whether offsets within a sample need 64 bits


class _Link(NamedTuple):
    """One product along a side. Places count from the start of the step, or of the strip."""

    coarse: int
    tap: int
    fine: int


def _links(scheme: Scheme, image: str, count: int) -> list[_Link]:
    """Those of so many coarse places, or of the fine places that go with them."""
    window, stride = scheme.window, scheme.stride
    nearby = itertools.product(range(-window, count + window), range(window))
    links = (_Link(at, tap, at * stride + tap - window // 2) for at, tap in nearby)
    return [link for link in links if 0 <= getattr(link, image) < count * _scale(scheme, image)]


def _scale(scheme: Scheme, image: str) -> int:
    return scheme.stride if image == "fine" else 1


def _places(links: Iterable[_Link], image: str) -> list[int]:
    return sorted({getattr(link, image) for link in links})


def _name(prefix: str, row: int, col: int) -> str:
    return f"{prefix}{row}_{col}".replace("-", "m")


def _indented(lines: Iterable[str]) -> list[str]:
    return ["    " + line for line in lines]


def _repeated(count: int, lines: Iterable[str]) -> list[str]:
    """A loop over `turn`, which LLVM unrolls. Written out, it would double Triton's own time."""
    return [f"for turn in range({count}):", *_indented(lines)]


def _moved_up(prefix: str, rows: Iterable[int], cols: Iterable[int], by: int = 1) -> list[str]:
    points = itertools.product(rows, cols)
    return [f"{_name(prefix, row, col)} = {_name(prefix, row + by, col)}" for row, col in points]


def _zeros(prefix: str, rows: Iterable[int], cols: Iterable[int]) -> list[str]:
    # Each needs a value of its own. If `a` and `b` start as one value, Triton's compiler takes
    # `a = b` in a loop for no change, and never updates `a`. Its interpreter does update it.
    zero = "tl.full(channel.shape, 0, tl.float32)"
    return [f"{_name(prefix, *point)} = {zero}" for point in itertools.product(rows, cols)]


class _Image:
    """Writes the accesses to some adjacent columns of one image."""

    def __init__(self, scheme: Scheme, name: str, cols: list[int]) -> None:
        self.scheme, self.name, self.cols = scheme, name, cols
        self.scale = _scale(scheme, name)

    def start(self) -> list[str]:
        name, vector = self.name, self.scheme.vector
        first = f"({name}_left + {self.cols[0]}).to(tl.int64)"
        return [
            f"{name}_pitch = {name}_w * {vector}",
            f"{name}_left = strip * {self.scheme.strip * self.scale}",
            f"{name}_strip = {name} + {first} * {name}_pitch + channel",
        ]

    def _masks(self, col: int) -> list[str]:
        # Columns share masks where they can, as a thread has only seven predicate registers.
        own, name = self.scheme.strip * self.scale, self.name
        if col < 0:
            return [f"(strip >= {-(col // own)})"]
        if not self.scheme.even:
            return [f"({name}_left + {col} < {name}_width)"]
        return [f"({name}_left + {col // own * own} < {name}_width)"] if col >= own else []

    def _along_row(self) -> Iterator[tuple[int, str]]:
        """Each column of `row`, and the line that points `at` to it."""
        name, vector, (first, *rest) = self.name, self.scheme.vector, self.cols
        # The clamp also keeps the compiler from carrying a pointer for each column.
        row = f"tl.minimum(tl.maximum(row, 0), {name}_height - 1)"
        row += ".to(tl.int64)" * self.scheme.wide
        offsets = f"sample * {name}_n * {vector} + {row} * {name}_h * {vector}"
        yield first, f"{name}_at = {name}_strip + {offsets}"
        yield from ((col, f"{name}_at += {name}_pitch") for col in rest)

    def load(self, slot: int, row: str, padded: bool) -> list[str]:
        """A row outside the image reads as zeros if `padded`, and else as the nearest one."""
        lines = [f"row = {row}", *[f"inside = (row >= 0) & (row < {self.name}_height)"] * padded]
        for col, seek in self._along_row():
            masks = self._masks(col) + ["inside"] * padded
            address = f"{self.name}_at" + f", {' & '.join(masks)}, 0.0" * bool(masks)
            lines += [seek, f"{_name(f'{self.name}_raw', slot, col)} = tl.load({address})"]
        return lines

    def convert(self, slot: int, first: bool = False) -> list[str]:
        # If a loop's first values were plain conversions too, LLVM would carry the 16-bit ones,
        # and convert them again at each use: a tenth more instructions.
        converted = ".to(tl.float32)" + " + 0.0" * first
        raw = f"{self.name}_raw"
        return [
            f"{_name(self.name, slot, c)} = {_name(raw, slot, c)}{converted}" for c in self.cols
        ]

    def load_step(self, step: str) -> list[str]:
        lines = []
        for row in range(self.scale):
            lines += self.load(
                row, f"{step} * {self.scale} + {row}", row > 0 and not self.scheme.even
            )
        return lines

    def convert_step(self, first: bool = False) -> list[str]:
        return [line for row in range(self.scale) for line in self.convert(row, first)]

    def store(self, slot: int, row: str) -> list[str]:
        """A row of sums, if it is among this program's."""
        lines = [f"row = {row}", f"owned = (row >= top * {self.scale}) & (row < limit)"]
        for col, seek in self._along_row():
            mask = " & ".join(["owned", *self._masks(col)])
            lines += [seek, f"tl.store({self.name}_at, {_name('sum', slot, col)}, {mask})"]
        return lines


def _kernel(
    scheme: Scheme, pointers: str, before: list[str], walk: list[str], after: list[str]
) -> str:
    """A program has a share of all samples' steps. `walk` does those from `top` to `bottom`."""
    vector = scheme.vector
    lanes, within = ("[:, None]", f" + tl.arange(0, {vector})[None, :]") if vector > 1 else ("", "")
    lines = [
        f"blocks = tl.cdiv(lanes, {LANES})",
        "part, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks",
        # Lanes beyond the end repeat the last one, which spares every access a mask.
        f"lane = tl.minimum(block * {LANES} + tl.arange(0, {LANES}){lanes}, lanes - 1)",
        f"strip, channel = lane // groups, lane % groups * {vector}{within}",
        *before,
        "done = part * share",
        "end = tl.minimum(done + share, steps)",
        "while done < end:",
        "    sample, top = (done // coarse_height).to(tl.int64), done % coarse_height",
        "    bottom = tl.minimum(top + end - done, coarse_height)",
        *_indented(walk),
        "    done += bottom - top",
        *after,
    ]
    return "\n".join([f"def kernel({pointers}, {', '.join(SCALARS)}):", *_indented(lines), ""])


@functools.cache
def convolution(scheme: Scheme, transposed: bool) -> str:
    """Takes an image, the taps and the result. If `transposed`, the result is the fine image."""
    read, written = ("coarse", "fine") if transposed else ("fine", "coarse")
    down, across = _links(scheme, read, 1), _links(scheme, written, scheme.strip)
    source, result = (_Image(scheme, name, _places(across, name)) for name in (read, written))
    rows, scale, taps = _places(down, written), result.scale, range(scheme.window)
    finished, unfinished = rows[:scale], rows[:-scale]

    row_of_taps = _moved_up("w", taps[:-1], taps)
    for tap in taps:
        row_of_taps.append(f"{_name('w', taps[-1], tap)} = tl.load(tap).to(tl.float32)")
        row_of_taps.append(f"tap += groups * {scheme.vector}")
    before = [*source.start(), *result.start(), *_zeros("w", taps, taps)]
    before += ["tap = taps + channel", *_repeated(len(taps), row_of_taps)]

    step = [*source.load_step("(step + 1)"), *_zeros("sum", rows[-scale:], result.cols)]
    for row, col in itertools.product(down, across):
        total = _name("sum", getattr(row, written), getattr(col, written))
        value = _name(read, getattr(row, read), getattr(col, read))
        step.append(f"{total} = tl.fma({value}, {_name('w', row.tap, col.tap)}, {total})")
    for slot in finished:
        step += result.store(slot, f"step * {scale} + {slot}")
    step += [*_moved_up("sum", unfinished, result.cols, scale), *source.convert_step(), "step += 1"]

    walk = [
        f"limit = tl.minimum(bottom * {scale}, {written}_height)",
        f"step = tl.maximum(top - {rows[-1] // scale}, 0)",
        f"stop = tl.minimum(bottom + {-(rows[0] // scale)}, coarse_height)",
        *_zeros("sum", unfinished, result.cols),
        *source.load_step("step"),
        *source.convert_step(first=True),
        "while step < stop:",
        *_indented(step),
    ]
    if waiting := range(rows[0], 0):  # the last rows, for steps that would read only padding
        lines = result.store(rows[0], f"step * {scale} + {rows[0]} + turn")
        walk += _repeated(len(waiting), lines + _moved_up("sum", waiting[:-1], result.cols))
    return _kernel(scheme, f"{read}, taps, {written}", before, walk, [])


@functools.cache
def weight_gradient(scheme: Scheme) -> str:
    """Takes the output's gradient, the input, and float32 sums by part, strip, tap and channel."""
    down, across = _links(scheme, "fine", 1), _links(scheme, "coarse", scheme.strip)
    x, g = (_Image(scheme, name, _places(across, name)) for name in ("fine", "coarse"))
    rows, taps = _places(down, "coarse"), range(scheme.window)
    make_room, newest = _moved_up("coarse", rows[:-1], g.cols), rows[-1]

    step = [*x.load_step("(step + 1)"), *g.load(newest, f"step + {newest + 1}", padded=True)]
    for row, col in itertools.product(down, across):
        total = _name("sum", row.tap, col.tap)
        factors = _name("fine", row.fine, col.fine), _name("coarse", row.coarse, col.coarse)
        step.append(f"{total} = tl.fma({', '.join(factors)}, {total})")
    step += [*make_room, *x.convert_step(), *g.convert(newest), "step += 1"]

    first_rows = g.load(newest, f"step + {rows[0]} + turn", padded=True)
    walk = [
        "step = top",
        *x.load_step("step"),
        *_zeros("coarse", rows, g.cols),
        *_repeated(len(rows), [*make_room, *first_rows, *g.convert(newest, first=True)]),
        *x.convert_step(first=True),
        "while step < bottom:",
        *_indented(step),
    ]

    row_of_taps = []
    for tap in taps:
        row_of_taps += [
            f"tl.store(tap, {_name('sum', 0, tap)})",
            f"tap += groups * {scheme.vector}",
        ]
    slot = f"(part * (lanes // groups) + strip).to(tl.int64) * {len(taps) ** 2}"
    after = [f"tap = sums + {slot} * groups * {scheme.vector} + channel"]
    after += _repeated(len(taps), row_of_taps + _moved_up("sum", taps[:-1], taps))
    before = [*x.start(), *g.start(), *_zeros("sum", taps, taps)]
    return _kernel(scheme, "coarse, fine, sums", before, walk, after)
