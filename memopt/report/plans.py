"""Turn the driver's forecast of a call into a report's records."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .. import api, ir
from ..driver.examples import Example
from ..driver.forecast import Forecast
from ..ops.transfers import SENDING
from .records import Decision, Tradeoff
from .subject import Subject
from .trace import GRADIENTS, OUTPUTS, SAVED, TEMPORARIES, Lifetime, Step, Trace, short_name

# Each point of the curve is a simulation of the whole step. Below the chosen plan the curve ends
# after this many simulated steps, as a 1202-layer network would otherwise take minutes more.
_CURVE_STEPS = 600_000


class _Part(NamedTuple):
    """One graph of a call."""

    schedule: ir.Schedule
    buffers: Sequence[ir.Buffer] = ()
    arena_bytes: int = 0


class Planning:
    """Optimizes the subject's model. On fake tensors it can be read, but not run."""

    def __init__(self, subject: Subject, options: Mapping[str, Any], measure: bool) -> None:
        """With `measure`, library calls are run to find their workspaces."""
        self.subject, model = subject, subject.model
        self.numbers = {path: number for number, (path, _) in enumerate(model.named_modules())}
        example = Example(subject.args, subject.kwargs, "this input")
        faking = None if subject.fake_mode is None else subject.faking
        api.optimize(model, **options)
        with torch.set_grad_enabled(subject.training):
            self.forecast = Forecast(model, example, measure, faking)

    def notes(self) -> Iterator[str]:
        if error := self.forecast.shortfall:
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
        trace = self._joined(parts)
        # What the plan holds besides, such as its copies of small inputs, is no step's tensor.
        rest = max(0, self.forecast.peak_bytes - trace.peak)
        steps = tuple(step._replace(unused=step.unused + rest) for step in trace.steps)
        return Trace(steps, trace.tensors, trace.boundary)

    def rough_eager_trace(self) -> Trace:
        return self._joined([_Part(schedule) for schedule in self.forecast.eager_schedules()])

    def _joined(self, parts: Sequence[_Part]) -> Trace:
        """Each graph's forward in turn, then their backwards in reverse."""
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
                if category == GRADIENTS:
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
        alike: dict[tuple[str, str, str], list[ir.Instruction]] = defaultdict(list)
        for plan in self.forecast.plans:
            for step in plan.schedule.instructions:
                if verdict := _verdict(step):
                    alike[verdict[0], short_name(step.op.name), verdict[1]].append(step)
        rows = []
        for key, steps in alike.items():
            nbytes = sum(storage.nbytes for step in steps for storage in step.writes)
            modules = tuple(self.numbers.get(step.op.origin.path, 0) for step in steps)
            rows.append(Decision(*key, nbytes, modules))
        for reason, (filename, line) in self.forecast.eager.items():
            rows.append(Decision("eager", f"{filename}:{line}", reason, 0, ()))
        return tuple(sorted(rows, key=lambda row: (row.action, -row.nbytes)))

    def tradeoffs(self) -> list[Tradeoff]:
        """The plans that other budgets would choose."""
        peak, seconds = self.forecast.peak_bytes, self.forecast.seconds or 1.0
        length = sum(len(plan.schedule.instructions) for plan in self.forecast.plans)
        found, steps_left = {Tradeoff(peak, 1.0, True)}, _CURVE_STEPS
        for nbytes, time in self.forecast.alternatives():
            found.add(Tradeoff(int(nbytes), time / seconds, False))
            if (steps_left := steps_left - length * (nbytes < peak)) <= 0:
                break
        return sorted(found)


def _category(life: ir.Lifetime, schedule: ir.Schedule) -> str:
    if life.role in ("result", "output"):
        return GRADIENTS if life.role == "result" else OUTPUTS
    return SAVED if life.start < schedule.boundary < life.stop - 1 else TEMPORARIES


def _verdict(step: ir.Instruction) -> tuple[str, str] | None:
    """What was done to this step, and why."""
    op = step.op
    if step.recomputed and op.checkpointed:
        return "recomputed", "it is inside the model's own checkpoint"
    if step.recomputed:
        return "recomputed", "keeping it would raise the peak"
    if op.kind is SENDING.start:
        return "offloaded", "it waits in host memory until backward needs it"
    if op.form is ir.Form.KERNEL or op.fused:
        if any(life.overwrites for life in step.writes.values()):
            return "fused", "one kernel, which overwrites an input at its last use"
        return "fused", "one kernel, which stores no intermediate result"
    return None
