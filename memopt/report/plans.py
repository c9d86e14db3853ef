"""Turn the driver's forecast of a call into a report's records."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from .. import api, ir
from ..capture.like_layers import Unlike
from ..driver.dry import DryCap, DryManager
from ..driver.examples import Example
from ..driver.forecast import Forecast
from ..driver.frames import looks_padded
from ..driver.install import installed
from ..plan.budget import Budget
from .deeds import Deed, deeds
from .records import Decision
from .request import Request
from .subject import Subject
from .trace import GRADIENTS, OUTPUTS, SAVED, TEMPORARIES, Lifetime, Step, Trace, short_name


class _Part(NamedTuple):
    """One graph of a call."""

    schedule: ir.Schedule
    buffers: Sequence[ir.Buffer] = ()
    arena_bytes: int = 0


class Planning:
    """Optimizes the subject's model. On fake tensors it can be read, but not run."""

    def __init__(
        self, subject: Subject, request: Request, measure: bool, state_share: float = 0.0
    ) -> None:
        """With `measure`, library calls are run to find their workspaces.

        Under a cap, the optimizer has `state_share` bytes of state for each that it trains.
        """
        self.subject, model, target = subject, subject.model, request.target
        self.numbers = {path: number for number, (path, _) in enumerate(model.named_modules())}
        forward = installed(api.optimize(model, **request.options))
        assert forward is not None and forward.manager is not None
        options, self.cap = forward.manager.options, None
        self._budget_bytes = max(
            0, (Budget.parse(options.budget).nbytes or 0) - request.cublas_bytes
        )
        if request.memory is not None:
            nbytes = target.bytes_of(request.memory)
            self.cap = DryCap(model, nbytes, target.device, subject.training, state_share)
            self.cap.host_is_known = target.named is None
        self._manager = DryManager(options, measure, self.cap, request.accumulate > 1)
        forward.manager, self._manager.runs_plans = self._manager, target.named is None
        self.accumulates = self.cap is not None or request.accumulate > 1
        if target.is_card and not measure:
            self._manager.price_as(target.device, target.untried(options))
        if subject.fake_mode is not None and request.likes:
            modules = list(model.modules())
            self._manager.copy_layers({modules[a]: modules[b] for a, b in request.likes})
        self.plan()

    def plan(self) -> None:
        """For the inputs that the subject has now."""
        subject = self.subject
        example = Example(subject.args, subject.kwargs, "this input")
        faking = None if subject.fake_mode is None else subject.faking
        forecast = functools.partial(Forecast, subject.model, self._manager, example, faking)
        with torch.set_grad_enabled(subject.training):
            try:
                self.forecast = forecast()
            except Unlike:
                self._manager.trace_all_layers()
                self.forecast = forecast()
        if self.cap is not None:
            self.cap.stepped()

    @property
    def dropped_bytes(self) -> int:
        """Of the peak: what goes if the caller keeps only the loss."""
        if len(plans := self.forecast.plans) != 1:
            return 0
        tangents = plans[0].schedule.program.tangents.values()
        return plans[0].outputs_share * any(not view.shape for view in tangents)

    @property
    def filled_bytes(self) -> int:
        """Where lengths change, a shorter batch's faster plan serves until it meets the budget."""
        padded = any(map(looks_padded, self.subject.inputs))
        steps = (step for plan in self.forecast.plans for step in plan.schedule.instructions)
        if not (padded and any(step.recomputed and not step.op.checkpointed for step in steps)):
            return 0
        return self._budget_bytes

    @property
    def parked_bytes(self) -> int:
        return sum(plan.schedule.parked_bytes for plan in self.forecast.plans)

    def notes(self) -> Iterator[str]:
        if self.cap is None and (error := self.forecast.shortfall):
            yield f"{error} This report shows that plan."
        if (count := len(self.forecast.plans)) > 1:
            yield (
                f"Graph breaks cut the call into {count} graphs, so memopt's predicted "
                "peak is an upper bound on those graphs."
            )

    def trace(self) -> Trace:
        parts = [
            _Part(each.schedule, each.buffers, each.arena_bytes) for each in self.forecast.plans
        ]
        trace = self._joined(parts, self.accumulates)
        if held := self.forecast.held_bytes:
            earlier = Lifetime(0, held, 0, len(trace.steps), GRADIENTS)
            trace = dataclasses.replace(trace, tensors=(*trace.tensors, earlier))
        # What the plan holds besides, such as its copies of small inputs, is no step's tensor.
        rest = max(0, self.forecast.peak_bytes - trace.peak)
        steps = tuple(step._replace(unused=step.unused + rest) for step in trace.steps)
        return Trace(steps, trace.tensors, trace.boundary)

    def rough_eager_trace(self) -> Trace:
        return self._joined([_Part(schedule) for schedule in self.forecast.eager_schedules()])

    def _joined(self, parts: Sequence[_Part], accumulates: bool = False) -> Trace:
        """Each graph's forward in turn, then their backwards in reverse.

        Where a step `accumulates`, a gradient is added to an earlier one, and does not stay.
        """
        ends = [part.schedule.boundary + 1 for part in parts]
        order = [(n, now) for n, end in enumerate(ends) for now in range(end)]
        boundary = len(order)
        for n in reversed(range(len(parts))):
            order += [(n, now) for now in range(ends[n], len(parts[n].schedule.instructions))]
        places = {pair: place for place, pair in enumerate(order)}

        tensors: list[Lifetime] = []
        steps: dict[int, Step] = {}
        for n, (schedule, buffers, arena_bytes) in enumerate(parts):
            homes = {tenant: buffer for buffer in buffers for tenant in buffer.tenants}
            indices: dict[ir.Lifetime, int] = {}
            for life in schedule.lifetimes:
                nbytes = life.storage.nbytes
                if not nbytes or life.storage.device != schedule.program.device:
                    continue
                category, home = _category(life, schedule), homes.get(life)
                start, stop = places[n, life.start], places[n, max(life.start, life.stop - 1)] + 1
                if category == GRADIENTS and not accumulates:
                    stop = len(order)
                where = (home.key, home.offset) if home else ()
                indices[life] = len(tensors)
                module = self.numbers.get(life.origin.path, 0)
                tensors.append(Lifetime(module, nbytes, start, stop, category, *where))
            housed = ((life.start, life.stop, life.storage.nbytes) for life in homes)
            unused = (arena_bytes - ir.live_bytes(housed, len(schedule.instructions))).tolist()
            for now, step in enumerate(schedule.instructions):
                reads = tuple(indices[life] for life in step.reads.values() if life in indices)
                module = self.numbers.get(step.op.origin.path, 0)
                name = short_name(step.op.name)
                steps[places[n, now]] = Step(
                    name, module, step.workspace, unused[now], step.recomputed, reads
                )
        return Trace(tuple(steps[place] for place in range(len(order))), tuple(tensors), boundary)

    def decisions(self) -> tuple[Decision, ...]:
        """What memopt does otherwise than eager: one row for all that are alike, largest first."""
        alike: dict[tuple[str, str, str], list[Deed]] = defaultdict(list)
        for plan in self.forecast.plans:
            for deed in deeds(plan.schedule):
                alike[deed.action, deed.what, deed.why].append(deed)
        rows = []
        for key, each in alike.items():
            modules = tuple(self.numbers.get(deed.origin.path, 0) for deed in each)
            rows.append(Decision(*key, sum(deed.nbytes for deed in each), modules))
        for reason, (filename, line) in self.forecast.eager.items():
            rows.append(Decision("eager", f"{filename}:{line}", reason, 0, ()))
        return tuple(sorted(rows, key=lambda row: (row.action, -row.nbytes)))


def _category(life: ir.Lifetime, schedule: ir.Schedule) -> str:
    if life.role in ("result", "output"):
        return GRADIENTS if life.role == "result" else OUTPUTS
    return SAVED if life.start < schedule.boundary < life.stop - 1 else TEMPORARIES
