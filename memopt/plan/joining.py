"""Join a recomputed loop with a later loop of backward that reads the same tensor.

An activation is made again for a weight's gradient, just before its own backward reads its input
once more. As one loop they read it once, and share their arithmetic. Which loops are recomputed
depends on the budget, so this cannot be done when the program is fused.
"""

import dataclasses
from collections.abc import Iterator, Sequence

from ..ir import Form, Op, Ref, Storage
from ..ops.base.merge import merge
from .problem import Problem
from .room import Longer, Room
from .timeline import Slot, Timeline

_FURTHEST = 12  # slots
_LEAST_SHARED = 4 << 20  # bytes. Less would still be in the cache
_FENCES = (Form.RETURNS, Form.TILES, Form.REPEATS, Form.ENDS)


def joined(problem: Problem, slots: Sequence[Slot], saved_outside: bool) -> list[Slot]:
    """Not with changing sizes, where each plan would need new kernels, or where weights stream."""
    if problem.program.symbolic or problem.lookahead or not problem.costs.machine.triton:
        return list(slots)
    timeline = Timeline(problem, slots)
    room, result = Room(timeline, saved_outside), dict(enumerate(slots))
    for now, slot in enumerate(slots):
        if not slot.recomputed or (link := _shared_input(slot.op)) is None:
            continue
        for later in _readers(slots, now, link):
            op = _merged(slot.op, link, slots[later].op) if later in result else None
            if op and problem.costs.in_triton(op) and room.take(_needs(room, op, now, later)):
                result[now] = slot._replace(op=op)
                del result[later]
                break
    shorter = list(result.values())
    raised = len(shorter) < len(slots) and Timeline(problem, shorter).peak > timeline.peak
    return list(slots) if raised else shorter


def _is_plain_loop(op: Op) -> bool:
    if op.form is not Form.LOOP or op.effect or op.continues or op.nest.products:
        return False
    return not any(storage.window for storage in op.touched())


def _shared_input(op: Op) -> Ref | None:
    """If it is elementwise: its largest input that is laid out as its result is."""
    if not _is_plain_loop(op) or any(each.reduce for each in op.nest.statements):
        return None
    out = op.nest.statements[-1].out
    refs = (ref for each in op.nest.statements for ref in each.inputs if ref.storage in op.reads)
    alike = [ref for ref in refs if ref.strides == out.strides and _bytes(ref) >= _LEAST_SHARED]
    return max(alike, key=_bytes, default=None)


def _bytes(ref: Ref) -> int:
    return ref.storage.nbytes if ref.storage else 0


def _readers(slots: Sequence[Slot], now: int, link: Ref) -> Iterator[int]:
    """Backward's loops that read it soon, and could run now."""
    made: set[Storage] = set()
    for later, (op, _, recomputed) in enumerate(slots[now + 1 : now + _FURTHEST], now + 1):
        if op.form in _FENCES or (op.form is Form.DELIVERS and op.writes):
            return
        ready = link.storage in op.reads and made.isdisjoint(op.reads)
        if ready and op.backward and not recomputed and _is_plain_loop(op):
            yield later
        made.update(op.writes, (each.whole for each in op.writes))


def _merged(first: Op, link: Ref, second: Op) -> Op | None:
    refs = {r for each in second.nest.statements for r in each.inputs if r.storage is link.storage}
    if len(refs) != 1 or not all((theirs := refs.pop()).strides):
        return None
    if (nest := merge(first.nest, link, second.nest, theirs)) is None:
        return None
    both = second.with_nest(nest, [*first.writes, *second.writes])
    return dataclasses.replace(both, name=f"{first.name}+{second.name}", fused=True)


def _needs(room: Room, both: Op, now: int, later: int) -> list[Longer]:
    """For the later loop's results, which come sooner. Either's may overwrite a spent input."""
    last_read = (each for each in room.reads[later] if each.uses[-1] == later and not each.role)
    spent = {each.storage for each in last_read if not any(now < at < later for at in each.uses)}
    in_place = set()
    for result, source in both.reuses if room.timeline.problem.inplace else ():
        if source in spent and result not in in_place:
            in_place.add(result)
            spent.remove(source)
    sooner = [each for each in room.writes[later] if each.storage not in in_place]
    gained = (each for each in room.writes[now] if each.storage in in_place and not each.overwrites)
    if sum(each.size for each in sooner) <= sum(each.size for each in gained):
        return []
    return [Longer(each, now, later) for each in sooner]
