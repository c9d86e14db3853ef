"""Run a schedule's copies beside its computation, by the clocks of the card and of the link.

A send starts once its tensor is made, and a fetch as late as lets it arrive in time. Either holds
its tensor on the card for longer than the search thought, and does so only as far as memory allows.
Where it does not, the card waits.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ..ir import Form, Op, Storage
from ..ops import transfers
from .parking import MARGIN
from .problem import Problem
from .timeline import Slot, Timeline

_EARLY = 2.0  # times its own time. A fetch that is early costs only memory that nothing else wants


def _is_copy(op: Op) -> bool:
    return op.kind in transfers.HALVES


def _working_seconds(problem: Problem, slots: Sequence[Slot]) -> np.ndarray:
    return np.array([0.0 if _is_copy(op) else problem.costs.seconds(op) for op, _, _ in slots])


def _gradient_bytes(problem: Problem, op: Op) -> int:
    """That a delivery sends to the host. An earlier gradient may come up first."""
    program = problem.program
    if op.form is not Form.DELIVERS or not (receiver := program.receivers[op.receiver]).is_input:
        return 0
    return op.reads[0].nbytes * (program.inputs[receiver.position].storage in program.streamed)


def spare_bytes(problem: Problem, slots: Sequence[Slot]) -> tuple[np.ndarray, np.ndarray]:
    """What more the link could carry down and up during each slot. Negative where it is behind."""
    speed = problem.costs.roofline.link_bytes_per_second / MARGIN
    spare = speed * _working_seconds(problem, slots)
    spare -= [_gradient_bytes(problem, slot.op) for slot in slots]
    weights = (op.writes if op.kind is transfers.FETCH_WEIGHT else () for op, _, _ in slots)
    up = spare - [sum(each.nbytes for each in fetched) for fetched in weights]
    # While the card waits for weights, the other direction goes on.
    behind = np.maximum.accumulate(np.maximum(-up.cumsum(), 0))
    return spare + np.diff(behind, prepend=0), up


def overlapped(problem: Problem, slots: Sequence[Slot], tight: bool) -> list[Slot]:
    """With each copy in two halves. Unless `tight`, they may raise the peak by the lookahead."""
    if not any(_is_copy(slot.op) for slot in slots):
        return list(slots)
    placer = _Placer(Timeline(problem, slots), tight)
    placer.place_sends()
    placer.place_fetches()
    # Tickets come first, since a fetch may start at once. A backward by itself starts by returning.
    first = int(slots[0].op.form is Form.RETURNS)
    tickets = [s._replace(recomputed=False) for s in slots if s.op.kind is transfers.TICKET]
    result = [*slots[:first], *tickets]
    for halves, slot in list(zip(placer.before, slots))[first:]:
        result += halves
        if not (_is_copy(slot.op) or slot.op.kind is transfers.TICKET):
            result.append(slot)
    return result


class _Placer:
    def __init__(self, timeline: Timeline, tight: bool) -> None:
        self.timeline, self.slots, problem = timeline, timeline.slots, timeline.problem
        self.before: list[list[Slot]] = [[] for _ in self.slots]  # the halves, at each place
        lookahead = 0 if tight else problem.lookahead or timeline.peak // 8
        self.room = timeline.peak + lookahead - timeline.memory
        self.speed = problem.costs.roofline.link_bytes_per_second
        self.clock = np.concatenate([[0], _working_seconds(problem, self.slots).cumsum()])
        # The caller has control at these, and may move weights. No copy is under way then.
        pauses = [now for now, slot in enumerate(self.slots) if _pauses(slot.op)]
        self.pauses = np.array([-1, *pauses, len(self.slots) - 1])
        self.free: dict[Storage, int] = {}  # by the host's end: where its latest copy ends

    def _between_pauses(self, now: int) -> tuple[int, int]:
        after = np.searchsorted(self.pauses, now)
        return int(self.pauses[after - 1]) + 1, int(self.pauses[after])

    def _put(self, now: int, start: int, finish: int) -> None:
        op = self.slots[now].op
        for place, half in zip((start, finish), _in_two(op)):
            self.before[place].append(Slot(half, self.slots[place].base))
        self.free[op.reads[0] if op.form is Form.FILLS else op.writes[0]] = finish

    def place_sends(self) -> None:
        lives_of, sends = self.timeline.lives_of, []
        for now, (op, _, _) in enumerate(self.slots):
            if _is_copy(op) and op.form is Form.ALLOCATES:
                life = next((x for x in lives_of.get(op.reads[0], ()) if now in x.uses), None)
                # What a collective gives may not be there until it is first read.
                ready = now - 1 if life is None else life.uses[self.slots[life.start].op.effect]
                sends.append((max(min(ready + 1, now), self._between_pauses(now)[0]), now, life))
        busy = 0.0
        for start, now, life in sorted(sends, key=lambda each: each[:2]):
            op = self.slots[now].op
            busy = max(busy, self.clock[start]) + MARGIN * op.reads[0].nbytes / self.speed
            fetched = [*lives_of[op.writes[0]][-1].uses, len(self.slots)][1]
            latest = min(self._between_pauses(now)[1], (now + fetched) // 2)
            finish = max(now, min(latest, int(np.searchsorted(self.clock, busy))))
            if life is not None and life.stop < finish:
                full = np.flatnonzero(self.room[life.stop : finish] < life.size)
                finish = life.stop + int(full[0]) if len(full) else finish
                self.room[life.stop : finish] -= life.size
            self._put(now, start, finish)

    def place_fetches(self) -> None:
        """They start in the order in which they are needed."""
        problem, wanted, busy = self.timeline.problem, {}, np.inf
        for now, (op, _, _) in reversed(list(enumerate(self.slots))):
            fetches = _is_copy(op) and op.form is Form.FILLS
            nbytes = op.writes[0].nbytes if fetches else _gradient_bytes(problem, op)
            busy = min(busy, self.clock[now]) - _EARLY * nbytes / self.speed
            if fetches:
                wanted[now] = int(np.searchsorted(self.clock, busy, "right")) - 1
        start = 0
        for now in sorted(wanted):
            op = self.slots[now].op
            earliest = max(self._between_pauses(now)[0], self.free.get(op.reads[0], 0))
            start = min(now, max(start, wanted[now], earliest))
            full = np.flatnonzero(self.room[start:now] < (size := problem.size(op.writes[0])))
            start += int(full[-1]) + 1 if len(full) else 0
            self.room[start:now] -= size
            self._put(now, start, now)


def _pauses(op: Op) -> bool:
    return op.form is Form.RETURNS or (op.form is Form.DELIVERS and bool(op.writes))


def _in_two(copy: Op) -> tuple[Op, Op]:
    start, finish = transfers.HALVES[copy.kind]
    if copy.form is Form.ALLOCATES:
        reads, args = (*copy.writes, *copy.reads), (*copy.results, *copy.args)
        sent = Op("sent", finish, reads, (), copy.origin, copy.backward, args)
        return dataclasses.replace(copy, kind=start), sent
    arriving = dataclasses.replace(copy.writes[0])
    view = arriving.flat(copy.args[0].dtype)
    return (
        dataclasses.replace(copy, kind=start, writes=(arriving,), results=(view,)),
        dataclasses.replace(
            copy,
            name="arrive",
            kind=finish,
            reads=(*copy.reads, arriving),
            args=(*copy.args, view),
            continues=arriving,
        ),
    )


def waiting_seconds(problem: Problem, slots: Sequence[Slot]) -> float:
    """How long the card stands still for the link, once the copies are in halves."""
    speed = problem.costs.roofline.link_bytes_per_second
    starts, finishes = map(set, zip(*transfers.HALVES.values()))
    now, waited, busy, ends = 0.0, 0.0, {Form.FILLS: 0.0, Form.ALLOCATES: 0.0}, {}
    for op, _, _ in slots:
        if op.kind in starts:
            busy[op.form] = max(busy[op.form], now) + transfers.on_card(op).nbytes / speed
            ends[op.reads[0] if op.form is Form.FILLS else op.writes[0]] = busy[op.form]
        elif op.kind in finishes:
            wait = max(0.0, ends.pop(op.reads[0]) - now)
            now, waited = now + wait, waited + wait
        elif nbytes := _gradient_bytes(problem, op):
            busy[Form.ALLOCATES] = max(busy[Form.ALLOCATES], now) + nbytes / speed
        else:
            now += problem.costs.seconds(op)
    return waited + max(0.0, busy[Form.ALLOCATES] - now)
