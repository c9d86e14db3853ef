"""One graph call's ever smaller, ever slower schedules, searched for only as far as asked."""

import dataclasses
import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from ..ir import Program, Schedule
from . import search
from .layout.peak import lay_out
from .plan import Plan
from .problem import Problem
from .schedule import schedule
from .search import Point
from .step import NO_CUDA_GRAPHS, Allowance, Axis, Policy
from .timeline import Drop

_INFERENCE_SLOWDOWN = 1.08  # beyond this, smaller slices of the batch beat recomputing
_CRAMPED = 7  # times the largest tensor: below such a peak, it pays to tile runs of the schedule
_FIRST_STAGED, _NEXT_STAGED = 0.5, 0.9  # of the plain peak, and of the one before


class Frontier:
    def __init__(
        self,
        rounds: Iterable[Sequence[Problem]],
        policy: Policy,
        whole: bool,
        axis_of: Callable[[Program], Axis] | None = None,
    ) -> None:
        """These are forms of one program. Unless it is `whole`, saving little comes first."""
        first = next(later := iter(rounds))
        self.problem, self.policy, self.whole = first[0], policy, whole
        self.interrupted, self.axis_of = False, axis_of
        self._search = self._searching(itertools.chain([first], later))
        self._points: list[Point] = []
        self._drops: dict[int, frozenset[Drop]] = {}
        self._schedules: dict[tuple[int, bool, Allowance], tuple[Problem, Schedule]] = {}
        self._plans: dict[tuple[int, bool, bool, int, int, Allowance, bool], Plan] = {}

    def _searching(self, rounds: Iterator[Sequence[Problem]]) -> Iterator[Point]:
        """Of the searches that run side by side, the fastest point comes first."""
        points = self._in_rounds(rounds)
        yield (last := next(points))
        if not self.problem.program.tangents:
            points = _fastest_first(points, self._tiled_in_stages(last))
        for point in points:
            if point.problem is last.problem or point.peak < last.peak:
                yield (last := point)

    def _in_rounds(self, rounds: Iterator[Sequence[Problem]]) -> Iterator[Point]:
        trains = bool(self.problem.program.tangents)
        slowdown = search.SLOWEST if trains else _INFERENCE_SLOWDOWN
        for forms in rounds:
            searches = [
                search.frontier(each, trains and not self.whole, slowdown) for each in forms
            ]
            # Where a head dwarfs the rest, its own loop does better than any run of the schedule.
            has_loops = any(op.body for each in forms for op in each.ops)
            if trains and forms and forms[0] is self.problem and not has_loops:
                searches[0] = self._joined_by_tiling(searches[0])
            for point in _fastest_first(*searches):
                if self._points and point.seconds > search.SLOWEST * self._points[0].seconds:
                    if len(forms) == 1 and not point.drops - search.required_drops(point.problem):
                        return  # later forms are slower still
                    break
                yield point

    def _with_axis(self) -> Problem | None:
        """The plain form, with runs of its schedule in tiles."""
        problem = self.problem
        copies = problem.lookahead or problem.parking.room
        if not (self.axis_of and self.whole) or copies or problem.program.symbolic:
            return None
        assert not problem.program.pieced, "a loop cannot tell when such a buffer is complete"
        axis = self.axis_of(problem.program)
        return dataclasses.replace(problem, axis=axis) if axis.most_tiles > 1 else None

    def _joined_by_tiling(self, points: Iterator[Point]) -> Iterator[Point]:
        """Once single tensors are much of the peak, a search that also tiles runs beside this."""
        forward = self.problem.ops[: self.problem.program.boundary]
        largest = max((s.nbytes for op in forward for s in op.writes), default=0)
        for point in points:
            yield point
            if point.peak < _CRAMPED * largest:
                tiled = self._with_axis()
                beside = search.tiled_frontier(tiled, point.drops) if tiled else iter(())
                yield from _fastest_first(points, beside)

    def _tiled_in_stages(self, plain: Point) -> Iterator[Point]:
        """Inference, with each part in only as many tiles as it needs. Nothing is recomputed."""
        tiled, level = self._with_axis(), int(_FIRST_STAGED * plain.peak)
        while tiled:
            problem = dataclasses.replace(tiled, tiled_to=level)
            timeline = search.simulate(problem, plain.drops)
            if timeline.seconds <= search.SLOWEST * plain.seconds:
                yield Point(problem, plain.drops, timeline.peak, 0, timeline.seconds)
            if timeline.peak > level:
                return
            level = int(_NEXT_STAGED * timeline.peak)

    def points(self) -> Iterator[Point]:
        for index in itertools.count():
            if index == len(self._points):
                self.interrupted = True  # Ctrl-C or lack of memory ends a generator for good
                self._points += list(itertools.islice(self._search, 1))
                self.interrupted = False
            if index == len(self._points):
                return
            yield self._points[index]

    def _scheduled(self, index: int, tight: bool, allowance: Allowance) -> tuple[Problem, Schedule]:
        point = self._points[index]
        if index not in self._drops:
            self._drops[index] = search.relax(point.problem, point.drops, not self.whole)
        if (key := (index, tight, allowance)) not in self._schedules:
            problem = dataclasses.replace(point.problem, allowance=allowance)
            self._schedules[key] = problem, schedule(problem, self._drops[index], tight, self.whole)
        return self._schedules[key]

    def plan(
        self,
        index: int,
        spill: bool,
        tight: bool,
        eager_peak: int,
        fixed: int,
        allowance: Allowance = NO_CUDA_GRAPHS,
        loose: bool = False,
    ) -> Plan:
        """A point, packed. With `spill`, some tensors are left out of the arena to take turns."""
        allowance = allowance if self.problem.costs.machine.card else NO_CUDA_GRAPHS
        if (key := (index, spill, tight, eager_peak, fixed, allowance, loose)) not in self._plans:
            problem, scheduled = self._scheduled(index, tight, allowance)
            self._plans[key] = lay_out(
                problem, scheduled, self.policy, self.whole, spill, loose, eager_peak, fixed
            )
        return self._plans[key]


def _fastest_first(*searches: Iterator[Point]) -> Iterator[Point]:
    return heapq.merge(*searches, key=lambda point: point.seconds)
