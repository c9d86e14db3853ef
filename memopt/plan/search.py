"""Find what to recompute: a frontier of ever smaller, ever slower candidates.

Each round looks at the peak, and drops the tensors that are alive but idle there and are cheapest
to make again for the bytes they free, until the peak should be a little lower. A recomputation can
raise a new peak, which later rounds treat in the same way, so that checkpoints within checkpoints
come about by themselves. A path that leads nowhere is undone and barred.

The frontier does not depend on the budget, so a tighter budget never gives a higher peak.
"""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..ir import Form, Op, Origin, Storage
from .link import spare_bytes
from .parking import Parking, Wait, hidden_among
from .problem import Problem
from .streaming import weight_drops
from .tiling import TiledTimeline
from .timeline import PARKED, Drop, Life, Timeline, expand

SLOWEST = 3.0  # times the fastest candidate's time
_STRIDE = 0.02  # of the peak, aimed for in a round
_FAR, _LONG_STRIDE = 1.5, 0.25  # the same, while the peak is so many times a cap
_PATIENCE = 10  # rounds without a new best before going back to the best
_RETREATS = 12
_TILING = ((0.01, 1), (0.03, 1), (math.inf, 4))  # shares of the time, and retreats
_STALE = 1.03  # times a tidied point's seconds
_SMALLEST_PARKED = 1 << 20
_NEGLIGIBLE = 1 / 20000  # of the first peak: not worth dropping


class Point(NamedTuple):
    problem: Problem
    drops: frozenset[Drop]
    peak: int
    saved: int  # bytes that forward leaves for backward
    seconds: float


def checkpointed_drops(problem: Problem) -> set[Drop]:
    """The inside of the user's `checkpoint` regions."""
    forward = problem.program.ops[: problem.program.boundary]
    region = {s: op.checkpointed for op in forward if op.checkpointed for s in op.writes}
    leaving = {s for op in forward for s in op.reads if region.get(s) != op.checkpointed}
    leaving -= {s for op in forward if op.checkpointed for s in _run_on(op, leaving, problem)}
    return {(s, len(forward)) for s in region.keys() - leaving if problem.droppable(s)}


def _run_on(op: Op, leaving: set[Storage], problem: Problem) -> Iterator[Storage]:
    """A fused loop may run on into the next region, as a residual sum does into a norm.

    These are its results that follow from the others that leave, and so are inside that region.
    """
    results = leaving.intersection(op.writes)
    for result in results if op.form is Form.LOOP and len(results) > 1 else ():
        others = results - {result}
        sources = set(op.nest.needed_for([result], others).reads)
        if sources & others and sources <= others | problem.given:
            yield result


def required_drops(problem: Problem) -> frozenset[Drop]:
    """Those, outputs, which the caller may change, and weights that stream."""
    program = problem.program
    outputs = {view.storage for view in program.outputs} - program.eager_saves
    drops = {(s, program.boundary) for s in outputs if problem.droppable(s)}
    drops |= checkpointed_drops(problem) | weight_drops(problem)
    return frozenset(drops)


def simulate(problem: Problem, drops: frozenset[Drop]) -> Timeline:
    return (TiledTimeline if problem.axis else Timeline)(problem, expand(problem, drops))


