"""Tidy a candidate into the Schedule that will run."""

import dataclasses
from collections.abc import Iterator

from ..ir import Form, Instruction, Lifetime, Op, Schedule, Storage, needed_ops
from ..ops import transfers
from .batching import batched
from .joining import joined
from .link import overlapped, waiting_seconds
from .problem import Problem
from .repeats import trip_counts
from .staging import staged
from .tiling import TiledTimeline
from .timeline import Drop, Life, Slot, Timeline, expand


def schedule(
    problem: Problem, drops: frozenset[Drop], tight: bool = False, whole: bool = True
) -> Schedule:
    """If `tight`, the card waits for copies that would otherwise raise the peak."""
    backwards = expand(problem, drops)[::-1]
    # What is dropped before anyone reads it is not computed.
    ops = needed_ops((slot.op for slot in backwards), (), tidy=True)
    slots = [slot._replace(op=op) for slot, op in zip(backwards, ops) if op is not None]
    slots = TiledTimeline(problem, slots[::-1]).rolled() if problem.axis else slots[::-1]
    slots = staged(problem, _deliver_late(problem, slots))
    fetches = [op for op, _, _ in slots if transfers.HALVES.get(op.kind) is transfers.FETCHING]
    slots = overlapped(problem, slots, tight)
    waiting = waiting_seconds(problem, slots)
    opened, saved_outside = list(_opened(slots)), problem.saves_outside(whole)
    opened = batched(problem, joined(problem, opened, saved_outside), saved_outside)
    return dataclasses.replace(
        freeze(Timeline(problem, opened)),
        seconds=problem.costs.total_seconds([slot.op for slot in slots]) + waiting,
        waiting_seconds=waiting,
        fetches=tuple(dict.fromkeys(fetches)),
    )


def _opened(slots: list[Slot]) -> Iterator[Slot]:
    """With the bodies of loops in line, so that their tensors are laid out like any others."""
    for op, base, recomputed in slots:
        yield Slot(dataclasses.replace(op, body=()) if op.body else op, base, recomputed)
        for each in op.body:
            yield Slot(each, base, recomputed or (op.backward and not each.backward))


def _deliver_late(problem: Problem, slots: list[Slot]) -> list[Slot]:
    """Hold a gradient back while it or its input is still read: a hook may then change either."""
    program = problem.program

    def is_input(op: Op) -> bool:
        return program.receivers[op.receiver].is_input

    last_read: dict[Storage, int] = {}
    places = []
    for now in reversed(range(len(slots))):
        op, place = slots[now].op, now
        if op.form is not Form.DELIVERS:
            last_read |= {storage: now for storage in op.reads if storage not in last_read}
        elif is_input(op):
            given = program.inputs[program.receivers[op.receiver].position].storage
            place = max(last_read.get(given, now), last_read.get(op.reads[0], now))
        else:  # backward pauses here until autograd answers, so nothing may be held across it
            last_read = {}
        places.append((place, op.form is Form.DELIVERS, now))
    return [slots[now] for _, _, now in sorted(places)]


def freeze(timeline: Timeline) -> Schedule:
    slots, problem = timeline.slots, timeline.problem
    lifetimes: dict[Life, Lifetime] = {}
    born: dict[int, dict[Storage, Lifetime]] = {}
    for life in timeline.lives:
        op = slots[life.start].op
        op = next((each for each in op.members if life.storage in each.writes), op)
        role = life.role or ("gradient" if op.backward else "activation")
        ours = not life.role and life.size > 0 and op.form is not Form.ALLOCATES
        overwrites = lifetimes[life.overwrites] if life.overwrites else None
        lifetimes[life] = Lifetime(
            life.storage, life.size, life.start, life.stop, op.origin, role, ours, overwrites
        )
        born.setdefault(life.start, {})[life.storage] = lifetimes[life]

    current: dict[Storage, Lifetime] = {}
    instructions = []
    counts = trip_counts(slot.op for slot in slots)
    for now, ((op, _, recomputed), trips) in enumerate(zip(slots, counts)):
        reads = {storage: current[storage] for storage in op.reads if storage in current}
        current.update(writes := born.get(now, {}))
        workspace, in_triton = int(timeline.workspace[now]), problem.costs.in_triton(op)
        instructions.append(Instruction(op, reads, writes, workspace, recomputed, in_triton, trips))
    return Schedule(
        problem.program,
        tuple(instructions),
        timeline.boundary,
        tuple(lifetimes.values()),
        timeline.seconds,
        problem.given,
        problem.kept,
    )
