"""Run parts of a schedule in loops over tiles, where that lowers its peak.

A loop takes a run of slots, recomputations included. What is made and used up inside it shrinks to
a tile, and a result may take over the memory of an input that the loop uses up. A run ends at a
*barrier*: an op that needs something whole, as batch norm's backward needs its two sums. Small ops
that cannot be tiled step aside, to before the loop or, if they wait for a sum, to after it.

Take the run `a = conv(x); b = relu(a); c = conv(b)`, where `a` and `b` are wide. In four tiles it
holds `x`, `c` and a quarter of `a`.
"""

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..ir import Form, Op, Storage, live_bytes
from .problem import Problem
from .timeline import Life, Slot, Timeline

_LONGEST = 64  # slots in a loop
_ASIDE = 1 / 8  # of the largest tensor: the most that an op which steps aside may allocate
_GAIN = 0.02  # of the memory in use: a smaller one is not worth a loop, or more tiles
_HEADROOM = 0.9  # of the peak: what the search sees is tiled down to this
_RAISED = 1.03  # the level, again and again, while its loops take too long
_TILE_LAUNCHES = 2  # a further tile of an op costs the card as much as so many empty kernels


class Loop(NamedTuple):
    first: int  # slots
    last: int
    tiles: int
    nbytes: int  # in use while it runs
    launches: int  # beyond those of its slots
    moved: int  # likewise, bytes read and written


class _Run(NamedTuple):
    """What a loop over some slots would hold."""

    whole: int  # bytes
    tiled: int  # bytes, to be divided by the number of tiles
    wanted: list[Storage]  # made in it, and needed outside
    overwritten: dict[Storage, Storage]  # inputs, by the results that take their place
    launches: int  # for a tile
    moved_once: int  # bytes
    moved_for_a_tile: int


