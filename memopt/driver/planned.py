"""Plan a model's steps under its one budget, and remember which plan each call site runs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..collector import collector_paused
from ..errors import BudgetError
from ..ir import Pattern
from ..plan.budget import Budget
from ..plan.machine import Machine
from ..plan.plan import Plan, StepPlan
from ..plan.planner import Searches, plan_step
from ..plan.step import Step
from ..runtime import trials
from ..runtime.executable import Executable
from .runner import Runner, planning

_REMEMBERED = 256


class Site(NamedTuple):
    """The `turn`-th call of a graph in a step, when these outputs get gradients."""

    runner: Runner
    turn: int
    pattern: Pattern

    def compiled(self, plan: Plan) -> Executable:
        return self.runner.compiled(plan, self.pattern, self.turn)


class Planned(NamedTuple):
    step: Step
    machine: Machine
    plan: StepPlan


class Steps:
    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.searches: Searches = {}  # for graphs that are a part of many steps
        self._planned: dict[tuple[Site, ...], Planned] = {}
        self._adopted: dict[Site, Plan] = {}
        self._provisional: dict[tuple[Runner, Pattern], Plan] = {}

    def planned(
        self, sites: Sequence[Site], unplanned_bytes: int = 0, handed_on_bytes: int = 0
    ) -> Planned:
        """Plan the step that goes through these sites, unless it has been. They adopt its plans."""
        if (found := self._planned.get(key := tuple(sites))) is not None:
            return found
        found = self._plan(sites, self.budget, unplanned_bytes, handed_on_bytes)
        if len(self._planned) >= _REMEMBERED:
            self._planned = {k: each for k, each in self._planned.items() if each.step.whole}
        self._planned[key] = found
        for site, plan in zip(sites, found.plan.plans):
            # Which graphs the next call will run is not known, so each keeps its tightest share.
            self._adopted[site] = min(self._adopted.get(site, plan), plan, key=_size)
            self._provisional.pop((site.runner, site.pattern), None)
        return found

    def _plan(
        self, sites: Sequence[Site], budget: Budget, *between: int, offload: bool = True
    ) -> Planned:
        first = sites[0].runner
        machine = next((s.runner.machine for s in sites if s.runner.machine.card), first.machine)
        policy = first.policy if offload else first.policy._replace(host_bytes=0)
        # The search makes millions of small objects, and each sweep walks the whole fx graph.
        with planning, trials.cleaned_up(), collector_paused():
            calls = tuple(site.runner.graph_call(site.pattern) for site in sites)
            step = Step(calls, policy, first.graph.whole, *between)
            plan = plan_step(step, budget, machine, None if step.whole else self.searches)
        return Planned(step, machine, plan)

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
        step = self.planned(sites).plan
        if (limit := self.budget.limit(step.eager_peak_bytes)) is None or step.peak_bytes <= limit:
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
