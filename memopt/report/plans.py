"""All that reports know of the driver and the planner: plan a call, and read the plans."""

import functools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from .. import api, compat, ir
from ..driver import install
from ..driver import manager as driver
from ..driver.call import Call, current, user_line
from ..driver.examples import Example
from ..driver.gaps import Gaps
from ..driver.options import Options
from ..driver.rehearsal import rehearse, untouched
from ..driver.segment import Segment
from ..errors import BudgetError
from ..plan import joint_budget
from ..plan.budget import Budget
from ..plan.eager import eager_timeline
from ..plan.schedule import freeze
from .records import Decision, Tradeoff
from .subject import Subject, storage_bytes, tensors_in
from .trace import GRADIENTS, OUTPUTS, SAVED, TEMPORARIES, Step, Tensor, Trace, short_name

__all__ = ["Planning", "untouched"]

# Each point of the curve is a simulation of the whole step. Below the chosen plan the curve ends
# after this many simulated steps, as a 1202-layer network would otherwise take minutes more.
_CURVE_STEPS = 600_000


class _DryManager(driver.Manager):
    """Plans a call on fake tensors, graph breaks included, so that nothing is run or allocated."""

    def __init__(self, options: Options, subject: Subject) -> None:
        super().__init__(options, measure=False)
        self.subject = subject
        self.gaps = self.dry_gaps = _DryGaps(subject)

    @functools.cached_property
    def compiled(self) -> Callable[..., Any]:
        scope = {"__name__": __name__, "__builtins__": __builtins__}
        entry = types.FunctionType(self.frames.entry, scope)
        return compat.dynamo.compile_scoped(entry, _dry_backend, lambda: current().manager.frames)

    def run(self, segment: Segment, inputs: Sequence[torch.Tensor], call: Call) -> Any:
        call.whole = segment.whole
        if (graph := self.planned(segment)) is None:
            call.eager[str(segment.obstacle)] = segment.where
        else:
            call.graphs.append(graph)
        if segment.whole:
            raise driver.Planned
        call.handed_on = max(call.handed_on, sum(each.nbytes() for each in call.results))
        first = compat.autograd.nodes_made()
        with self.subject.faking():
            results = segment.graph(*inputs)
        if graph is not None and graph.program.tangents:
            self.dry_gaps.planned_nodes.update(range(first, compat.autograd.nodes_made()))
        else:
            call.results.update(result.untyped_storage() for result in tensors_in(results))
        return results


class _DryGaps(Gaps):
    """Finds what is saved between the graphs, where tensors have no addresses to go by."""

    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self.subject = subject
        self.planned_nodes: set[int] = set()

    def note(self, call: Call, result: Any, first_node: int) -> int:
        pending: list[Any] = [tensor.grad_fn for tensor in tensors_in(result)]
        seen, saved = {None}, list[torch.Tensor]()
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                pending += [source for source, _ in node.next_functions]
                if compat.autograd.node_number(node) not in self.planned_nodes:
                    saved += compat.autograd.saved_by(node)
        model = self.subject.model
        given = [*model.parameters(), *model.buffers(), *self.subject.inputs]
        nbytes = storage_bytes([*saved, *given]) - storage_bytes(given)
        if nbytes and call.graphs and not call.eager:
            reason, where = next(iter(call.obstacles + call.breaks), ("Dynamo skips it", None))
            call.eager[f"part of the call was not captured: {reason}"] = where or user_line()
        super().note(call, None, first_node)
        return nbytes


