"""The forms of a program to try, each with a lower floor than the last, and slower."""

import dataclasses
from collections.abc import Callable, Collection, Iterator

from ...ir import Form, Op, Program, Storage, hint
from ...ops.slices import in_slices
from . import regions, rows
from .unroll import unrolled

_INFERENCE_PARTS = (2, 3, 4, 6, 8, 12, 16, 32)
_FIRST_PARTS, _LATER_PARTS = 8, (32, 128)
_SMALLEST_SLICE = 1 << 20  # bytes
_MOST_OPS = 8000  # unrolled


def tiled_forms(
    program: Program, kept: Collection[Storage], workspace: Callable[[Op], int]
) -> Iterator[Program]:
    """What is `kept` must stay whole. Each form has its own guards, and those of earlier ones."""
    forms, guards = _forms(program, kept, workspace), dict[str, None]()
    while True:
        with program.symbols.guards_apart() as new:
            form = next(forms, None)
        if form is None:
            return
        guards |= new
        yield dataclasses.replace(form, guards=tuple(guards))


def _forms(
    program: Program, kept: Collection[Storage], workspace: Callable[[Op], int]
) -> Iterator[Program]:
    if not program.tangents and (region := regions.independent_samples(program)):
        for parts in _INFERENCE_PARTS:
            if parts <= hint(region.batch) and parts * len(region.ops) <= _MOST_OPS:
                yield from filter(None, [unrolled(program, region, parts)])
        if hint(region.batch) >= _FIRST_PARTS:
            return
    count = 0
    for products in _row_slices(program):
        form = rows.in_rows(program, products, kept) if products else program
        form = _with_sliced_calls(form, workspace)
        if form.ops != program.ops and count < len(form.ops) <= len(program.ops) + _MOST_OPS:
            count = len(form.ops)
            yield form


def _row_slices(program: Program) -> Iterator[dict[Op, int]]:
    """How many for each product: first for a head that dwarfs the rest, then ever smaller ones."""
    products = {op: out.storage.nbytes for op in program.ops if (out := rows.widened(op))}
    largest = _largest(program)
    heads = [op for op, nbytes in products.items() if 2 * nbytes >= largest >= _SMALLEST_SLICE]
    yield dict.fromkeys(heads, _FIRST_PARTS) if len(heads) == 1 else {}
    for parts in _LATER_PARTS if len(heads) == 1 else (_FIRST_PARTS,):
        if (size := largest // parts) >= _SMALLEST_SLICE:
            yield {op: nbytes // size for op, nbytes in products.items() if nbytes >= 2 * size}


def _largest(program: Program) -> int:
    """In forward, so that no weight's gradient counts."""
    sizes = (s.nbytes for op in program.ops[: program.boundary] for s in op.writes)
    return max(sizes, default=0)


def _with_sliced_calls(program: Program, workspace: Callable[[Op], int]) -> Program:
    largest = max((s.nbytes for op in program.ops for s in op.writes), default=0)

    def sliced_if_large(op: Op) -> Op:
        # On the CPU it is the workspace alone that counts, as results are outside the arena anyway.
        allocated = op.form is Form.ALLOCATES and program.device.type == "cuda"
        outside = workspace(op) + allocated * sum(storage.nbytes for storage in op.writes)
        sliced = in_slices(op) if 4 * outside > largest else None
        return sliced if sliced and workspace(sliced) < outside else op

    return dataclasses.replace(program, ops=tuple(map(sliced_if_large, program.ops)))
