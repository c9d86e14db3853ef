"""The forms of a program to try, each with a lower floor than the last, and slower."""

import dataclasses
from collections.abc import Callable, Collection, Iterator

from ...ir import Form, Op, Program, Storage, hint
from ...ops.slices import in_slices
from . import regions
from .unroll import unrolled

_INFERENCE_PARTS = (2, 3, 4, 6, 8, 12, 16, 32)
_HEAD_PARTS = 8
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
        return
    lower = program
    if head := regions.classifier_head(program):
        lower = unrolled(program, head, _HEAD_PARTS, kept) or program
    largest = max((s.nbytes for op in lower.ops for s in op.writes), default=0)

    def sliced_if_large(op: Op) -> Op:
        # On the CPU it is the workspace alone that counts, as results are outside the arena anyway.
        allocated = op.form is Form.ALLOCATES and program.device.type == "cuda"
        outside = workspace(op) + allocated * sum(storage.nbytes for storage in op.writes)
        sliced = in_slices(op) if 4 * outside > largest else None
        return sliced if sliced and workspace(sliced) < outside else op

    if (ops := tuple(map(sliced_if_large, lower.ops))) != program.ops:
        yield dataclasses.replace(lower, ops=ops)
