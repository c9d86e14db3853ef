"""One training call, from its forward until its autograd graph dies.

Each backward is a pass over the tangents that have arrived. The usual pass is the one that forward
was planned with: it overwrites and frees what forward saved. Any other (a retained graph, one of
two independent heads, a partial backward) has a plan of its own that only reads it.
"""

import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch

from .. import compat
from ..ir import Pattern, Program
from ..strides import extent
from .executable import Executable, plain_execution
from .replay import Recording, Replay
from .stages import Topology
from .watch import Reads, Watch


class Graph(Protocol):
    """What a run needs from the graph that it is a call of."""

    program: Program
    topology: Topology

    @property
    def replay(self) -> Replay: ...

    def rereading(self, forward: Executable, pattern: Pattern) -> Executable: ...

    def saw(self, pattern: Pattern) -> None: ...

    def saw_outputs(self, kept: bool) -> None: ...

    def ran_eagerly(self, reason: str) -> None: ...


class _Pass:
    def __init__(
        self,
        steps: Iterator[Any],
        executable: Executable,
        tangents: dict[int, Any],
        awaited: frozenset[int],
        watch: Watch | None,
    ) -> None:
        """With a `watch`, each stage checks what it reads."""
        self.steps, self.tangents, self.awaited, self.watch = steps, tangents, set(awaited), watch
        self.owed = dict(executable.deliveries)  # in their order

    def reads_for(self, receivers: set[int]) -> Reads:
        count = max(at for at, receiver in enumerate(self.owed, 1) if receiver in receivers)
        return Reads.union(itertools.islice(self.owed.values(), count))


