"""What an optimized model's call would do, for reports. On fake tensors nothing is allocated."""

import dataclasses
import functools
from collections.abc import Iterator

import torch
from torch import nn

from ..errors import BudgetError, CapError
from ..ir import Op, Schedule
from ..plan.budget import Budget
from ..plan.cost import Costs, moved_bytes
from ..plan.eager import eager_timeline
from ..plan.plan import Plan, StepPlan
from ..plan.planner import Searches, candidates, plan_step
from ..plan.schedule import freeze
from ..plan.step import Pruned, Step, held_bytes
from .call import Call, Faking, Line
from .dry import DryCap, DryManager
from .examples import Example
from .manager import Manager
from .placement import Placement, placement
from .planned import Planned, Site
from .rehearsal import rehearse, rehearse_call


class _EagerCosts(Costs):
    """The planner marks ATen's ops up, but a card runs the elementwise ones at full bandwidth."""

    def seconds(self, op: Op) -> float:
        elementwise = op.name == "to_copy" or torch.Tag.pointwise in getattr(
            op.kind.run, "tags", ()
        )
        if not (elementwise and self.machine.card):
            return super().seconds(op)
        return (
            self.roofline.overhead + moved_bytes(self._plain(op)) / self.roofline.bytes_per_second
        )


class Forecast:
    def __init__(
        self, model: nn.Module, manager: DryManager, example: Example, faking: Faking | None
    ) -> None:
        self.eager: dict[str, Line] = {}  # why parts run eagerly, and where
        self.plans: tuple[Plan, ...] = ()  # one for each graph call
        self.peak_bytes, self.seconds = 0, 0.0
        self.held_bytes = 0  # of the peak: the gradients that earlier calls left on the card
        self.shortfall: BudgetError | None = None
        self._manager, self._searches = manager, Searches()
        self._sites: list[Site] = []
        manager.start_over()
        try:
            while not self._settles(_rehearsed(model, manager, example, faking)):
                pass
        except CapError as error:
            self.shortfall = error
        finally:
            torch.clear_autocast_cache()
        if self._sites or self.shortfall:
            self._take(self._planned)

    def _settles(self, call: Call) -> bool:
        """False if the weights must now stream, so that the call is to be planned again."""
        self.eager, self._sites, cap = call.eager, call.sites, self._manager.cap
        error = self._manager.steps.shortfall(call.sites) if call.sites else None
        if error is None or cap is None:
            self.shortfall = error
            return True
        self._manager.outgrow(error)
        self._sites = []
        return False

    @functools.cached_property
    def _planned(self) -> Planned:
        steps = self._manager.steps
        found = steps.planned(self._sites) if self._sites else steps.latest
        assert found is not None
        return found

    def _take(self, planned: Planned) -> None:
        self.plans, self.seconds = planned.plan.plans, planned.plan.seconds
        self.peak_bytes, self.held_bytes = own_peak(planned.plan), held_bytes(planned.step)
        if self._manager.cap is not None:
            self._manager.cap.expect(planned.plan.peak_bytes + self.waste_bytes)

    @property
    def waste_bytes(self) -> int:
        """What the allocator reserves beyond the peak."""
        return max((plan.waste_bytes for plan in self.plans), default=0)

    def fills(self, cap: DryCap) -> bool:
        """Whether the allocator will keep its blocks whole, and so reserve all that it may."""
        return any(cap.is_filled_by(self._planned.plan.peak_bytes, plan) for plan in self.plans)

    @property
    def streams(self) -> bool:
        return self._manager.cap is not None and self._manager.cap.streams

    def placement(self, cap: DryCap) -> Placement:
        return placement(cap, (self._planned.plan, self._planned.machine) if self.plans else None)

    def eager_schedules(self) -> list[Schedule]:
        """From the graphs alone: no workspaces, and everything is freed at its last use."""
        step, machine, *_ = self._planned
        return [freeze(eager_timeline(call.eager, machine)) for call in step.calls]

    def eager_seconds(self) -> float:
        step, machine, *_ = self._planned
        costs = _EagerCosts(machine)

        @functools.cache
        def seconds(eager: Pruned) -> float:
            ops = eager.expected.ops
            if any(op.checkpointed for op in ops):  # those run again
                ops = tuple(each.op for each in freeze(eager_timeline(eager, machine)).instructions)
            return costs.total_seconds(ops)

        return sum(seconds(call.eager) for call in step.calls)

    @functools.cached_property
    def _budgeted(self) -> Step:
        """The step as it is under a budget. A cap's allows for earlier calls' gradients."""
        manager, step = self._manager, self._planned.step
        if manager.cap is None or manager.accumulates:
            return step
        calls = tuple(site.runner.graph_call(site.pattern) for site in self._sites)
        return dataclasses.replace(step, calls=calls)

    def candidate_peaks(self) -> Iterator[int]:
        """Of what budgets choose from, before packing, fastest first. Each is a search."""
        found = candidates(self._budgeted, self._planned.machine, self._searches)
        return (int(each.peak) + found.fixed for each in found)

    def under(self, budget: object) -> StepPlan:
        """What `optimize` would choose, given this budget instead."""
        machine = self._planned.machine
        return plan_step(self._budgeted, Budget.parse(budget), machine, self._searches)


def own_peak(plan: StepPlan) -> int:
    """A process pays for cuBLAS's workspace once, with or without memopt."""
    return plan.peak_bytes - plan.cublas_bytes


def _rehearsed(model: nn.Module, manager: Manager, example: Example, faking: Faking | None) -> Call:
    if faking:
        return rehearse_call(manager, model, example.args, example.kwargs, faking)
    return rehearse(model, manager, example, None)
