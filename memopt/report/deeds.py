"""What a schedule does otherwise than eager, in a user's words."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .. import ir
from .trace import short_name


class Deed(NamedTuple):
    action: str
    what: str
    why: str
    nbytes: int  # of the results
    origin: ir.Origin


def deeds(schedule: ir.Schedule) -> Iterator[Deed]:
    steps, program = schedule.instructions, schedule.program
    for now, step in enumerate(steps):
        op = step.op
        if op.form is ir.Form.REPEATS:
            yield _loop(op, steps[now + 1 :])
        elif copy := _copy(op, program):
            yield copy
        elif op.kind.link_bytes is None and op.name != "ticket":
            for own in op.members or (op,):
                nbytes = sum(storage.nbytes for storage in own.writes if storage in step.writes)
                name = short_name(own.name)
                yield from (Deed(a, name, why, nbytes, own.origin) for a, why in _of(own, step))
    for each in program.deferred:
        why = "it is computed only if you read it"
        yield Deed("deferred", "an output", why, each.view.storage.nbytes, each.ops[-1].origin)


def _loop(repeat: ir.Op, rest: Sequence[ir.Instruction]) -> Deed:
    """It is named for the largest tensor that only ever exists as a tile."""
    body = rest[: next(at for at, step in enumerate(rest) if step.op.form is ir.Form.ENDS)]
    made = ((s.nbytes, step.op) for step in body for s in step.op.writes if not s.window)
    nbytes, widest = max(made, key=lambda pair: pair[0], default=(0, repeat))
    tiles = repeat.args[1]
    why = f"it runs in {math.ceil(tiles)} tiles of its rows, so its results never exist whole"
    name = widest.origin.path.rpartition(".")[2]
    what = name if name.isidentifier() else widest.origin.kind or short_name(widest.name)
    return Deed("tiled", what, why, int(nbytes * tiles), widest.origin)


def _copy(op: ir.Op, program: ir.Program) -> Deed | None:
    """If the op ends a weight's fetch, or sends a tensor to the host."""
    if op.kind.link_bytes is None or not op.writes:
        return None
    if (made := op.writes[0]) in program.streamed:
        why = "they may live on the host, and are fetched before each use"
        return Deed("streamed", "weights", why, made.nbytes, op.origin)
    if made.device != program.device:
        why = "they wait in host memory until they are needed"
        return Deed("offloaded", "saved tensors", why, made.nbytes, op.origin)
    return None


def _of(op: ir.Op, step: ir.Instruction) -> Iterator[tuple[str, str]]:
    if op.kind.slices > 1:
        yield "sliced", f"it runs on {op.kind.slices} slices of its input, to divide its workspace"
    if step.recomputed and op.checkpointed:
        yield "recomputed", "it is inside the model's own checkpoint"
    elif step.recomputed:
        yield "recomputed", "keeping it would raise the peak"
    elif op.form is ir.Form.KERNEL or op.fused:
        if any(life.overwrites for life in step.writes.values()):
            yield "fused", "one kernel, which overwrites an input at its last use"
        else:
            yield "fused", "one kernel, which stores no intermediate result"