def frontier(
    problem: Problem,
    save_least: bool = False,
    slowdown: float = SLOWEST,
    start: frozenset[Drop] = frozenset(),
    most_retreats: int = _RETREATS,
) -> Iterator[Point]:
    """With `save_least`, what forward leaves comes before the peak, as other graphs follow."""
    drops = required_drops(problem) | start
    timeline = simulate(problem, drops)
    if problem.parking.room:
        problem = dataclasses.replace(problem, parking=_with_hidden_copies(timeline, drops))
    surcharge = timeline.peak if save_least else 0  # on the return, to make it look like the peak
    smallest, slowest = timeline.peak * _NEGLIGIBLE, timeline.seconds * slowdown
    best, best_drops, best_timeline = math.inf, drops, timeline
    barred: set[Drop] = set()
    moves: list[_Move] = []  # since the best
    stalled = retreats = 0
    coarseness = min(6, max(1, len(problem.ops) / 2000))  # fewer rounds where each is long
    while True:
        memory = timeline.memory.copy()
        memory[timeline.boundary] += surcharge
        if memory.max() < best and timeline.seconds <= slowest:
            best, best_drops, best_timeline, moves, stalled = memory.max(), drops, timeline, [], 0
            saved = int(timeline.memory[timeline.boundary]) if problem.program.tangents else 0
            yield Point(problem, drops, timeline.peak, saved, timeline.seconds)
        first, last = (timeline.slots[at].base for at in timeline.extent(int(memory.argmax())))
        far = 0 < problem.cap < timeline.peak / _FAR
        stride = 0 if stalled > 1 else _LONG_STRIDE if far else _STRIDE * coarseness
        chosen = _Round(timeline, drops, barred, smallest).choose(memory, stride)
        stalled += 1
        if chosen and stalled <= _PATIENCE and timeline.seconds <= slowest:
            moves += chosen
            drops = drops.union(*(move.drops for move in chosen))
            timeline = simulate(problem, drops)
        elif moves and retreats < most_retreats / coarseness:
            to_blame = [move for move in moves if first <= move.recomputed_at <= last] or moves[:1]
            barred.update(move.drops[0] for move in to_blame)
            drops, timeline, moves, stalled = best_drops, best_timeline, [], 0
            retreats += 1
        elif surcharge:
            surcharge, best, drops, timeline = 0, best_timeline.peak, best_drops, best_timeline
            moves, stalled = [], 0
        else:
            return


def tiled_frontier(problem: Problem, start: frozenset[Drop]) -> Iterator[Point]:
    """Loops get more time only once dropping is stuck, as one drop often does the work of many.

    Among a few large tensors, a drop that was cheap can become dear when its sources go too. So
    now and then the search takes back those that it no longer needs, and goes on from there.
    """
    lowest, tidied = math.inf, 0.0
    for share, retreats in _TILING:
        rationed = dataclasses.replace(problem, tiling_share=share)
        points = frontier(rationed, start=start, most_retreats=retreats)
        while point := next((each for each in points if each.peak < lowest), None):
            point = point._replace(problem=dataclasses.replace(problem, tiled_to=point.peak))
            lowest, start, tidied = point.peak, point.drops, tidied or point.seconds
            if point.seconds > _STALE * tidied:
                start = relax(point.problem, start)
                tidied = simulate(point.problem, start).seconds
                point = point._replace(drops=start, seconds=tidied)
                points = frontier(rationed, start=start, most_retreats=retreats)
            yield point


