"""Make small gradients in the arena, and copy them out many at a time.

Each would otherwise be an allocation at a new address, which no CUDA graph can write to. One that
is only a cast of a tensor in the arena needs no copy: its cast waits, and runs beside the copies.
"""

import dataclasses
from collections.abc import Sequence

from ..ir import Form, Op, Storage, View
from ..ops.base.builder import Builder
from ..ops.housekeeping import COPY_OUT
from .problem import Problem
from .timeline import Slot

_BATCHES = 6
_WORTH_CASTING_LATE = 1 << 20  # bytes


def staged(problem: Problem, slots: Sequence[Slot]) -> list[Slot]:
    """Gradients above the allowance's bytes are left alone, and a batch holds about as much."""
    program, largest = problem.program, problem.allowance.nbytes
    if not (largest and program.tangents):
        return list(slots)
    b = Builder(program.device)
    b.backward, b.name = True, "stage"
    allocated = {s for op, _, _ in slots if op.form is Form.ALLOCATES for s in op.writes}
    result: list[Slot] = []
    waiting: list[tuple[Op, View]] = []  # deliveries, each with what it is to give out
    casts: dict[View, Op] = {}  # of those

    def flush(base: int) -> None:
        sources = [view for _, view in waiting if view not in casts]
        copies = {view: b.new(view.shape, view.dtype, view.strides) for view in sources}
        result.extend(Slot(op, base) for op in casts.values())
        if copies:
            b.emit(COPY_OUT, list(copies), list(copies.values()), name="copy_out")
            result.append(Slot(b.ops.pop(), base))
        for op, view in waiting:
            given = copies.get(view, view)
            result.append(
                Slot(dataclasses.replace(op, args=(given,), reads=(given.storage,)), base)
            )
        waiting.clear()
        casts.clear()

    most = max(16, len(program.receivers) // _BATCHES)
    for slot in slots:
        op, b.origin = slot.op, slot.op.origin
        if op.form is Form.DELIVERS and not program.receivers[op.receiver].is_input:
            flush(slot.base)  # backward may pause here
        elif op.form is Form.DELIVERS and b.can_fuse(view := op.args[0]) and view.nbytes <= largest:
            if view.storage in allocated:
                view = b.copy(view, b.like(view))
                result.append(Slot(b.ops.pop(), slot.base))
            if cast := _take_out_cast(result, view, allocated):
                casts[view] = cast
            else:
                _move_up_to_its_source(result, view.storage, allocated)
            waiting.append((op, view))
            if len(waiting) >= most or sum(each.nbytes for _, each in waiting) >= largest:
                flush(slot.base)
            continue
        result.append(slot)
    flush(slots[-1].base)
    return result


def _written_at(slots: Sequence[Slot], storage: Storage, before: int) -> int:
    return next((at for at in reversed(range(before)) if storage in slots[at].op.writes), -1)


def _conversion(slots: Sequence[Slot], gradient: Storage) -> tuple[int, int] | None:
    """Where it is made, if that only converts a result of backward; and where that is made."""
    now = _written_at(slots, gradient, len(slots))
    if now < 0 or (op := slots[now].op).form is not Form.LOOP:
        return None
    if not len(op.reads) == 1 == len(op.writes):
        return None
    source = _written_at(slots, op.reads[0], now)
    plain = source >= 0 and slots[source].op.backward and not slots[source].op.effect
    return (now, source) if plain else None


def _take_out_cast(slots: list[Slot], gradient: View, allocated: set[Storage]) -> Op | None:
    """The loop that makes it, if that can wait without holding more memory than it would."""
    if gradient.nbytes < _WORTH_CASTING_LATE or not (found := _conversion(slots, gradient.storage)):
        return None
    (source,) = slots[now := found[0]].op.reads
    shared = any({source, gradient.storage} & {*each.op.reads} for each in slots[now + 1 :])
    if shared or source in allocated or source.nbytes > gradient.nbytes:
        return None
    return slots.pop(now).op


def _move_up_to_its_source(slots: list[Slot], gradient: Storage, allocated: set[Storage]) -> None:
    """What a call allocates cannot outlast a CUDA graph, so it goes to the arena at once."""
    if (found := _conversion(slots, gradient)) and slots[found[0]].op.reads[0] in allocated:
        slots.insert(found[1] + 1, slots.pop(found[0]))
