"""One graph call's ever smaller, ever slower schedules, searched for only as far as asked."""

import dataclasses
import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from ..ir import Program, Schedule
from . import search
from .layout.arena import arrange
from .layout.peak import with_peak
from .plan import Plan
from .problem import Problem
from .schedule import schedule
from .search import Point
from .step import NO_CUDA_GRAPHS, Allowance, Axis, Policy
from .timeline import Drop

_INFERENCE_SLOWDOWN = 1.08  # beyond this, smaller slices of the batch beat recomputing
_CRAMPED = 7  # times the largest tensor: below such a peak, it pays to tile runs of the schedule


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
        self._plans: dict[tuple[int, bool, bool, int, int, Allowance], Plan] = {}

    def _searching(self, rounds: Iterator[Sequence[Problem]]) -> Iterator[Point]:
        """The forms of a round are searched side by side, and the fastest point comes first."""
        trains = bool(self.problem.program.tangents)
        slowdown = search.SLOWEST if trains else _INFERENCE_SLOWDOWN
        for forms in rounds:
            searches = (
                self._also_tiled(search.frontier(each, trains and not self.whole, slowdown), each)
                for each in forms
            )
            for point in heapq.merge(*searches, key=lambda point: point.seconds):
                if self._points and point.seconds > search.SLOWEST * self._points[0].seconds:
                    if len(forms) == 1 and not point.drops - search.required_drops(point.problem):
                        return  # later forms are slower still
                    break
                last = self._points[-1] if self._points else point
                if point.problem is last.problem or point.peak < last.peak:
                    yield point

    def _also_tiled(self, points: Iterator[Point], problem: Problem) -> Iterator[Point]:
        """Once single tensors are much of the peak, a search that tiles runs beside this one."""
        program = problem.program
        copies = problem.lookahead or problem.parking.room
        plain = problem is self.problem and self.whole and not (copies or program.symbolic)
        if plain and program.tangents and self.axis_of:
            axis = self.axis_of(program)
            for point in points:
                yield point
                if axis.most_tiles > 1 and point.peak < _CRAMPED * axis.largest:
                    tiled = search.frontier(
                        dataclasses.replace(problem, axis=axis), start=point.drops
                    )
                    yield from heapq.merge(points, tiled, key=lambda point: point.seconds)
        yield from points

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
    ) -> Plan:
        """A point, packed. With `spill`, some tensors are left out of the arena to take turns."""
        allowance = allowance if self.problem.costs.machine.card else NO_CUDA_GRAPHS
        if (key := (index, spill, tight, eager_peak, fixed, allowance)) not in self._plans:
            problem, scheduled = self._scheduled(index, tight, allowance)
            # CUDA graphs need what is saved at fixed addresses, so they keep their arena.
            saved_outside = not (self.whole or allowance.nbytes)
            layout = arrange(scheduled, self.policy, saved_outside, spill)
            self._plans[key] = with_peak(problem, scheduled, layout, eager_peak, fixed)
        return self._plans[key]
