"""Park saved tensors in pinned host memory while nothing needs them.

Given a plan without offload, this picks the saved tensors that wait longest, as many as the link
can carry out during forward and back during backward. Each transfer is two ops, a start and a
finish, placed as far apart as the copy takes, so that it hides behind the work in between. The
search then runs again, and spends the room on recomputing less.
"""

import bisect
import dataclasses
import itertools
from typing import Any

import torch

from ..ir import Form, Op, OpKind, Storage
from ..kernels.tiling import power_of_two
from ..ops import transfers
from .problem import Problem
from .timeline import Life, Timeline

_SMALLEST = 1 << 20
_HOST = torch.device("cpu", 0)  # with an index, so that it is never the device being planned
_MARGIN = 1.3  # on a transfer's time, since the times of ops are only estimates


def park(timeline: Timeline, host_bytes: int, stall: bool = False) -> Problem | None:
    """With `stall`, also park what cannot travel in time, for the sake of a lower floor."""
    problem, slots = timeline.problem, timeline.slots
    # When each of the problem's ops, or its recomputation, starts.
    clock = [0.0] * (len(problem.ops) + 1)
    for slot in slots:
        clock[slot.base + 1] += problem.costs.seconds(slot.op)
    clock = list(itertools.accumulate(clock))
    boundary = slots[timeline.boundary].base

    after: dict[int, list[Op]] = {}
    parked: dict[Storage, int] = {}
    fetches: dict[Storage, Op] = {}
    sent, fetched = 0.0, clock[-1]  # the link is busy until, and from, these times
    for life in _saved(timeline):
        storage, made = life.storage, slots[life.start].base
        left = max(slots[use].base for use in life.uses if use < timeline.boundary)
        needed = min(slots[use].base for use in life.uses if use > timeline.boundary)
        seconds = _MARGIN * (storage.nbytes / problem.costs.roofline.link_bytes_per_second)
        arrives, leaves = (
            max(sent, clock[made + 1]) + seconds,
            min(fetched, clock[needed]) - seconds,
        )
        freed_after = max(left, bisect.bisect(clock, arrives) - 1)
        fetched_after = bisect.bisect(clock, leaves) - 2
        if stall:
            freed_after, fetched_after = left, needed - 1
        in_time = freed_after < boundary <= fetched_after
        if not in_time or power_of_two(storage.nbytes) > host_bytes:
            continue
        sent, fetched = arrives, leaves
        host_bytes -= power_of_two(storage.nbytes)  # the pinned allocator rounds up so
        *ops, fetches[storage] = _transfers(storage, slots[life.start].op, stall)
        for op, place in zip(ops, (made, freed_after, fetched_after, needed - 1)):
            after.setdefault(place, []).append(op)
    if not fetches:
        return None

    sequence: list[Op] = []
    for base, op in enumerate(problem.ops):
        for each in (op, *after.get(base, ())):
            if each.kind.run is transfers.FINISH_OFFLOAD.run and not each.backward:
                parked[each.reads[1]] = len(sequence)
            sequence.append(each)
    program = dataclasses.replace(
        problem.program, ops=tuple(op for op in sequence if op.form is not Form.RETURNS)
    )
    recipes = problem.recipes.written_by(fetches.values())
    return dataclasses.replace(
        problem, program=program, ops=tuple(sequence), recipes=recipes, parked=parked
    )


def _saved(timeline: Timeline) -> list[Life]:
    """Large tensors that forward leaves for backward, earliest first: those wait longest."""
    return [
        life
        for life in timeline.lives
        if life.start < timeline.boundary < life.uses[-1]
        and timeline.boundary not in life.uses
        and life.size >= max(_SMALLEST, timeline.peak // 1000)
        and not timeline.slots[life.start].recomputed
    ]


def _transfers(storage: Storage, writer: Op, stall: bool) -> list[Op]:
    """Start and finish of the way out, and of the way back; then a fetch that does not overlap."""
    host = Storage(f"{storage.name}@host", storage.size, _HOST)
    arriving = dataclasses.replace(storage)

    def op(kind: OpKind, reads: tuple[Storage, ...], *writes: Storage, **fields: Any) -> Op:
        args, results = (tuple(s.flat(torch.uint8) for s in each) for each in (reads, writes))
        back = kind.form is Form.FILLS
        name = "prefetch" if back else "offload"
        return Op(name, kind, reads, writes, writer.origin, back, args, results=results, **fields)

    def finish(kind: OpKind) -> OpKind:
        return transfers.stalling(kind) if stall else kind

    return [
        op(transfers.START_OFFLOAD, (storage,), host),
        op(finish(transfers.FINISH_OFFLOAD), (host, storage)),
        op(transfers.START_PREFETCH, (host,), arriving),
        op(finish(transfers.FINISH_PREFETCH), (host, arriving), storage, continues=arriving),
        op(transfers.FETCH, (host,), storage),
    ]
