"""Lay a schedule out, and add up its peak."""

import dataclasses
import math

from ...ir import SNAPSHOT_BYTES, Schedule, Storage, live_bytes
from ..pace import pace
from ..plan import Plan
from ..problem import Problem
from ..step import Policy
from .arena import Layout, arrange
from .order import stacking_order
from .reserve import Reservation, idle_outputs, reservation, tolerated_waste
from .stretches import find_stretches, pooled_bytes

_WORTH_RESERVING = 64 << 20  # beside the arena
# A loan takes the host some time. So only calls borrow that allocate so many bytes, and such a
# share of the peak.
_LOANS, _TIGHT_LOANS = (64 << 20, 1 / 16), (16 << 20, 1 / 64)
_CLOSE_ENOUGH = 1.04  # to the most that is alive
_AROUND_A_LENDER = 6 << 20  # at most, in its block


def lay_out(
    problem: Problem,
    schedule: Schedule,
    policy: Policy,
    whole: bool,
    tightly: bool,
    loose: bool,
    eager: int,
    fixed: int,
) -> Plan:
    """Packed `tightly`, smaller calls borrow too, and some tensors are spilled to take turns."""
    machine, pooled = problem.costs.machine, problem.allowance.nbytes
    spans = ((t.start, t.stop, t.size) for t in schedule.lifetimes if not t.overwrites)
    alive = int(live_bytes(spans, len(schedule.instructions)).max())
    lends = machine.card and machine.lends and whole
    least_loan = math.inf
    if lends and not schedule.program.symbolic:  # at other sizes, workspaces are not known
        floor, share = _TIGHT_LOANS if tightly else _LOANS
        least_loan = max(floor, share * alive, pooled)

    def spilling(most: float, least_loan: float = least_loan) -> Plan:
        layout = arrange(schedule, policy, problem.saves_outside(whole), most, least_loan)
        return with_peak(problem, schedule, layout, eager, fixed)

    def is_sound(plan: Plan) -> bool:
        return plan.waste_bytes <= tolerated_waste(plan.peak_bytes)

    if loose:
        return spilling(math.inf, math.inf)
    if not tightly:
        return spilling(0)
    little = tolerated_waste(alive)
    if math.isinf(least_loan):
        plan = spilling(math.inf)
        # Among several graphs the gaps serve the others too, where each arena would stay reserved.
        settled = is_sound(plan) or problem.cap or not whole
        safer = () if settled else map(spilling, (little, 1))
        return next(filter(is_sound, safer), plan)
    plan = spilling(little)
    if is_sound(plan) and plan.peak_bytes - fixed < _CLOSE_ENOUGH * plan.used_bytes().max():
        return plan
    other = spilling(math.inf, math.inf)  # results that borrow cannot take turns with gradients
    if is_sound(plan):
        return other if is_sound(other) and other.peak_bytes < 0.98 * plan.peak_bytes else plan
    if is_sound(other):
        return other
    least = min(other, plan, key=lambda each: each.peak_bytes + each.waste_bytes)
    return next(filter(is_sound, [spilling(1)]), least)


def with_peak(problem: Problem, schedule: Schedule, layout: Layout, eager: int, fixed: int) -> Plan:
    """`fixed` bytes are part of every plan's peak."""
    snapshots = {storage: problem.size(storage) for storage in _snapshots(schedule)}
    housed = {life for buffer in layout.buffers for life in buffer.tenants}
    stretches = find_stretches(problem, schedule, housed, layout.outside, layout.loans)
    if problem.costs.may_replay:  # until now, the host's time was a guess
        seconds = pace(schedule, stretches, layout.loans, problem.costs).seconds
        schedule = dataclasses.replace(schedule, seconds=seconds)
    pooled = pooled_bytes(schedule, housed, stretches)
    beside = layout.outside - pooled
    held = layout.arena_bytes + pooled.max() + fixed + sum(snapshots.values())
    held += _AROUND_A_LENDER * bool(layout.loans)

    reserved = Reservation((), 0)
    if problem.costs.machine.card and layout.outside.max() >= _WORTH_RESERVING:
        room = int(layout.arena_bytes + beside.max())
        reserved = reservation(schedule, housed, stretches, layout.loans, room)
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
        loans=layout.loans,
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
