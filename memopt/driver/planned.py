"""Plan a model's steps under its one budget, and remember which plan each call site runs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..activity import doing, logger
from ..collector import collector_paused
from ..errors import BudgetError
from ..ir import Pattern, Values
from ..plan.budget import Budget
from ..plan.machine import Machine
from ..plan.plan import Plan, StepPlan
from ..plan.planner import Searches, plan_step
from ..plan.step import Step
from ..runtime import trials
from ..runtime.executable import Executable
from ..runtime.probe import free_bytes
from ..sizes import format_bytes
from .runner import Runner, planning

_REMEMBERED = 256
_AIM = 0.85  # of the limit, with open sizes: slightly larger ones then need no new plan
_MOST_GROWTH = 4  # beyond this, its kernels' tiles no longer suit the sizes


class Site(NamedTuple):
    """The `turn`-th call of a graph in a step, when these outputs get gradients."""

    runner: Runner
    turn: int
    pattern: Pattern
    accumulates: bool = False  # its parameters have gradients already, and the budget minds

    def compiled(self, plan: Plan) -> Executable:
        return self.runner.compiled(plan, self.pattern, self.turn)


class Planned(NamedTuple):
    step: Step
    machine: Machine
    plan: StepPlan
    limit: int | None  # in bytes


class Room(NamedTuple):
    """How far a site's memory may outgrow its plan's, before larger sizes need another plan."""

    times: float
    with_eager: float = 0.0  # or this, times the growth of eager's


# Where there is no limit to keep to. A plan that saves much serves for as long as it does so.
_ROOM, _ROOM_WHEN_SAVING, _ROOM_WHEN_SMALLEST = Room(1.5), Room(1.5, 1.1), Room(1.25)


class Steps:
    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.searches: Searches = {}  # for graphs that are a part of many steps
        self.latest: Planned | None = None
        self._planned: dict[tuple[Site, ...], Planned] = {}
        self._adopted: dict[Site, Plan] = {}
        self._rooms: dict[Site, Room] = {}
        self._largest_eager = {False: 0, True: 0}  # by whether the step trains
        self._provisional: dict[tuple[Runner, Pattern], Plan] = {}

    def planned(
        self, sites: Sequence[Site], unplanned_bytes: int = 0, handed_on_bytes: int = 0
    ) -> Planned:
        """Plan the step that goes through these sites, unless it has been. They adopt its plans."""
        if (found := self._planned.get(key := tuple(sites))) is not None:
            return found
        trains, budget = any(site.runner.program.tangents for site in sites), self.budget
        if any(site.runner.program.symbolic for site in sites):
            budget = replace(budget, largest_eager=self._largest_eager[trains], share=_AIM)
        found = self._plan(sites, budget, unplanned_bytes, handed_on_bytes)
        sizes = map(format_bytes, (found.plan.peak_bytes, found.plan.eager_peak_bytes))
        logger.info("planned a step in %s, where eager needs %s", *sizes)
        self._largest_eager[trains] = max(self._largest_eager[trains], found.plan.eager_peak_bytes)
        if len(self._planned) >= _REMEMBERED:
            self._planned = {k: each for k, each in self._planned.items() if each.step.whole}
        self._planned[key] = self.latest = found
        for site, plan in zip(sites, found.plan.plans):
            # Which graphs the next call will run is not known, so each keeps its tightest share.
            self._adopted[site] = min(self._adopted.get(site, plan), plan, key=_size)
            room = self._room(found)
            self._rooms[site] = Room(*map(min, self._rooms.get(site, room), room))
            self._provisional.pop((site.runner, site.pattern), None)
        return found

    def _plan(
        self, sites: Sequence[Site], budget: Budget, *between: int, offload: bool = True
    ) -> Planned:
        first = sites[0].runner
        machine = next((s.runner.machine for s in sites if s.runner.machine.card), first.machine)
        policy = first.policy if offload else first.policy._replace(host_bytes=0)
        # The search makes millions of small objects, and each sweep walks the whole fx graph.
        with planning, doing("searching for a plan"), trials.cleaned_up(), collector_paused():
            calls = tuple(site.runner.graph_call(site.pattern, site.accumulates) for site in sites)
            step = Step(calls, policy, first.graph.whole, *between)
            searches = {} if step.whole else self.searches
            plan, whole = plan_step(step, budget, machine, searches), replace(budget, share=1.0)
            aim, limit = (each.limit(plan.eager_peak_bytes) for each in (budget, whole))
            if aim and limit and aim < plan.peak_bytes <= limit:  # a faster one may fit
                plan = plan_step(step, whole, machine, searches)
            if limit is None and plan.peak_bytes > (free := free_bytes(first.program.device)):
                plan = plan_step(step, Budget(nbytes=free), machine, searches)
        return Planned(step, machine, plan, limit)

    def _room(self, planned: Planned) -> Room:
        limit, peak = planned.limit, max(1, planned.plan.peak_bytes)
        if limit is None and not self.budget.is_min:
            return _ROOM_WHEN_SAVING if 2 * peak <= planned.plan.eager_peak_bytes else _ROOM
        if limit is None or limit < peak:
            return _ROOM_WHEN_SMALLEST
        return Room(
            limit / peak, (self.budget.fraction or 0) * planned.plan.eager_peak_bytes / peak
        )

    def serves(self, site: Site, values: Values) -> bool:
        """Whether the site's plan is right for these sizes, and keeps to the budget at them."""
        runner = site.runner
        if not runner.guards.hold(values):
            return False
        executable = site.compiled(plan := self.plan_for(site))
        if not runner.guards.hold(values):  # its kernels may have added some
            return False
        if executable.fit is None or not (fit := executable.fit(values)).larger:
            return True
        parked = fit.growth * plan.schedule.parked_bytes
        if fit.growth > _MOST_GROWTH or parked > runner.policy.host_bytes:
            return False
        needed = fit.peak_bytes / max(1, plan.peak_bytes)
        if not runner.graph.whole and (saved := executable.saved_bytes):
            needed = max(needed, fit.saved_bytes / saved)
        room = self._rooms.get(site, _ROOM_WHEN_SMALLEST)
        return needed <= room.times or (
            room.with_eager > 0
            and needed
            <= room.with_eager * runner.eager_growth(site.pattern, site.accumulates, values)
        )

    def plan_for(self, site: Site) -> Plan:
        """Until its step is known, one graph among several takes its smallest plan."""
        if site not in self._adopted and site.runner.graph.whole:
            self.planned([site])
        if site in self._adopted:
            return self._adopted[site]
        if (key := (site.runner, site.pattern)) not in self._provisional:
            smallest = self._plan([site], Budget(slowdown=math.inf), offload=False)
            self._provisional[key] = smallest.plan.plans[0]
        return self._provisional[key]

    def shortfall(self, sites: Sequence[Site]) -> BudgetError | None:
        _, _, step, limit = self.planned(sites)
        if limit is None or step.peak_bytes <= limit:
            return None
        largest = max(step.plans, key=lambda plan: plan.peak_bytes)
        return BudgetError(limit, step.peak_bytes, largest.culprit())

    def plans(self) -> list[Plan]:
        """Each once, with the peak that its calls have had."""
        runners = {plan: site.runner for site, plan in list(self._adopted.items())}
        runners |= {plan: runner for (runner, _), plan in list(self._provisional.items())}
        return [
            p.without_outputs() if each.outputs_kept is False else p for p, each in runners.items()
        ]


def _size(plan: Plan) -> int:
    return plan.peak_bytes + plan.saved_bytes()
