"""Make small gradients in the arena, and copy them out many at a time.

Each would otherwise be an allocation at a new address, which no CUDA graph can write to.
"""

import dataclasses
from collections.abc import Sequence

from ..ir import Form, Op, Storage, View
from ..ops.base.builder import Builder
from ..ops.housekeeping import COPY_OUT
from .problem import Problem
from .timeline import Slot

_BATCHES = 6


def staged(problem: Problem, slots: Sequence[Slot]) -> list[Slot]:
    """Gradients above the allowance's bytes are left alone, and a batch holds about as much."""
    program, largest = problem.program, problem.allowance.nbytes
    if not (largest and program.tangents):
        return list(slots)
    b = Builder(program.device)
    b.backward, b.name = True, "stage"
    allocated = {s for op, _, _ in slots if op.form is Form.ALLOCATES for s in op.writes}
    result: list[Slot] = []
    waiting: list[tuple[Slot, View]] = []

    def flush(base: int) -> None:
        if waiting:
            sources = [view for _, view in waiting]
            copies = [b.new(view.shape, view.dtype, view.strides) for view in sources]
            b.emit(COPY_OUT, sources, copies, name="copy_out")
            result.append(Slot(b.ops.pop(), base))
            for (slot, _), copy in zip(waiting, copies):
                op = dataclasses.replace(slot.op, args=(copy,), reads=(copy.storage,))
                result.append(Slot(op, base))
            waiting.clear()

    most = max(16, len(program.receivers) // _BATCHES)
    for slot in slots:
        op, b.origin = slot.op, slot.op.origin
        if op.form is Form.DELIVERS and not program.receivers[op.receiver].is_input:
            flush(slot.base)  # backward may pause here
        elif op.form is Form.DELIVERS and b.can_fuse(view := op.args[0]) and view.nbytes <= largest:
            if view.storage in allocated:
                view = b.copy(view, b.like(view))
                result.append(Slot(b.ops.pop(), slot.base))
            _move_up_to_its_source(result, view.storage, allocated)
            waiting.append((slot, view))
            if len(waiting) >= most or sum(each.nbytes for _, each in waiting) >= largest:
                flush(slot.base)
            continue
        result.append(slot)
    flush(slots[-1].base)
    return result


def _move_up_to_its_source(slots: list[Slot], gradient: Storage, allocated: set[Storage]) -> None:
    """What a call allocates cannot outlast a CUDA graph, so it goes to the arena at once."""

    def written_at(storage: Storage, before: int) -> int:
        return next((at for at in reversed(range(before)) if storage in slots[at].op.writes), -1)

    def only_converts(op: Op) -> bool:
        return op.form is Form.LOOP and len(op.reads) == 1 == len(op.writes)

    now = written_at(gradient, len(slots))
    if now >= 0 and only_converts(op := slots[now].op) and op.reads[0] in allocated:
        source = written_at(op.reads[0], now)
        if slots[source].op.backward and not slots[source].op.effect:
            slots.insert(source + 1, slots.pop(now))
