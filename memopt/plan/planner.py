"""Choose a plan for one graph: walk its frontier until a candidate, once packed, fits."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ..ir import Schedule
from . import offload, search
from .budget import Budget
from .layout import Policy, lay_out
from .peak import with_peak
from .plan import Plan
from .problem import Problem
from .schedule import schedule
from .search import Point
from .timeline import Drop, Timeline

_INFERENCE_SLOWDOWN = 1.08  # beyond this, smaller slices of the batch beat recomputing
_WORTH_SPILLING = 1 << 20  # bytes saved; less is not worth leaving the arena for
# Copies get in the computation's way, and others may share the link: a smaller gain is no gain.
_OFFLOAD_GAIN = 0.97
_SLOW_TO_PACK = 4000  # ops
_TOLERATED_WASTE = 128 << 20  # reserved and unused, beyond a twelfth of the peak


class Footprint(NamedTuple):
    peak: int
    saved: int  # between forward and backward
    gradients: int


class Planner:
    """Candidates come in one fixed order, and a budget takes the first that fits it."""

    def __init__(
        self, problems: Iterator[Problem], policy: Policy, eager_peak: int, fixed: int = 0
    ) -> None:
        """`fixed` bytes are part of every plan's peak."""
        self.problem = next(problems)
        self.policy, self.eager_peak, self.fixed = policy, eager_peak, fixed
        self._search = self._frontiers(itertools.chain([self.problem], problems))
        self._points: list[Point] = []
        self.interrupted = False
        self._schedules: dict[int, tuple[frozenset[Drop], Schedule]] = {}
        self._plans: dict[tuple[int, bool], Plan] = {}

    def _frontiers(self, problems: Iterator[Problem]) -> Iterator[Point]:
        save_least = self.policy.saved_outside and bool(self.problem.program.tangents)
        slowdown = search.SLOWEST if self.problem.program.tangents else _INFERENCE_SLOWDOWN
        for problem in problems:
            for point in search.frontier(problem, save_least, slowdown):
                if self._points and point.seconds > search.SLOWEST * self._points[0].seconds:
                    if not point.drops - search.required_drops(problem):
                        return  # later forms are slower still
                    break
                if problem is self.problem or point.peak < self._points[-1].peak:
                    yield point

    def points(self) -> Iterator[Point]:
        for index in itertools.count():
            if index == len(self._points):
                self.interrupted = True  # Ctrl-C or lack of memory ends a generator for good
                self._points += list(itertools.islice(self._search, 1))
                self.interrupted = False
            if index == len(self._points):
                return
            yield self._points[index]

    def _scheduled(self, index: int) -> tuple[frozenset[Drop], Schedule]:
        if index not in self._schedules:
            point = self._points[index]
            drops = search.relax(point.problem, point.drops, self.policy.saved_outside)
            self._schedules[index] = drops, schedule(point.problem, drops)
        return self._schedules[index]

    def plan(self, index: int, spill: bool) -> Plan:
        if (index, spill) not in self._plans:
            problem, steps = self._points[index].problem, self._scheduled(index)[1]
            layout = lay_out(problem, steps, self.policy, spill)
            self._plans[index, spill] = with_peak(
                problem, steps, layout, self.eager_peak, self.fixed
            )
        return self._plans[index, spill]

    def tidiest(self, index: int) -> Plan:
        """The candidate with everything in the arena, unless that costs much memory."""
        if self.policy.sharing == "module_type":  # whoever asks for these buffers gets them
            return self.plan(index, False)
        whole, spilled = self.plan(index, False), self.plan(index, True)
        saving = whole.peak_bytes - spilled.peak_bytes
        exceeds_eager = whole.peak_bytes > self.eager_peak >= spilled.peak_bytes
        share = 0.25 if self.problem.costs.graph_bytes else 0.03  # graphs need fixed addresses
        worthwhile = saving > max(_WORTH_SPILLING, share * whole.peak_bytes)
        worthwhile = worthwhile and not _fragments(spilled)
        return spilled if worthwhile or (exceeds_eager and saving > _WORTH_SPILLING / 16) else whole

    def _layouts_within(self, index: int, limit: int) -> Iterator[Plan]:
        if self._points[index].peak + self.fixed <= limit:
            spills = (False,) if self.problem.costs.graph_bytes else (False, True)
            plans = (self.plan(index, spill) for spill in spills)
            yield from (plan for plan in plans if plan.peak_bytes <= limit)

    def _worth_packing(self) -> Iterator[int]:
        """Where packing takes seconds, a candidate much like the one before is passed over."""
        large, last = len(self.problem.ops) > _SLOW_TO_PACK, math.inf
        for index, point in enumerate(self.points()):
            if not large or point.peak < 0.98 * last:
                last = point.peak
                yield index

    def _fitting(self, limit: int) -> Iterator[Plan]:
        for index in self._worth_packing():
            yield from self._layouts_within(index, limit)

    def within(self, limit: int) -> Plan | None:
        """The fastest plan that fits, passing over those that fragment the allocator's memory."""
        tidy = itertools.filterfalse(_fragments, self._fitting(limit))
        return next(itertools.chain(tidy, self._fitting(limit)), None)

    def smallest(self) -> Plan:
        """No budget below this plan's peak can be met."""
        indices = list(self._worth_packing())
        best = self.plan(len(self._points) - 1, True)
        for index in reversed(indices):  # from the small end, so that few need packing
            plans = self._layouts_within(index, best.peak_bytes)
            best = min(plans, key=lambda plan: plan.peak_bytes, default=best)
        return best

    def choose(self, budget: Budget, host_bytes: int = 0) -> Plan:
        """The smallest plan, if none fits the budget. `host_bytes` may be used for offload."""
        limit = budget.limit(self.eager_peak)
        if limit is None and math.isinf(budget.slowdown):
            limit = 0
        plan = self._quick(budget.slowdown) if limit is None else self._nearest(limit)
        if not host_bytes or not self.problem.program.tangents:
            return plan

        goal = plan.peak_bytes if limit is None else limit  # by default, offload only buys time

        def rank(each: Plan) -> tuple[float, float]:
            return max(each.peak_bytes, goal), each.schedule.seconds

        best = plan
        for stall, timeline in self._starts_for_offload(plan):
            if stall and best.peak_bytes <= goal:
                break
            if problem := offload.park(timeline, host_bytes, stall):
                planner = Planner(iter([problem]), self.policy, self.eager_peak, self.fixed)
                parking = planner._nearest(goal)
                if _worth_offloading(parking, plan, goal):
                    best = min(best, parking, key=rank)
        return best

    def _starts_for_offload(self, plan: Plan) -> Iterator[tuple[bool, Timeline]]:
        index = next(index for (index, _), each in self._plans.items() if each is plan)
        # The link can carry this much in forward, so a plan that saves so much more may fit.
        room = self.problem.costs.link_bytes_per_second * plan.schedule.seconds / 5
        looser = next(
            i for i, p in enumerate(self._points) if p.peak <= self._points[index].peak + room
        )
        # Long chains of recomputation need all their inputs back at once; the fastest has none.
        starts = [(False, looser), (False, index), (True, index), (True, 0)]
        for stall, start in dict.fromkeys(starts):
            yield stall, search.simulate(self._points[start].problem, self._scheduled(start)[0])

    def _nearest(self, limit: int) -> Plan:
        return self.within(limit) or self.smallest()

    def _quick(self, slowdown: float) -> Plan:
        slowest = next(self.points()).seconds * slowdown
        quick = itertools.takewhile(lambda point: point.seconds <= slowest, self.points())
        index = max(0, len(list(quick)) - 1)
        plan = self.tidiest(index)
        keyed = self.policy.sharing == "module_type"
        if not keyed and plan.peak_bytes > 1.01 * self.eager_peak + _WORTH_SPILLING / 16:
            lowest = min(plan, self.plan(index, True), key=lambda each: each.peak_bytes)
            return self.within(self.eager_peak) or lowest
        return plan


def _fragments(plan: Plan) -> bool:
    tolerated = _TOLERATED_WASTE + plan.peak_bytes // 12
    return plan.outside_bytes > tolerated and plan.waste_bytes > tolerated


def _worth_offloading(parking: Plan, plain: Plan, goal: int) -> bool:
    if parking.peak_bytes <= max(goal, _OFFLOAD_GAIN * plain.peak_bytes) < plain.peak_bytes:
        return parking.schedule.seconds <= search.SLOWEST * plain.schedule.seconds
    return parking.schedule.seconds <= _OFFLOAD_GAIN * plain.schedule.seconds