def _with_hidden_copies(timeline: Timeline, drops: frozenset[Drop]) -> Parking:
    """Half of the host's room goes to these. The rest is for what must be parked at any price."""
    first, room = _Round(timeline, drops, set(), 0), timeline.problem.parking.room
    gaps = [gap for gap in first.gaps if gap.before < timeline.boundary < gap.after]
    gaps = [gap for gap in gaps if first.can_park(gap)]
    # Equals are taken from all over the step, so that the link's load is even.
    spread = [gaps[at] for at in sorted(range(len(gaps)), key=lambda at: at * 0.618034 % 1)]
    spread.sort(key=lambda gap: round(math.log1p(first.way(gap, gap.life.size / 8).worth), 1))
    waits = (
        Wait(life.storage, life.start, after, _cast_from(timeline.problem, life.storage))
        for life, _, after, *_ in spread
    )
    down, up = spare_bytes(timeline.problem, timeline.slots)
    hidden = hidden_among(waits, down, up, room // 2)
    return Parking(room, hidden, timeline.problem.parking.at_any_price)


def _cast_from(problem: Problem, storage: Storage) -> int:
    """The bytes of the weights that stream, if it is made from those alone."""
    reads = recipe.reads if (recipe := problem.recipes[storage]) else ()
    return sum(each.nbytes for each in reads) if problem.program.streamed.issuperset(reads) else 0


class _Move(NamedTuple):
    drops: tuple[Drop, ...]
    seconds: float
    freed: int
    relies_on: frozenset[Storage]
    recomputed_at: int
    host_bytes: int = 0

    @property
    def worth(self) -> float:
        """Bytes a second."""
        return self.freed / self.seconds if self.freed > 0 else 0


class _Gap(NamedTuple):
    life: Life
    before: int  # the steps that use it
    after: int
    since: int  # the steps between which dropping it frees memory
    until: int


class _Round:
    def __init__(
        self, timeline: Timeline, drops: frozenset[Drop], barred: set[Drop], smallest: float
    ) -> None:
        self.timeline, self.problem = timeline, timeline.problem
        self.bases = bases = [slot.base for slot in timeline.slots]
        self.dropped: dict[Storage, list[int]] = {}
        for storage, after in drops:
            self.dropped.setdefault(storage, []).append(after)
        self.parked = {storage for storage, after in drops if after == PARKED}
        self.host_room = self.problem.parking.room - sum(each.nbytes for each in self.parked)
        self.gaps = [
            _Gap(life, before, after, *timeline.idle_between(life, before, after))
            for life in timeline.lives
            if life.size > smallest and len(life.uses) > 1
            if self.problem.parking.room or self.problem.droppable(life.storage)
            for before, after in itertools.pairwise(life.uses)
            if after > before + 1
            and bases[before] < bases[after]
            and (life.storage, bases[before]) not in barred
            and not (life.role == "output" and before >= timeline.boundary)
        ]
        self.ceiling = timeline.peak

    def choose(self, memory: np.ndarray, stride: float) -> list[_Move]:
        """Drop tensors at the highest step, then the next highest, until all are a stride lower."""
        befores = np.array([gap.since for gap in self.gaps], dtype=np.int64)
        afters = np.array([gap.until for gap in self.gaps], dtype=np.int64)
        worth = np.full(len(self.gaps), np.nan)
        priced: dict[int, _Move] = {}
        chosen: list[_Move] = []
        goal = memory.max() * (1 - stride) - 1
        pressure = np.cumsum(np.maximum(memory - 0.85 * goal, 0))
        coverage = (pressure[afters - 1] - pressure[befores]) / pressure[-1] + 0.5
        leaving: set[Storage] = set()
        staying: set[Storage] = set()
        while memory[now := int(memory.argmax())] > goal:
            idle = np.flatnonzero((befores < now) & (afters > now))
            for index in idle[np.isnan(worth[idle])]:
                move = priced[index] = self.price(self.gaps[index])
                worth[index] = move.worth
            ranked = idle[np.argsort(-(worth[idle] * coverage[idle]), kind="stable")]
            progress, top = False, worth[ranked[0]] if len(ranked) else 0
            for index in ranked:
                # A poor move waits for the next round, when the better ones are priced afresh.
                if worth[index] <= 0 or worth[index] < top / 2 or memory[now] <= goal:
                    break
                move, gap = priced[index], self.gaps[index]
                storages = [storage for storage, _ in move.drops]
                apart = leaving.isdisjoint([*move.relies_on, *storages])
                if apart and staying.isdisjoint(storages) and move.host_bytes <= self.host_room:
                    chosen.append(move)
                    self.host_room -= move.host_bytes
                    leaving.update(storages)
                    staying.update(move.relies_on)
                    memory[gap.since + 1 : gap.until] -= move.freed
                    progress = True
            if not progress or memory[now] > goal:
                break
        return chosen

    def price(self, gap: _Gap) -> _Move:
        """The best way: keep the recipe's dead inputs alive, recompute them too, or park it."""
        ways = [self.way(gap, keep_below) for keep_below in (gap.life.size / 8, math.inf)]
        if self.can_park(gap) and self.problem.parking.allows(gap.life.storage):
            ways.append(self.parking(gap))
        return max(ways, key=lambda move: move.worth)

    def can_park(self, gap: _Gap) -> bool:
        life, writer = gap.life, self.timeline.slots[gap.life.start].op
        least = min(_SMALLEST_PARKED, self.problem.lookahead // 8 or _SMALLEST_PARKED)
        if not max(least, self.ceiling // 4000) <= life.size <= self.host_room:
            return False
        # What a collective gives may not be there until it is first read.
        made = gap.before > life.start or not writer.effect
        ours = not (life.role or life.storage.replaces or life.storage in self.parked)
        program = self.problem.program
        return (
            made
            and ours
            and not (life.storage in program.streamed or life.storage in program.pieced)
        )

    def parking(self, gap: _Gap) -> _Move:
        storage, problem = gap.life.storage, self.problem
        trip = problem.parking.trip(storage, self.timeline.slots[gap.life.start].op.origin)
        drops = (storage, self.bases[gap.before]), (storage, PARKED)
        seconds, when = sum(map(problem.costs.seconds, trip)), self.bases[gap.after]
        return _Move(drops, seconds, gap.life.size, frozenset(), when, storage.nbytes)

    def recipe(self, storage: Storage) -> Op | None:
        if storage in self.parked:
            return self.problem.parking.trip(storage, Origin()).fetch
        return self.problem.recipes[storage]

    def way(self, gap: _Gap, keep_below: float) -> _Move:
        problem, bases, when = self.problem, self.bases, gap.after
        drops = [(gap.life.storage, bases[gap.before])]
        freed, seconds, early_seconds, early_bytes = gap.life.size, 0.0, 0.0, 0
        relies_on, seen = set(), {gap.life.storage}
        pending = [(gap.life.storage, False)]
        while pending and freed > 0:
            made, early = pending.pop()
            recipe = self.recipe(made)
            if recipe is None or len(seen) > 200:
                freed = 0
                break
            if early:
                early_seconds += problem.costs.seconds(recipe)
                early_bytes += problem.size(made)
            else:
                seconds += problem.costs.seconds(recipe)
            for storage in () if made in self.parked else recipe.reads:
                if storage in problem.given or storage in seen:
                    continue
                seen.add(storage)
                lives = self.timeline.lives_of.get(storage, [])
                position = bisect.bisect_left(lives, when, key=lambda life: life.start)
                last = lives[position - 1] if position else None
                if last is not None and last.uses[-1] >= when:
                    relies_on.add(storage)
                elif last is None or self.is_dropped(storage, bases[last.start], bases[when]):
                    # If it is recomputed later anyway, that only happens earlier.
                    pending.append((storage, position < len(lives)))
                elif (
                    last.size <= keep_below
                    or self.recipe(storage) is None
                    or bases[last.uses[-1]] == bases[when]
                ):
                    relies_on.add(storage)
                    freed -= last.size * (last.uses[-1] < (gap.before + 3 * gap.after) / 4)
                else:
                    drops.append((storage, bases[last.uses[-1]]))
                    pending.append((storage, False))
        room = self.ceiling - self.timeline.memory[when]
        seconds += early_seconds * (0.25 if early_bytes <= room else 1)
        return _Move(tuple(drops), seconds, freed, frozenset(relies_on), bases[when])

    def is_dropped(self, storage: Storage, since: int, until: int) -> bool:
        return any(since <= after < until for after in self.dropped.get(storage, ()))


def relax(problem: Problem, drops: frozenset[Drop], save_least: bool = False) -> frozenset[Drop]:
    """Take back drops that later ones made needless, dearest first, without raising the peak."""
    required = required_drops(problem)
    timeline = simulate(problem, drops)
    limit, saved = timeline.peak, timeline.memory[timeline.boundary]
    for _ in range(4):
        memory, slots = timeline.memory.copy(), timeline.slots
        pairs = [
            (old, new)
            for lives in timeline.lives_of.values()
            for old, new in itertools.pairwise(lives)
            if slots[new.start].recomputed and old.size
        ]
        pairs.sort(key=lambda pair: -problem.costs.seconds(slots[pair[1].start].op) / pair[0].size)
        kept: dict[Storage, list[range]] = {}
        for old, new in pairs:
            span = timeline.rejoined(old, new)
            if save_least and span.start <= timeline.boundary < span.stop:
                continue
            if memory[span].max(initial=0) + old.size <= limit:
                memory[span] += old.size
                bases = range(slots[old.start].base, slots[new.start].base)
                kept.setdefault(old.storage, []).append(bases)
        fewer = required | {
            (storage, after)
            for storage, after in drops
            if not any(after in bases for bases in kept.get(storage, ()))
        }
        if fewer == drops:
            break
        relaxed = simulate(problem, fewer)
        if relaxed.peak > limit or (save_least and relaxed.memory[relaxed.boundary] > saved):
            break
        drops, timeline = fewer, relaxed
    return drops
