"""Make small gradients in the arena, and copy them out many at a time.

Each would otherwise be an allocation at a new address, which no CUDA graph can write to.
"""

import dataclasses

from ..ir import Form, Op, Program, View
from ..ops.base.builder import Builder
from ..ops.housekeeping import COPY_OUT

_BATCHES = 6


def stage_gradients(program: Program, largest: int) -> Program:
    """Gradients above `largest` bytes are left alone, and a batch holds about as much."""
    b = Builder(program.device)
    b.backward, b.name, b.ops = True, "stage", list(program.ops[: program.boundary])
    allocated = {s for op in program.ops if op.form is Form.ALLOCATES for s in op.writes}
    waiting: list[tuple[Op, View]] = []

    def flush() -> None:
        if waiting:
            sources = [view for _, view in waiting]
            copies = [b.new(view.shape, view.dtype, view.strides) for view in sources]
            b.emit(COPY_OUT, sources, copies, name="copy_out")
            for (op, _), copy in zip(waiting, copies):
                b.ops.append(dataclasses.replace(op, args=(copy,), reads=(copy.storage,)))
            waiting.clear()

    most = max(16, len(program.receivers) // _BATCHES)
    for op in program.ops[program.boundary :]:
        b.origin = op.origin
        if op.form is Form.DELIVERS and not program.receivers[op.receiver].is_input:
            flush()  # backward may pause here
        elif op.form is Form.DELIVERS and b.can_fuse(view := op.args[0]) and view.nbytes <= largest:
            waiting.append((op, b.copy(view, b.like(view)) if view.storage in allocated else view))
            if len(waiting) >= most or sum(each.nbytes for _, each in waiting) >= largest:
                flush()
            continue
        b.ops.append(op)
    flush()
    return dataclasses.replace(program, ops=tuple(b.ops))
