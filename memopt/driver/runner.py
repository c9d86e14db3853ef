"""Run one graph of one model, with whichever plan each of its call sites has been given."""

import math
import threading
from collections.abc import Callable, MutableSet, Sequence
from typing import Any

import torch

from ..activity import doing
from ..capture.sizes import Given
from ..collector import collector_paused
from ..ir import Pattern, Program, Values
from ..ir.formulas import Guards, formula
from ..plan.eager import eager_footprint, eager_timeline
from ..plan.machine import Machine
from ..plan.plan import Plan
from ..plan.planner import plan_backward
from ..plan.resize import PeakGrowth
from ..plan.schedule import freeze
from ..plan.step import GraphCall, Policy, Pruned, gradient_bytes
from ..plan.verify import InvalidPlan
from ..rewrite.concatenate import with_concatenation_in_place
from ..rewrite.depthwise import with_depthwise_kernels
from ..rewrite.embeddings import with_embedding_kernels
from ..rewrite.patterns import for_tangents
from ..rewrite.products import with_fused_products
from ..rewrite.short_attention import with_short_attention
from ..rewrite.tile.axis import outer_axis
from ..rewrite.tile.forms import tiled_forms
from ..runtime.autograd import connect
from ..runtime.executable import Executable
from ..runtime.forward import Forward, Job
from ..runtime.rerun import Rerun
from ..runtime.stages import Topology
from .graph import Graph, Programs

_LOSS_BYTES = 12  # for an element: cross-entropy's backward holds three copies in float32

planning = threading.RLock()  # one thread plans or compiles at a time


class Runner:
    def __init__(
        self,
        graph: Graph,
        programs: Programs,
        policy: Policy,
        machine: Machine,
        ran_eagerly: Callable[[str], None],
        job: Job | None,
    ) -> None:
        self.graph, self.policy, self.machine = graph, policy, machine
        self.program, self.eager_program, results = programs
        if machine.triton:
            self.program = with_embedding_kernels(self.program)
        if machine.fuses_products:
            self.program = with_short_attention(with_depthwise_kernels(self.program))
        self.guards = Guards(self.program.symbols)
        self._results = formula(self.program.symbols, results)
        differentiable = tuple(view.shape for view in self.program.tangents.values())
        self._output_shapes = formula(self.program.symbols, differentiable)
        self.ran_eagerly, self.job = ran_eagerly, job
        self.topology = Topology(self.program, policy.lookahead / 4 or math.inf)
        self.rerun = Rerun(graph.joint.run_eagerly, self.program, graph.autocast)
        self.pattern = self._likely_pattern()
        self.outputs_kept: bool | None = None  # through any backward so far
        given = (each.position for each in self.program.receivers if each.is_input)
        self._trained = [at for at in given if at in graph.joint.parameters]
        self._calls: dict[tuple[Pattern, bool], GraphCall] = {}
        self._eager_growth: dict[GraphCall, PeakGrowth] = {}
        self.executables: dict[tuple[Plan, int], Executable] = {}
        self._rereaders: dict[tuple[Executable, Pattern], Executable] = {}

    def _likely_pattern(self) -> Pattern:
        """A scalar output is presumably the loss."""
        losses = [index for index, view in self.program.tangents.items() if not view.shape]
        if not losses or not self.graph.whole:
            return self.topology.pattern(self.topology.outputs)
        return self.topology.pattern([*losses, *self.topology.independent_of(losses)])

    def loss_bytes(self, values: Values) -> int:
        """What the caller's loss may need beside the plan, unless the graph gives one itself."""
        tangents, shapes = self.program.tangents.values(), self._output_shapes(values)
        each = ((_LOSS_BYTES - t.dtype.itemsize) * math.prod(s) for t, s in zip(tangents, shapes))
        return max(each, default=0) if all(shapes) else 0

    def finds_gradients(self, inputs: Sequence[torch.Tensor]) -> bool:
        """Whether earlier steps have left some on the parameters that it trains."""
        return any(inputs[at].is_leaf and inputs[at].grad is not None for at in self._trained)

    def graph_call(self, pattern: Pattern, accumulates: bool = False) -> GraphCall:
        """A call of the graph, as the planner takes it."""
        if (key := (pattern, accumulates)) not in self._calls:
            ours, eager = (_pruned(each, pattern) for each in (self.program, self.eager_program))
            footprint = eager_footprint(eager, self.machine, accumulates)
            stages = tuple(stage.receivers for stage in self.topology.stages if accumulates)
            self._calls[key] = GraphCall(
                ours,
                eager,
                footprint,
                tiled_forms,
                stages,
                with_fused_products,
                outer_axis,
                with_concatenation_in_place,
            )
        return self._calls[key]

    def eager_growth(self, pattern: Pattern, accumulates: bool, values: Values) -> float:
        """Eager's peak at these sizes, over that at the hints."""
        if (call := self.graph_call(pattern, accumulates)) not in self._eager_growth:
            timeline = eager_timeline(call.eager, self.machine, accumulates)
            held = gradient_bytes(self.program) * accumulates
            self._eager_growth[call] = PeakGrowth(freeze(timeline), held)
        return self._eager_growth[call](values)

    def compiled(self, plan: Plan, pattern: Pattern, turn: int) -> Executable:
        """For the graph's `turn`-th call in a step."""
        key = plan, turn * bool(plan.stretches)  # each site's CUDA graphs have their own addresses
        if key not in self.executables:
            with planning, doing("compiling the plan"), collector_paused():
                self.executables[key] = Executable(plan, pattern)
        return self.executables[key]

    def run(
        self, executable: Executable, given: Given, forwards: MutableSet[Forward] | None
    ) -> tuple[Any, ...]:
        """Returns what Dynamo expects. With no `forwards` to join, it saves nothing."""
        inputs, values = given
        if self.program.tangents:
            forward = Forward(self, executable, inputs, values)
            if forwards is None:
                forward.save_nothing()
            else:
                forwards.add(forward)
            with torch.enable_grad():
                outputs = connect(forward, inputs)
        else:
            outputs = executable.forward(inputs, values)[0]
        return self.graph.results(inputs, outputs, self._results(values))

    def rereading(self, forward: Executable, pattern: Pattern, values: Values) -> Executable:
        """A backward that leaves what `forward` saved as it is."""
        with planning:
            if (forward, pattern) not in self._rereaders:
                call, saved = self.graph_call(pattern, self.job is not None), forward.code.saved
                plan = plan_backward(call, forward.plan, saved, self.policy, self.machine)
                self._rereaders[forward, pattern] = Executable(plan, pattern, forward)
            if not self.guards.hold(values):
                raise InvalidPlan("this backward needs more of the sizes than its forward did")
            return self._rereaders[forward, pattern]

    def saw(self, pattern: Pattern) -> None:
        self.pattern = pattern

    def saw_outputs(self, kept: bool) -> None:
        self.outputs_kept = self.outputs_kept or kept


def _pruned(program: Program, pattern: Pattern) -> Pruned:
    return Pruned(program, for_tangents(program, pattern))
