"""Merge loops with the matrix products beside them, wherever the planner's prices say that pays.

`epilogues` moves a product into the loops that read its result, and `prologues` moves the
arithmetic that makes a factor into the products that read that. Either can leave a tensor that is
never written. This comes after `tile.forms`, which knows products only as library calls.
"""

import dataclasses
from collections.abc import Collection, Sequence

from ...ir import Op, Program, Storage
from ...ops.product_loops import factors_of
from .epilogues import move_into_readers
from .prologues import take_in_factors
from .section import Seconds, Section


def with_fused_products(program: Program, kept: Collection[Storage], seconds: Seconds) -> Program:
    """What is `kept` must still be written."""
    if program.symbolic or program.streamed:
        return program
    inlined = set(program.inlined)

    def fused(ops: Sequence[Op], wanted: Collection[Storage]) -> tuple[Op, ...]:
        section = Section(program, ops, wanted, seconds)
        for step in (move_into_readers, take_in_factors, _replace_slow_calls, move_into_readers):
            step(section)
        inlined.update(section.inlined)
        return section.ops()

    def with_fused_body(op: Op) -> Op:
        if not op.body:
            return op
        start = op.repeats_at
        once, (repeat, *each_trip, end) = op.body[:start], op.body[start:]
        later = {storage for each in op.body[start:] for storage in each.reads}
        body = (*fused(once, later), repeat, *fused(each_trip, end.reads), end)
        return op if body == op.body else dataclasses.replace(op, body=body)

    wanted = {*kept, *(view.storage for view in program.outputs)}
    ops = fused(list(map(with_fused_body, program.ops)), wanted)
    if ops == program.ops:
        return program
    return dataclasses.replace(program, ops=ops, inlined=frozenset(inlined))


def _replace_slow_calls(section: Section) -> None:
    for at, place in enumerate(section.places):
        if not (place and (factors := factors_of(place[0]))):
            continue
        if section.pays(change := {at: section.as_loops(place[0], factors)}):
            section.apply(change, at)