class Run:
    def __init__(
        self, graph: Graph, executable: Executable, inputs: Sequence[torch.Tensor]
    ) -> None:
        self.graph, self.executable = graph, executable
        self.token = torch.empty(0, device=executable.device)
        self.stage_nodes: dict[int, weakref.ref[Any]] = {}
        self.exit_nodes: dict[int, weakref.ref[Any]] = {}
        self.lock = threading.RLock()
        self.task: int | None = None
        self.started = False
        self.fresh: dict[int, torch.Tensor] = {}
        self.arrived: set[int] = set()
        self.passes: list[_Pass] = []
        self.ready: dict[int, torch.Tensor] = {}
        self.watchers: dict[int, Callable[[], bool]] = {}  # by feature: is its gradient wanted?
        self.bypassed: set[int] = set()
        self.spent: set[int] = set()  # stages that ran without `retain_graph`

        self.recording: Recording | None = graph.replay.record(inputs)
        self.given = list(inputs)
        self.outputs, self.outside, self.arena = executable.forward(inputs)
        program = graph.program
        watched = {view.storage: self.outputs[index] for index, view in executable.saved_outputs}
        watched.update(zip(executable.positions, inputs))
        with plain_execution(executable.device):
            copies = _copies([inputs[index] for index in executable.snapshots])
            self.watch: Watch | None = Watch(executable.watcher, watched)
        for index, copy in zip(executable.snapshots, copies):
            self.given[index] = copy
        self.comparisons: list[Callable[[], None]] = []  # to finish before a gradient is given out
        # Autograd does not know that these share memory, so it would not pass a change in place on.
        homes = [program.outputs[index].storage for index in program.tangents]
        self.aliases = [
            (self.outputs[index], compat.tensors.version(self.outputs[index]))
            for index, home in zip(program.tangents, homes)
            if homes.count(home) > 1 or home in executable.positions
        ]
        self.replays = False
        share = executable.plan.outputs_share
        # Those that matter to the peak; a loss is always kept.
        self.large_outputs = weakref.WeakSet(
            t.untyped_storage() for t in self.outputs if 0 < share < 100 * t.nbytes
        )

    def take_outputs(self) -> list[torch.Tensor]:
        outputs, self.outputs = self.outputs, []
        return outputs

    def release(self) -> None:
        self.recording, self.given, self.outside, self.arena, self.watch = None, [], [], None, None
        self.aliases = []

    def save_nothing(self) -> None:
        """For a call that should have no backward. If it has one after all, that replays."""
        recording = self.recording
        self.release()
        self.recording, self.replays = recording, True

    def _enter_task(self) -> None:
        if self.task != (task := compat.autograd.backward_id()):
            self._leave_task()  # an exception may have cut the last backward short
            self.task = task
            leave = weakref.WeakMethod(self._leave_task)
            compat.autograd.after_backward(lambda: (leave() or _nothing)())

    def _leave_task(self) -> None:
        self.task, self.fresh, self.arrived, self.passes, self.ready = None, {}, set(), [], {}
        self.bypassed, self.started, self.comparisons = set(), False, []

    def arrive(self, output: int, tangent: torch.Tensor | None) -> None:
        with self.lock:
            self._enter_task()
            self.arrived.add(output)
            if tangent is None:
                return
            waiting = next((each for each in self.passes if output in each.awaited), None)
            if waiting is not None:
                waiting.awaited.remove(output)
            (self.fresh if waiting is None else waiting.tangents)[output] = tangent

    @compat.dynamo.disable  # a backward inside an optimized forward must not be traced
    def gradients(self, number: int) -> list[torch.Tensor | None]:
        with self.lock:
            self._enter_task()
            receivers, _, feature = self.graph.topology.stages[number]
            if feature is not None and self._can_bypass(feature):
                self.bypassed.add(feature)  # autograd now hands us the caller's part, if any
            elif self.fresh:
                self._start()
            for each in self.passes:
                self._advance(each, receivers)
            while self.comparisons:
                self.comparisons.pop()()
            running, self.passes = self.passes, [each for each in self.passes if each.owed]
            if running and not self.passes and self.executable.plan.outputs_share:
                self.graph.saw_outputs(bool(self.large_outputs))
            if not compat.autograd.keeps_graph():
                self.spent.add(number)
                if len(self.spent) == len(self.graph.topology.stages):
                    self.release()
            return [self.ready.pop(receiver, None) for receiver in receivers]

    def _can_bypass(self, feature: int) -> bool:
        plain = compat.autograd.accumulates_everywhere() and not _reason_to_replay(
            self.fresh.values()
        )
        plain = plain and not self.replays
        return bool(self.fresh) and plain and not self.started and not self.watchers[feature]()

    def _advance(self, current: _Pass, receivers: Sequence[int]) -> None:
        wanted = current.owed.keys() & receivers
        with plain_execution(self.executable.device):
            if wanted and current.watch is not None:
                self.comparisons.append(current.watch.check(current.reads_for(wanted)))
            while wanted:
                delivery = next(current.steps)
                assert delivery is not None, "a stage ran before a gradient that it depends on"
                self._collect(*delivery)
                del current.owed[delivery[0]]
                wanted.discard(delivery[0])
            if not current.owed:  # what is left can only be collectives
                next(current.steps, None)

    def _collect(self, receiver: int, gradient: torch.Tensor) -> None:
        self.ready[receiver] = (
            self.ready[receiver] + gradient if receiver in self.ready else gradient
        )

    def _start(self) -> None:
        tangents, self.fresh, self.started = self.fresh, {}, True
        bypassed, self.bypassed = frozenset(self.bypassed), set()
        if self.recording is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, after its saved tensors were "
                "freed. Specify retain_graph=True in the earlier call of backward()."
            )
        if any(compat.tensors.version(tensor) != version for tensor, version in self.aliases):
            raise RuntimeError(
                "An optimized model returned views of one tensor, and one of them has been "
                "modified by an inplace operation. Clone it before changing it."
            )
        reason = _reason_to_replay(tangents.values())
        if reason and not self.replays:
            self.graph.ran_eagerly(f"backward with {reason} replays the forward")
        if reason or self.replays:
            for receiver, gradient in self.graph.replay.gradients(self.recording, tangents):
                self._collect(receiver, gradient)
            if self.watch is not None:
                with plain_execution(self.executable.device):
                    self.comparisons.append(self.watch.compare(self.watch.steady))
            return

        topology, executable = self.graph.topology, self.executable
        complete = all(_will_run(self.stage_nodes[n]) for n in topology.reached(tangents))
        # Autograd hands a feature's gradient back once, summed, so only one pass may wait for it.
        goes_on = complete and not self.passes
        reached = topology.closure(tangents) if goes_on else frozenset(tangents)
        pattern = Pattern(reached - bypassed | frozenset(tangents), bypassed)
        # The caller's part of a bypassed feature is late if another device's thread computes it.
        late = (topology.outputs - reached | bypassed) - self.arrived
        to_come = any(_will_run(self.exit_nodes[output]) for output in late)
        final = complete and not (self.passes or compat.autograd.keeps_graph() or to_come)
        final = final and not topology.independent_of(reached)
        if final and pattern == executable.pattern:
            steps = executable.code.backward(self.given, self.outside, self.arena, tangents)
        else:
            given = [*self.given, *executable.saved_tensors(self.outside, self.arena)]
            executable = self.graph.rereading(executable, pattern)
            steps = executable.code.backward(given, [], None, tangents)
        watch, awaited = self.watch, pattern.present - tangents.keys()
        assert watch is not None
        # Without hooks no code of the user's runs between the stages, so one check serves all.
        hooked = any(map(compat.autograd.has_gradient_hooks, self.recording.inputs))
        if not (hooked or any(watched() for watched in self.watchers.values())):
            with plain_execution(executable.device):
                self.comparisons.append(watch.check(executable.reads))
            watch = None  # it holds on to the outputs
        self.passes.append(_Pass(steps, executable, tangents, awaited, watch))
        if final:
            self.graph.saw(pattern)
            self.release()


def _nothing() -> None:
    pass


def _reason_to_replay(tangents: Iterable[torch.Tensor]) -> str | None:
    if torch.is_grad_enabled():
        return "create_graph=True"
    return None if all(map(compat.tensors.is_plain, tangents)) else "a batched or sparse gradient"


def _will_run(node: weakref.ref[Any]) -> bool:
    return (alive := node()) is not None and compat.autograd.will_execute(alive)


def _copies(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """With the same strides; in one launch for the usual, dense floats."""
    usual = [t for t in tensors if t.is_floating_point() and t.is_contiguous()]
    fast = dict(zip(map(id, usual), compat.tensors.copy_all(usual, 1))) if usual else {}

    def copy(t: torch.Tensor) -> torch.Tensor:
        span = extent(t.shape, t.stride())
        return t.as_strided((span,), (1,)).clone().as_strided(t.shape, t.stride())

    return [fast[id(t)] if id(t) in fast else copy(t) for t in tensors]
