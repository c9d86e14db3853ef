"""A segment under one model's options: its planners, and the plan that calls now use."""

import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Mapping, Sequence

import torch

from ..collector import collector_paused
from ..ir import Pattern, Program
from ..plan import workspace
from ..plan.budget import Budget
from ..plan.cost import Costs
from ..plan.eager import eager_timeline
from ..plan.joint_budget import gradient_bytes
from ..plan.layout import Policy
from ..plan.plan import Plan
from ..plan.planner import Footprint, Planner
from ..plan.problem import backward_only, whole_step
from ..runtime.autograd import connect
from ..runtime.executable import Executable
from ..runtime.replay import Replay
from ..runtime.run import Run
from ..runtime.stages import Topology
from .options import Options
from .segment import Segment

planning = threading.RLock()
_HOST_BOUND = 0.75  # the share of the device's time at which the host starts to hold it up
_GRAPH_CUBLAS_BYTES = 33 << 20  # the capturing stream's own workspace, on an H100
_WORTH_GRAPHS = 384 << 20  # of eager's peak: below it, that workspace would undo the savings


class PlannedGraph:
    def __init__(
        self,
        segment: Segment,
        program: Program,
        options: Options,
        share_keys: Mapping[str, str],
        ran_eagerly: Callable[[str], None],
        measure: bool = True,
    ) -> None:
        self.segment, self.program, self.options = segment, program, options
        self.ran_eagerly = ran_eagerly
        self.budget = Budget.parse(options.budget)
        if program.device.type == "cuda" and torch.cuda.get_allocator_backend() == "pluggable":
            measure = False  # such an allocator keeps no statistics
        self.costs = Costs(program.device, options.uses_triton(program.device), measure)
        self.policy = Policy(options.sharing, share_keys, saved_outside=not segment.whole)
        self.topology = Topology(program)
        self.pattern = self._likely_pattern()
        self._planners: dict[Pattern, Planner] = {}
        self._plans: dict[Pattern, Plan] = {}
        self._executables: dict[Plan, Executable] = {}
        self._rereaders: dict[tuple[Executable, Pattern], Executable] = {}
        self._eager: dict[Pattern, Footprint] = {}
        self._outputs_kept: bool | None = None  # through any backward so far

    def _likely_pattern(self) -> Pattern:
        """A scalar output is presumably the loss."""
        losses = [index for index, view in self.program.tangents.items() if not view.shape]
        if not losses or not self.segment.whole:
            return self.topology.pattern(self.topology.outputs)
        return self.topology.pattern([*losses, *self.topology.independent_of(losses)])

    @functools.cached_property
    def replay(self) -> Replay:
        return Replay(self.segment.joint.run_eagerly, self.program, self.segment.autocast)

    @property
    def eager(self) -> Footprint:
        if self.pattern not in self._eager:
            plain = self.segment.eager_program
            timeline = eager_timeline(plain, self.pattern)
            boundary = timeline.boundary
            saved = sum(
                life.size
                for life in timeline.lives
                if life.start < boundary < life.stop and not life.role
            )
            # An input that gets a gradient was made by an earlier graph, and is part of the step.
            made = (plain.inputs[r.position].storage for r in plain.receivers if r.is_input)
            saved += sum(s.nbytes for s in made if s in plain.eager_saves - plain.parameters)
            self._eager[self.pattern] = Footprint(timeline.peak, saved, gradient_bytes(plain))
        return self._eager[self.pattern]

    def _cublas_bytes(self) -> tuple[int, int]:
        """cuBLAS's workspaces in eager's peak, and in a plan's."""
        cuda = self.program.device.type == "cuda" and self.segment.whole and self.costs.measure
        in_eager = cuda and workspace.calls_cublas(self.segment.eager_program)
        if not (in_eager or (cuda and workspace.calls_cublas(self.program))):
            return 0, 0
        size = workspace.of_cublas(self.program.device, bool(self.program.tangents))
        if not in_eager:
            return 0, size
        # Where they would dwarf the model, no fraction could be met with them.
        return (size, size) if 8 * size <= self.eager.peak else (0, 0)

    def _new_planner(self, costs: Costs) -> Planner:
        in_eager, in_plan = self._cublas_bytes()
        fixed = in_plan + (_GRAPH_CUBLAS_BYTES if costs.graph_bytes else 0)
        problems = whole_step(self.program, self.pattern, costs, self.options.inplace)
        return Planner(problems, self.policy, self.eager.peak + in_eager, fixed)

    @property
    def planner(self) -> Planner:
        with planning:
            if self.pattern not in self._planners or self._planners[self.pattern].interrupted:
                self._planners[self.pattern] = self._new_planner(self.costs)
            return self._planners[self.pattern]

    @property
    def plan(self) -> Plan:
        """Until the budget is divided, one graph among several takes its smallest plan."""
        if self.pattern not in self._plans:
            # The search makes millions of small objects, and each sweep walks the whole fx graph.
            with planning, workspace.trials(), collector_paused():
                self.adopt(self._choose() if self.segment.whole else self.planner.smallest())
        return self._plans[self.pattern]

    def _choose(self) -> Plan:
        cuda = self.program.device.type == "cuda"
        host_bytes = self.options.host_bytes if cuda else 0
        limit = self.budget.limit(self.eager.peak + self._cublas_bytes()[0])
        # Trying out a call that cannot be in the plan would itself break the budget.
        costs = dataclasses.replace(self.costs, measure_below=limit or math.inf, _workspace={})
        plan = self._new_planner(costs).choose(self.budget, host_bytes)
        if limit is not None and plan.peak_bytes > limit:
            return self.planner.choose(self.budget, host_bytes)

        ops = [step.op for step in plan.schedule.steps]
        host_bound = costs.issuing_seconds(ops) > _HOST_BOUND * sum(map(costs.seconds, ops))
        smallest = limit is None and math.isinf(self.budget.slowdown)
        graphable = cuda and costs.triton and self.policy.sharing != "none" and not smallest
        if host_bound and graphable and self.eager.peak >= _WORTH_GRAPHS:
            costs = dataclasses.replace(costs, graph_bytes=max(12 << 20, plan.peak_bytes // 64))
            replayed = self._new_planner(costs).choose(self.budget, host_bytes)
            fits = replayed.peak_bytes <= (limit or plan.eager_peak_bytes)
            if fits and replayed.schedule.seconds < 1.02 * plan.schedule.seconds:
                return replayed
        return plan

    def adopt(self, plan: Plan) -> None:
        self._plans[self.pattern] = plan

    @property
    def plans(self) -> list[Plan]:
        plans = list(self._plans.values())
        return [plan.without_outputs for plan in plans] if self._outputs_kept is False else plans

    @property
    def executable(self) -> Executable:
        if (plan := self.plan) not in self._executables:
            with planning, collector_paused():
                self._executables[plan] = Executable(plan, self.pattern)
        return self._executables[plan]

    def rereading(self, forward: Executable, pattern: Pattern) -> Executable:
        with planning:
            if (forward, pattern) not in self._rereaders:
                saved = forward.code.saved
                problem = backward_only(self.program, pattern, forward.plan.problem, saved)
                # What forward saved stays as it is, so this is beside the budget: keep it small.
                planner = Planner(
                    iter([problem]), Policy("none", {}), forward.plan.eager_peak_bytes
                )
                plan = planner.within(forward.plan.peak_bytes) or planner.smallest()
                self._rereaders[forward, pattern] = Executable(plan, pattern, forward)
            return self._rereaders[forward, pattern]

    def saw(self, pattern: Pattern) -> None:
        self.pattern = pattern

    def saw_outputs(self, kept: bool) -> None:
        self._outputs_kept = self._outputs_kept or kept

    def __call__(self, inputs: Sequence[torch.Tensor], save: bool = True) -> list[torch.Tensor]:
        if not self.program.tangents:
            return self.executable.forward(inputs)[0]
        run = Run(self, self.executable, inputs)
        if not save:
            run.save_nothing()
        with torch.enable_grad():
            return connect(run, inputs, run.take_outputs())
