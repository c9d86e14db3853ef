"""Move a schedule's small loops together, so that one launch runs many of them.

Those that read only weights, such as their casts, run early, with the first of their family. Those
that only finish a gradient run late, with the last. Either keeps tensors for longer than the search
thought, and does so only where that raises no peak. So a tight budget gets smaller batches.
The bodies of loops over tiles are in line here, and nothing moves into one or out of it.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np

from ..ir import Form, Op, Storage
from ..kernels.loop_batch import MOST_LOOPS
from ..ops.batches import batch, family
from .problem import Problem
from .room import Longer, Room
from .timeline import Life, Slot, Timeline

_FEWEST = 3  # in a batch: passing its many arguments takes about as long as a second launch
_SMALL = 32 << 20  # bytes that a loop moves. Beside more, its launch hardly counts
_HELD_BACK = 1 / 8  # of the gradients' bytes, at most, wait for a batch


def batched(problem: Problem, slots: Sequence[Slot], saved_outside: bool) -> list[Slot]:
    """With `saved_outside`, the arena will hold nothing that forward saves."""
    if problem.lookahead or not problem.costs.machine.triton:  # the link needs all spare room
        return list(slots)
    batcher = _Batcher(Room(Timeline(problem, slots), saved_outside))
    batches = *batcher.early_batches(), *batcher.late_batches()
    return _rearranged(slots, [each for each in batches if len(each) >= _FEWEST])


def _rearranged(slots: Sequence[Slot], batches: Iterable[list[int]]) -> list[Slot]:
    """Each batch takes the place of its first entry. Gradients are delivered in the same order."""
    places: dict[int, int] = {}
    placed = []
    for members in batches:
        places |= dict.fromkeys(members, members[0])
        op = batch([slots[now].op for now in sorted(members)])
        placed.append((members[0], -1, slots[members[0]]._replace(op=op)))
    made: dict[Storage, int] = {}
    delivered = 0
    for now, slot in enumerate(slots):
        place = places.get(now, now)
        made |= dict.fromkeys(slot.op.writes, place)
        if slot.op.form is Form.DELIVERS:
            place = delivered = max(now, delivered, made.get(slot.op.reads[0], 0))
        if now not in places:
            placed.append((place, now if place > now else -1, slot))
    return [slot for *_, slot in sorted(placed, key=lambda each: each[:2])]


def _bodies(slots: Sequence[Slot]) -> Iterator[int | None]:
    """For each slot, where the part of a loop's body that it is in starts."""
    start = None
    for now, (op, _, _) in enumerate(slots):
        if op.form in (Form.TILES, Form.REPEATS, Form.ENDS):
            start = None if op.form is Form.ENDS else now
        yield start


class _Batcher:
    """A batch is a list of slots' numbers. The others join its first."""

    def __init__(self, room: Room) -> None:
        self.room, self.timeline = room, (timeline := room.timeline)
        self.slots, self.problem = timeline.slots, timeline.problem
        self.writes, self.reads = room.writes, room.reads
        self.bodies = list(_bodies(self.slots))
        self.stops: dict[Life, int] = {}  # of those that now live longer

    def _family(self, now: int) -> Hashable | None:
        op, _, recomputed = self.slots[now]
        if op.form is not Form.LOOP or sum(s.nbytes for s in (*op.reads, *op.writes)) > _SMALL:
            return None
        if any(life.overwrites for life in self.writes[now]) or any(s.window for s in op.touched()):
            return None
        found = self.problem.costs.in_triton(op) and family(op)
        return (found, recomputed, op.backward, self.bodies[now]) if found else None

    def _pauses(self, op: Op) -> bool:
        """Whether the caller's code may run next."""
        receivers = self.problem.program.receivers
        is_feature = op.form is Form.DELIVERS and not receivers[op.receiver].is_input
        return is_feature or op.form is Form.RETURNS

    def early_batches(self) -> list[list[int]]:
        program = self.problem.program
        weights = set(program.resident - program.mutated)  # and what is made from those alone
        batches, latest = list[list[int]](), dict[Hashable, list[int]]()
        for now, (op, _, _) in enumerate(self.slots):
            if self._pauses(op):
                latest = {}
            if op.form is not Form.LOOP or not weights.issuperset(op.reads):
                continue
            weights.update(each for each in op.writes if each not in program.pieced)
            if (key := self._family(now)) is None or any(t.role for t in self.writes[now]):
                continue
            members = latest.get(key, [])
            if not (0 < len(members) < MOST_LOOPS and self._run_early(now, members[0])):
                batches.append(members := [])
            members.append(now)
            latest[key] = members
        return batches

    def _run_early(self, now: int, then: int) -> bool:
        lives = self.timeline.lives_of
        earlier = (t for new in self.writes[now] for t in lives[new.storage] if t.start < now)
        if any(t.start >= then for t in self.reads[now]) or any(t.stop > then for t in earlier):
            return False
        return self.room.take([Longer(life, then, now) for life in self.writes[now]])

    def late_batches(self) -> list[list[int]]:
        delivered = np.cumsum(
            [op.reads[0].nbytes if op.form is Form.DELIVERS else 0 for op, _, _ in self.slots]
        )
        batches, latest = list[list[int]](), dict[Hashable, list[int]]()
        for now in range(len(self.slots) - 1, self.timeline.boundary, -1):
            if self._pauses(self.slots[now].op):
                latest = {}
            if not self._finishes_gradients(now) or (key := self._family(now)) is None:
                continue
            members = latest.get(key, [])
            joins = 0 < len(members) < MOST_LOOPS
            joins = joins and delivered[members[0]] - delivered[now] <= _HELD_BACK * delivered[-1]
            if not (joins and self._run_late(now, members[0])):
                batches.append(members := [])
            members.append(now)
            latest[key] = members
        return batches

    def _finishes_gradients(self, now: int) -> bool:
        """Its results are only delivered, and it is the last to read some tensors of ours."""
        op, results = self.slots[now].op, self.writes[now]
        if not (results and all(life.role == "result" and len(life.uses) == 2 for life in results)):
            return False
        spent = [life for life in self.reads[now] if life.uses[-1] == now and not life.role]
        own = len(spent) == len(op.reads)
        return own and not any(self._pauses(self.slots[life.uses[1]].op) for life in results)

    def _run_late(self, now: int, then: int) -> bool:
        lives = self.timeline.lives_of
        if any(now < t.start <= then for old in self.reads[now] for t in lives[old.storage]):
            return False
        held = list(self.reads[now])
        if self.problem.accumulated:  # gradients are then freed soon after they are delivered
            held += [t for t in self.timeline.lives if t.role == "result" and now < t.stop <= then]
        needs = [Longer(life, self.stops.get(life, life.stop), then + 1) for life in held]
        if not self.room.take(needs):
            return False
        self.stops |= {life: max(start, stop) for life, start, stop in needs}
        return True