class TiledTimeline(Timeline):
    """Its `memory` may be tiled further down than by `loops`, to show where only dropping helps."""

    def __init__(self, problem: Problem, slots: Sequence[Slot]) -> None:
        assert problem.axis is not None
        self.axis = problem.axis
        super().__init__(problem, _made_late(problem, slots))
        self.splits = [self.axis.split(slot.op) for slot in self.slots]
        self.along = [each.along for each in self.splits]
        self.untiled = self.memory
        self.born: list[list[Life]] = [[] for _ in self.slots]
        self.dying: list[list[Life]] = [[] for _ in self.slots]
        for life in self.lives:
            self.born[life.start].append(life)
            self.dying[_end(life)].append(life)
        spans = ((life.start + 1, _end(life) + 1, life.size) for life in self.lives)
        self.entering = live_bytes(spans, len(self.slots) + 1).tolist()
        self.earliest = self._earliest_starts()
        self._runs: dict[tuple[int, int], _Run | None] = {}

        shown, self.memory = self._covered(problem.tiled_to)
        self.loops, memory = self._covered(level := self.peak)
        if memory.max() > level:
            self.loops = shown
        while sum(map(self._seconds, self.loops)) > problem.tiling_share * self.seconds:
            level = int(level * _RAISED) + 1
            self.loops, self.memory = self._covered(level)
            shown = self.loops
        self.edges = {t: (each.first, each.last) for each in shown for t in _span(each)}
        ops = [slot.op for slot in self.slots]
        launches = sum(each.launches for each in self.loops)
        working = sum(map(self._seconds, self.loops))
        self.seconds = problem.costs.total_seconds(ops, working, launches)

    def _seconds(self, loop: Loop) -> float:
        roof = self.problem.costs.roofline
        return _TILE_LAUNCHES * roof.overhead * loop.launches + loop.moved / roof.bytes_per_second

    def _earliest_starts(self) -> list[int]:
        """For each slot, the first slot of the longest loop that it could be in."""
        earliest, bound = [], 0
        waits_for: dict[Storage, int] = {}  # the last tiled slot that it is made by, or from
        tiled: set[Storage] = set()
        used: dict[Storage, int] = {}
        for now, ((op, _, _), along) in enumerate(zip(self.slots, self.along)):
            whole = (s for s in op.reads if s not in along or s not in tiled)
            waited = max((waits_for.get(s, -1) for s in whole), default=-1)
            if along:
                bound, waited = max(bound, waited + 1), now
            elif not _steps_aside(self.problem, op):
                bound = now + 1
            for storage in op.writes:
                bound = max(bound, used.get(storage, -1) + 1)  # a loop makes a storage only once
                waits_for[storage] = waited
                (tiled.add if storage in along else tiled.discard)(storage)
            used.update(dict.fromkeys((*op.reads, *op.writes), now))
            earliest.append(bound := max(bound, now - _LONGEST))
        return earliest

    def _in_tiles(self, life: Life, uses: Sequence[int]) -> bool:
        return all(life.storage in self.along[use] for use in uses)

    def _run(self, first: int, last: int) -> _Run | None:
        if (first, last) not in self._runs:
            self._runs[first, last] = self._measure(first, last)
        return self._runs[first, last]

    def _measure(self, first: int, last: int) -> _Run | None:
        """None if a result cannot be filled in tile by tile."""
        whole, wanted, overwritten = self.entering[first], [], {}
        level = tiled = launches = moved_once = moved_for_a_tile = 0
        local: set[Life] = set()
        spent: list[Life] = []  # inputs of which the tile at hand is not needed any more
        for now in range(first, last + 1):
            op, along, passing = self.slots[now].op, self.along[now], int(self.workspace[now])
            ending = [life for life in self.dying[now] if self._can_overwrite(life, first)]
            for life in self.born[now]:
                storage = life.storage
                if not along:
                    whole += life.size
                elif storage not in along:  # a sum: its total, a tile's part, and their sum rounded
                    whole += 3 * life.size
                    wanted.append(storage)
                    launches, moved_for_a_tile = launches + 1, moved_for_a_tile + 5 * life.size
                elif _end(life) <= last and not life.role and self._in_tiles(life, life.uses):
                    local.add(life)
                    level += life.size
                    passing -= life.size * (life.overwrites in local)
                elif storage not in self.splits[now].in_one_piece:
                    return None
                else:
                    wanted.append(storage)
                    if copied := op.form is Form.ALLOCATES:
                        passing += life.size
                        launches, moved_once = launches + 1, moved_once + 2 * life.size
                    free = [old for old in ending if copied or (storage, old.storage) in op.reuses]
                    fits = (old for old in free + spent if old.storage.size == storage.size)
                    if old := next(fits, None):
                        overwritten[storage] = old.storage
                        (ending if old in ending else spent).remove(old)
                    else:
                        whole += life.size
            spent += ending
            if along:
                launches, tiled = launches + 1, max(tiled, level + passing)
            else:
                whole += passing
            level -= sum(life.size for life in self.dying[now] if life in local)
        return _Run(whole, tiled, wanted, overwritten, launches, moved_once, moved_for_a_tile)

    def _can_overwrite(self, life: Life, first: int) -> bool:
        if life.start >= first or life.role or life.storage.replaces:
            return False
        ours = self.problem.inplace and self.slots[life.start].op.kind.recomputable
        inside = life.uses[bisect.bisect_left(life.uses, first) :]
        return ours and all(life.storage in self.splits[use].in_one_piece for use in inside)

    def _loops_around(self, now: int, placed: dict[int, Loop]) -> Iterator[Loop]:
        """Each ends where less is alive than anywhere nearer, and takes in those that it meets."""
        most = (1 - _GAIN) * self.untiled[now]

        def ends(slots: range, side: int) -> Iterator[int]:
            low = most
            for at in slots:
                inside = at in placed and placed[at][side] != at
                if self.along[at] and not inside and self.entering[at + side] < low:
                    low = self.entering[at + side] - _GAIN / 4 * most
                    yield at

        firsts = list(ends(range(now, self.earliest[now] - 1, -1), 0))
        stop = bisect.bisect_right(self.earliest, firsts[0]) if firsts else now
        for last, first in itertools.product(ends(range(now, stop), 1), firsts):
            if self.earliest[last] <= first and (run := self._run(first, last)):
                for tiles in _tile_counts(self.axis.most_tiles):
                    share = -(-self.axis.count // tiles) / self.axis.count
                    if (nbytes := run.whole + int(run.tiled * share)) < most:
                        moved = run.moved_once + run.moved_for_a_tile * tiles
                        yield Loop(first, last, tiles, nbytes, run.launches * (tiles - 1), moved)

    def _covered(self, level: float) -> tuple[list[Loop], np.ndarray]:
        """Cheap loops that bring the memory down to a level, or near the least that it can be."""
        memory, placed = self.untiled.copy(), dict[int, Loop]()
        for now in np.argsort(-memory, kind="stable").tolist():
            if self.untiled[now] <= level:
                break
            if now in placed:
                continue
            loops = list(self._loops_around(now, placed))
            least = min((each.nbytes for each in loops), default=self.untiled[now])
            goal = level if least <= level else least * (1 + _GAIN)
            level = max(level, _HEADROOM * least)
            if loops:
                best = min((each for each in loops if each.nbytes <= goal), key=self._seconds)
                placed.update(dict.fromkeys(_span(best), best))
                memory[best.first : best.last + 1] = best.nbytes
        return sorted(set(placed.values())), memory

    def extent(self, now: int) -> tuple[int, int]:
        return self.edges.get(now, (now, now))

    def idle_between(self, life: Life, before: int, after: int) -> tuple[int, int]:
        """Once it is dropped, either half of its life may fit in a loop."""
        start, end, at = life.start, _end(life), life.uses.index(after)
        since, until = self.extent(before)[1], self.extent(after)[0]
        if self.earliest[end] > start:
            if self.earliest[before] <= start and self._in_tiles(life, life.uses[:at]):
                since = max(0, self.extent(start)[0] - 1)
            recipe = self.problem.recipes[life.storage]
            joins = (
                recipe is not None and self.axis.split(recipe).along and self.earliest[end] <= after
            )
            if joins and self._in_tiles(life, life.uses[at:]):
                until = self.extent(end)[1] + 1
        return since, until

    def rejoined(self, old: Life, new: Life) -> slice:
        first, last = self.extent(_end(old))
        start = first if first <= old.start and first < last else min(old.stop, new.start)
        first, last = self.extent(new.start)
        return slice(start, last + 1 if first < last else new.start)

    def rolled(self) -> list[Slot]:
        """The slots, with one for each loop."""
        slots = list(self.slots)
        for first, last, tiles, *_ in reversed(self.loops):
            run, base = self._run(first, last), slots[last].base
            assert run is not None
            before, tiled, after = list[Slot](), list[Op](), list[Slot]()
            late: set[Storage] = set()
            for slot, along in zip(slots[first : last + 1], self.along[first:]):
                if along:
                    tiled.append(slot.op)
                elif slot.op.effect or not late.isdisjoint(slot.op.reads):
                    after.append(slot)
                else:
                    before.append(slot)
                    continue
                late.update(slot.op.writes)
            ops = self.axis.rolled(tiled, tiles, run.wanted, run.overwritten, first > self.boundary)
            slots[first : last + 1] = [*before, *(Slot(op, base) for op in ops), *after]
        return slots


def _span(loop: Loop) -> range:
    return range(loop.first, loop.last + 1)


def _end(life: Life) -> int:
    """The last slot at which it is alive, even if a result overwrites it there."""
    return max(life.uses[-1], life.stop - 1)


@functools.cache
def _tile_counts(most: int) -> list[int]:
    return sorted({most, *(1 << power for power in range(1, most.bit_length()))})


def _keeps_its_place(problem: Problem, op: Op) -> bool:
    """Whether no other op may be moved past it."""
    if op.form is Form.DELIVERS:
        return not problem.program.receivers[op.receiver].is_input
    return bool(op.effect or op.continues or op.kind.link_bytes or not op.kind.recomputable)


def _steps_aside(problem: Problem, op: Op) -> bool:
    assert problem.axis is not None
    allocated = sum(map(problem.size, op.writes)) + problem.workspaces[op]
    return allocated <= _ASIDE * problem.axis.largest and not _keeps_its_place(problem, op)


def _made_late(problem: Problem, slots: Sequence[Slot]) -> list[Slot]:
    """An op that writes more than it reads waits until its result is needed, if that is soon.

    Else the recomputations for its reader would come between the two, and keep them from one loop.
    """
    assert problem.axis is not None
    least = _ASIDE * problem.axis.largest
    places: list[tuple[int, int]] = []
    needed: dict[Storage, int] = {}  # when it is next read, or made again
    made: dict[Storage, int] = {}
    fence = len(slots)
    for now in reversed(range(len(slots))):
        op, place = slots[now].op, now
        if _keeps_its_place(problem, op):
            fence = now
        elif (written := sum(map(problem.size, op.writes))) > least:
            reader = min(needed.get(s, fence) for s in op.writes)
            remade = min(made.get(s, fence) for s in (*op.reads, *op.writes))
            read = sum(problem.size(s) for s in op.reads if s not in problem.given)
            if read < written and reader < min(remade, now + _LONGEST):
                place = reader
        for storage in op.reads:
            needed[storage] = min(place, needed.get(storage, place))
        made.update(dict.fromkeys(op.writes, now))
        places.append((place, now))
    return [slots[now]._replace(base=slots[place].base) for place, now in sorted(places)]
