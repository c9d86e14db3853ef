"""Add up a plan's peak: all that it holds throughout, and the most that is ever beside that."""

import dataclasses

from ...ir import SNAPSHOT_BYTES, Schedule, Storage, live_bytes
from ..pace import pace
from ..plan import Plan
from ..problem import Problem
from .arena import Layout
from .order import stacking_order
from .reserve import Reservation, idle_outputs, reservation
from .stretches import find_stretches, pooled_bytes

_WORTH_RESERVING = 64 << 20  # beside the arena


def with_peak(problem: Problem, schedule: Schedule, layout: Layout, eager: int, fixed: int) -> Plan:
    """`fixed` bytes are part of every plan's peak."""
    snapshots = {storage: problem.size(storage) for storage in _snapshots(schedule)}
    housed = {life for buffer in layout.buffers for life in buffer.tenants}
    stretches = find_stretches(problem, schedule, housed, layout.outside)
    if problem.costs.may_replay:  # until now, the host's time was a guess
        seconds = pace(schedule, stretches, (), problem.costs).seconds
        schedule = dataclasses.replace(schedule, seconds=seconds)
    pooled = pooled_bytes(schedule, housed, stretches)
    beside = layout.outside - pooled
    held = layout.arena_bytes + pooled.max() + fixed + sum(snapshots.values())

    reserved = Reservation((), 0)
    if problem.costs.machine.card and layout.outside.max() >= _WORTH_RESERVING:
        reserved = reservation(schedule, housed, stretches, int(layout.arena_bytes + beside.max()))
    if problem.cap and sum(reserved.blocks) > layout.arena_bytes + beside.max():
        reserved = reserved._replace(blocks=())  # under a cap the allocator gives blocks back
    # The blocks are allocated for a moment, before the arena, and may exceed all that follows.
    opening = pooled.max() + fixed + sum(reserved.blocks)
    peak = int(max(opening, held + beside.max()))

    idle = ((now, life.stop, life.size) for life, now in idle_outputs(schedule).items())
    needed = beside - live_bytes(idle, len(beside))
    return Plan(
        peak_bytes=peak,
        eager_peak_bytes=eager,
        buffers=layout.buffers,
        schedule=schedule,
        arena_bytes=layout.arena_bytes,
        outside_bytes=int(layout.outside.max()),
        snapshots=snapshots,
        stretches=stretches,
        pool_bytes=int(pooled.max()),
        outputs_share=peak - int(max(opening, held + needed.max())),
        blocks=reserved.blocks,
        waste_bytes=reserved.waste,
        triton=problem.costs.machine.triton,
        alignment=problem.costs.roofline.alignment,
        order=stacking_order(layout.buffers) if schedule.program.symbolic else (),
    )


def _snapshots(schedule: Schedule) -> list[Storage]:
    """Small inputs that only our backward reads. Eager would not mind if they changed."""
    program = schedule.program
    if not program.boundary:  # a backward by itself uses the copies that its forward made
        return []
    backward = schedule.instructions[schedule.boundary + 1 :]
    read = {storage for each in backward for storage in each.op.reads} - program.eager_saves
    inputs = (view.storage for view in program.inputs)
    return [s for s in inputs if s in read and s.nbytes <= SNAPSHOT_BYTES]