def _dry_backend(graph: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    # Capture takes no fake tensors, but reads no values either.
    plain = [
        compat.fake.hollow_example(x) if isinstance(x, compat.fake.FakeTensor) else x
        for x in examples
    ]
    return driver._backend(graph, plain)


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
        forward = install.installed(api.optimize(model, **options))
        assert forward is not None and forward.manager is not None
        with torch.set_grad_enabled(subject.training):
            if subject.fake_mode is None:
                self.manager = forward.manager
                self.manager.measure = measure
                example = Example(subject.args, subject.kwargs, "this input")
                self.call = rehearse(model, self.manager, example, None)
            else:
                self.manager = dry = _DryManager(forward.manager.options, subject)
                function, first = forward.target()
                self.call = dry.rehearse(model, function, (*first, *subject.args), subject.kwargs)
        torch.clear_autocast_cache()
        self.graphs = self.call.graphs

    @property
    def peak(self) -> int:
        """Without cuBLAS's workspace, which a process pays for once, with or without memopt."""
        fixed = max(graph.planner.fixed for graph in self.graphs)
        return self.manager.peaks(self.graphs)[0] - fixed

    @property
    def shortfall(self) -> BudgetError | None:
        return self.manager.shortfall(self.graphs) if self.graphs else None

    def notes(self) -> Iterator[str]:
        if error := self.shortfall:
            yield f"{error} This report shows that plan."
        if len(self.graphs) > 1:
            yield (
                f"Graph breaks cut the call into {len(self.graphs)} graphs, so memopt's predicted "
                "peak is an upper bound on those graphs."
            )

    def trace(self) -> Trace:
        peak = self.peak  # divides the budget, and so settles the plans
        plans = [graph.plan for graph in self.graphs]
        trace = self._joined([_Part(p.schedule, p.buffers, p.arena_bytes) for p in plans])
        # What the plan holds besides, such as its copies of small inputs, is no step's tensor.
        rest = max(0, peak - trace.peak)
        steps = tuple(step._replace(unused=step.unused + rest) for step in trace.steps)
        return Trace(steps, trace.tensors, trace.boundary)

    def rough_eager_trace(self) -> Trace:
        """From the graphs alone: no workspaces, and everything is freed at its last use."""
        timelines = (eager_timeline(g.segment.eager_program, g.pattern) for g in self.graphs)
        return self._joined([_Part(freeze(timeline)) for timeline in timelines])

    def _joined(self, parts: Sequence[_Part]) -> Trace:
        """Each graph's forward in turn, then their backwards in reverse."""
        ends = [part.schedule.boundary + 1 for part in parts]
        order = [(n, now) for n, end in enumerate(ends) for now in range(end)]
        boundary = len(order)
        for n in reversed(range(len(parts))):
            order += [(n, now) for now in range(ends[n], len(parts[n].schedule.steps))]
        places = {pair: place for place, pair in enumerate(order)}

        tensors: list[Tensor] = []
        steps: dict[int, Step] = {}
        for n, (schedule, buffers, arena_bytes) in enumerate(parts):
            homes = {tenant: buffer for buffer in buffers for tenant in buffer.tenants}
            indices: dict[ir.Tensor, int] = {}
            change = [0] * (len(schedule.steps) + 1)
            for life in schedule.tensors:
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
                tensors.append(Tensor(module, nbytes, start, stop, category, *where))
                change[life.start] += nbytes if home else 0
                change[life.stop] -= nbytes if home else 0
            unused = arena_bytes
            for now, step in enumerate(schedule.steps):
                unused -= change[now]
                reads = tuple(indices[life] for life in step.reads.values() if life in indices)
                module = self.numbers.get(step.op.origin.path, 0)
                steps[places[n, now]] = Step(
                    short_name(step.op.name), module, step.workspace, unused, step.recomputed, reads
                )
        return Trace(tuple(steps[place] for place in range(len(order))), tuple(tensors), boundary)

    def decisions(self) -> Iterator[Decision]:
        """One for each step that memopt does otherwise than eager."""
        for graph in self.graphs:
            for step in graph.plan.schedule.steps:
                if verdict := _verdict(step):
                    nbytes = sum(storage.nbytes for storage in step.writes)
                    module = self.numbers.get(step.op.origin.path, 0)
                    yield Decision(
                        verdict[0], short_name(step.op.name), verdict[1], nbytes, (module,)
                    )
        for reason, (filename, line) in self.call.eager.items():
            yield Decision("eager", f"{filename}:{line}", reason, 0, ())

    def tradeoffs(self) -> list[Tradeoff]:
        """The plans that other budgets would choose."""
        peak = self.peak
        seconds = sum(graph.plan.schedule.seconds for graph in self.graphs) or 1.0
        planners = [graph.planner for graph in self.graphs]
        if len(planners) == 1:
            found, points = [], planners[0].points()
            steps_left = _CURVE_STEPS
            while steps_left > 0 and (point := next(points, None)):
                found.append((point.peak, point.seconds))
                if point.peak < peak:
                    steps_left -= len(self.graphs[0].plan.schedule.steps)
        else:
            eager, found = self.manager.peaks(self.graphs)[1], []
            for tenths in range(10, 0, -1):
                plans, nbytes = joint_budget.divide(planners, eager, Budget(tenths / 10))
                found.append((nbytes, sum(plans[each].schedule.seconds for each in planners)))
        others = {Tradeoff(int(nbytes), time / seconds, False) for nbytes, time in found}
        return sorted({*others, Tradeoff(peak, 1.0, True)})


def _category(life: ir.Tensor, schedule: ir.Schedule) -> str:
    if life.role in ("result", "output"):
        return GRADIENTS if life.role == "result" else OUTPUTS
    return SAVED if life.start < schedule.boundary < life.stop - 1 else TEMPORARIES


def _verdict(step: ir.Step) -> tuple[str, str] | None:
    """What was done to this step, and why."""
    op = step.op
    if step.recomputed and op.checkpointed:
        return "recomputed", "it is inside the model's own checkpoint"
    if step.recomputed:
        return "recomputed", "keeping it would raise the peak"
    if op.name == "offload" and op.writes:  # its start, and not the wait for its end
        return "offloaded", "it waits in host memory until backward needs it"
    if op.form is ir.Form.KERNEL or (op.form is ir.Form.LOOP and "+" in op.name):
        if any(life.overwrites for life in step.writes.values()):
            return "fused", "one kernel, which overwrites an input at its last use"
        return "fused", "one kernel, which stores no intermediate result"
    return None
