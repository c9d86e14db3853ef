"""The forms of a program to try, in rounds, each with a lower floor than the last, and slower."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from ...ir import Form, Op, Program, Storage, View, hint
from ...ops.slices import in_slices
from . import regions, rows
from .early import with_early_gradients
from .roll import rolled


class _Fineness(NamedTuple):
    """A tile has so many rows, or so many bytes if those are more; but there are `parts` tiles."""

    rows: int
    nbytes: int
    parts: int


# A product reads its weights for each tile, and a sum its total. On an H100 that takes as long as
# the arithmetic for 230 and 930 rows.
_COARSE, _MEDIUM = _Fineness(2048, 128 << 20, 2), _Fineness(1024, 32 << 20, 8)
_FINE = (_Fineness(256, 8 << 20, 32), _Fineness(64, 2 << 20, 128))
_INFERENCE_PARTS = (2, 3, 4, 6, 8, 12, 16, 32)
_ENOUGH_SAMPLES = 8  # for tiles of the batch to make other forms needless
_SMALLEST_TILE = 1 << 20  # bytes


def tiled_forms(
    program: Program, kept: Collection[Storage], workspace: Callable[[Op], int]
) -> Iterator[list[Program]]:
    """What is `kept` must stay whole. Each form has its own guards, and those of earlier ones."""
    rounds, guards = _rounds(program, kept, workspace), dict[str, None]()
    while True:
        with program.symbols.guards_apart() as new:
            forms = next(rounds, None)
        if forms is None:
            return
        guards |= new
        yield [dataclasses.replace(form, guards=tuple(guards)) for form in forms]


def _rounds(
    program: Program, kept: Collection[Storage], workspace: Callable[[Op], int]
) -> Iterator[list[Program]]:
    heads, others = _wide_results(program)
    tiler = _Tiler(program, kept)
    if program.tangents and heads:
        choices = [(heads, _COARSE), (heads + others, _COARSE), (heads + others, _MEDIUM)]
        yield [form for choice in choices if tiler.is_new(form := tiler.in_rows(*choice))]
    else:
        yield []
    if not program.tangents and (region := regions.independent_samples(program)):
        lengths = (-(-hint(region.batch) // parts) for parts in _INFERENCE_PARTS)
        leaner = regions.with_constants(program, region)
        both = [region, leaner][: 1 + (leaner.ops != region.ops)]
        for length in dict.fromkeys(lengths):
            yield list(filter(None, (rolled(program, each, length) for each in both)))
        if hint(region.batch) >= _ENOUGH_SAMPLES:
            return
    finer = [each for each in _FINE if heads and _largest(program) >= each.parts * _SMALLEST_TILE]
    choices = [(heads + others, each) for each in (_MEDIUM, *finer)]
    for choice in choices if heads else [([], _MEDIUM), *choices]:
        if tiler.is_new(form := _with_sliced_calls(tiler.in_rows(*choice), workspace)):
            yield [form]


def _wide_results(program: Program) -> tuple[list[View], list[View]]:
    """Of widening products: a head that dwarfs the rest, if there is one, and other large ones."""
    results = sorted(filter(None, map(rows.widened, program.ops)), key=lambda v: -v.storage.nbytes)
    largest = _largest(program)
    heads = [view for view in results if 2 * view.storage.nbytes >= largest >= _SMALLEST_TILE]
    heads = heads if len(heads) == 1 else []
    others = results[len(heads) :]
    least = max(largest // 64, others[0].storage.nbytes // 4, 2 * _SMALLEST_TILE) if others else 0
    return heads, [view for view in others if view.storage.nbytes >= least]


def _largest(program: Program) -> int:
    """In forward, so that no weight's gradient counts."""
    sizes = (s.nbytes for op in program.ops[: program.boundary] for s in op.writes)
    return max(sizes, default=0)


class _Tiler:
    def __init__(self, program: Program, kept: Collection[Storage]) -> None:
        self.program, self.kept = program, kept
        self.seen = {_outline(program)}

    def is_new(self, form: Program) -> bool:
        count = len(self.seen)
        self.seen.add(_outline(form))
        return len(self.seen) > count

    def in_rows(self, results: Sequence[View], fineness: _Fineness) -> Program:
        """With the region around each of these in tiles, where that is possible."""
        if not results:
            return self.program
        program = flat = rows.flattened(self.program)
        finder = rows.Regions(program)
        for wide in results:
            if (region := finder.around(wide)) is None:
                continue
            tiled, length = None, _tile_length(wide, region.batch, fineness)
            early = wide is results[0] and with_early_gradients(program, region)
            if early and (whole := rows.Regions(early).around(wide)):
                tiled = rolled(early, whole, _tile_length(wide, whole.batch, fineness), self.kept)
            if tiled := tiled or rolled(program, region, length, self.kept):
                program, finder = tiled, rows.Regions(tiled)
        original = dict(zip(flat.ops, self.program.ops))
        return dataclasses.replace(program, ops=tuple(original.get(op, op) for op in program.ops))


def _tile_length(wide: View, batch: int, fineness: _Fineness) -> int:
    """In samples. A power of two keeps every tile aligned."""
    count = hint(wide.shape[0])
    wanted = max(fineness.rows, fineness.nbytes * count // wide.storage.nbytes)
    samples = min(wanted * hint(batch) // count, hint(batch) // fineness.parts)
    return 1 << max(0, samples.bit_length() - 1)


def _outline(program: Program) -> tuple[object, ...]:
    """What tells one form from another."""
    loops = (op.args for each in program.ops for op in each.body if op.form is Form.REPEATS)
    return sum(op.kind.slices > 1 for op in program.ops), *loops


def _with_sliced_calls(program: Program, workspace: Callable[[Op], int]) -> Program:
    largest = max((s.nbytes for op in program.ops for s in op.writes), default=0)

    def sliced_if_large(op: Op) -> Op:
        # On the CPU it is the workspace alone that counts, as results are outside the arena anyway.
        allocated = op.form is Form.ALLOCATES and program.device.type == "cuda"
        outside = workspace(op) + allocated * sum(storage.nbytes for storage in op.writes)
        sliced = in_slices(op) if 4 * outside > largest else None
        return sliced if sliced and workspace(sliced) < outside else op

    return dataclasses.replace(program, ops=tuple(map(sliced_if_large, program.ops)))
