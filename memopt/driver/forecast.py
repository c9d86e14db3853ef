"""What an optimized model's call would do, for reports. On fake tensors nothing is allocated."""

from collections.abc import Iterator

import torch
from torch import nn

from ..errors import BudgetError
from ..ir import Schedule
from ..plan.eager import eager_timeline
from ..plan.plan import Plan
from ..plan.planner import candidates
from ..plan.schedule import freeze
from .call import Faking
from .examples import Example
from .install import installed
from .manager import Manager
from .rehearsal import rehearse, rehearse_call


class Forecast:
    def __init__(
        self, model: nn.Module, example: Example, may_run: bool, faking: Faking | None
    ) -> None:
        """With `may_run`, library calls are run to find their workspaces."""
        forward = installed(model)
        assert forward is not None and forward.manager is not None
        manager = forward.manager = Manager(forward.manager.options, may_run and not faking)
        if faking:
            call = rehearse_call(manager, model, example.args, example.kwargs, faking)
        else:
            call = rehearse(model, manager, example, None)
        torch.clear_autocast_cache()
        self.eager = call.eager  # why parts run eagerly, and where
        self.plans: tuple[Plan, ...] = ()  # one for each graph call
        self.peak_bytes, self.seconds = 0, 0.0
        self.shortfall: BudgetError | None = None
        if call.sites:
            self._steps, self._planned = manager.steps, manager.steps.planned(call.sites)
            step = self._planned.plan
            self.plans, self.seconds = step.plans, step.seconds
            # A process pays for cuBLAS's workspace once, with or without memopt.
            self.peak_bytes = step.peak_bytes - step.cublas_bytes
            self.shortfall = manager.steps.shortfall(call.sites)

    def eager_schedules(self) -> list[Schedule]:
        """From the graphs alone: no workspaces, and everything is freed at its last use."""
        step, machine, *_ = self._planned
        return [freeze(eager_timeline(call.eager, machine)) for call in step.calls]

    def alternatives(self) -> Iterator[tuple[int, float]]:
        """The peaks and times that other budgets could choose, fastest first. Each is a search."""
        step, machine, *_ = self._planned
        return (
            (each.peak, each.seconds) for each in candidates(step, machine, self._steps.searches)
        )
