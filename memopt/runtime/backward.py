"""One backward through one training call.

It makes passes over the tangents as they arrive. The usual pass is the one that forward was planned
with: it overwrites and frees what forward saved. Any other (with `retain_graph`, for one of two
independent heads, a partial one) has a plan of its own that only reads it.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from .. import compat
from ..ir import Pattern
from .executable import Executable
from .forward import Forward, Left
from .plain import plain_execution
from .rerun import Recording
from .watch import Comparison, Reads, Watch

_recent_backwards = deque[int](maxlen=16)  # by autograd's number for them


class _Pass:
    def __init__(
        self,
        code: Iterator[Any],
        executable: Executable,
        tangents: dict[int, Any],
        awaited: frozenset[int],
        watch: Watch | None,
    ) -> None:
        """With a `watch`, each stage checks what it reads."""
        self.code, self.tangents, self.awaited, self.watch = code, tangents, set(awaited), watch
        self.owed = dict(executable.deliveries)  # in their order

    def reads_for(self, receivers: set[int]) -> Reads:
        count = max(at for at, receiver in enumerate(self.owed, 1) if receiver in receivers)
        return Reads.union(itertools.islice(self.owed.values(), count))


class Backward:
    def __init__(self, forward: Forward) -> None:
        self.forward, self.topology = forward, forward.owner.topology
        self.device = forward.executable.device
        self.passed_on = job.backward_starts(forward) if (job := forward.owner.job) else None
        self.started = False
        self.ran: set[int] = set()  # stages
        self.is_first = (number := compat.autograd.backward_id()) not in _recent_backwards
        _recent_backwards.append(number)
        self.may_work_ahead = False  # of the stage that autograd has reached
        self.fresh: dict[int, torch.Tensor] = {}  # tangents that no pass has taken yet
        self.arrived: set[int] = set()
        self.bypassed: set[int] = set()
        self.passes: list[_Pass] = []
        self.ready: dict[int, torch.Tensor] = {}  # gradients, by receiver
        self.comparisons: list[Comparison] = []  # to finish before a gradient is given out

    def arrive(self, output: int, tangent: torch.Tensor | None) -> None:
        self.arrived.add(output)
        if tangent is None:
            return
        waiting = next((each for each in self.passes if output in each.awaited), None)
        if waiting is not None:
            waiting.awaited.remove(output)
        (self.fresh if waiting is None else waiting.tangents)[output] = tangent

    def gradients(self, stage: int) -> list[torch.Tensor | None]:
        forward, (receivers, _, feature) = self.forward, self.topology.stages[stage]
        if feature is not None and self._can_bypass(feature):
            self.bypassed.add(feature)  # autograd now hands us the caller's part, if any
        elif self.fresh:
            self._start()
        for each in self.passes:
            self._advance(each, receivers)
        while self.comparisons:
            self._finish(self.comparisons.pop())
        running, self.passes = self.passes, [each for each in self.passes if each.owed]
        if running and not self.passes and forward.executable.plan.outputs_share:
            forward.owner.saw_outputs(bool(forward.large_outputs))
        self.ran.add(stage)
        if forward.owner.job is not None and self.passes and not self._has_stages_to_come():
            self.passes = []  # partial ones, whose memory the next call's backward may need
        if not compat.autograd.keeps_graph():
            forward.spent.add(stage)
            if len(forward.spent) == len(self.topology.stages):
                forward.release()
        found = [self.ready.pop(receiver, None) for receiver in receivers]
        return list(map(self.passed_on, receivers, found)) if self.passed_on else found

    def _has_stages_to_come(self) -> bool:
        nodes = self.forward.stage_nodes
        return any(will_run(nodes[number]) for number in reversed(nodes) if number not in self.ran)

    def _can_bypass(self, feature: int) -> bool:
        plain = compat.autograd.accumulates_everywhere() and not _reason_to_rerun(
            self.fresh.values()
        )
        planned = plain and self.forward.left is not None
        return (
            bool(self.fresh) and planned and not (self.started or self.forward.watchers[feature]())
        )

    def _advance(self, current: _Pass, receivers: Sequence[int]) -> None:
        wanted = current.owed.keys() & receivers
        if current.owed and not wanted:  # as after working ahead
            return
        with plain_execution(self.device):
            if wanted and current.watch is not None:
                self.comparisons.append(current.watch.check(current.reads_for(wanted)))
            while wanted:
                delivery = next(current.code)
                assert delivery is not None, "a stage ran before a gradient that it depends on"
                self._collect(*delivery)
                del current.owed[delivery[0]]
                wanted.discard(delivery[0])
            if not current.owed:  # what is left can only be collectives
                next(current.code, None)

    def _finish(self, comparison: Comparison) -> None:
        """Where weights stream it waits until the end, as theirs does. The link would run dry."""
        if self.forward.owner.program.streamed:
            compat.autograd.after_backward(comparison.finish)
            return
        self._work_ahead(comparison)
        comparison.finish()

    def _work_ahead(self, comparison: Comparison) -> None:
        """Queue later stages until it is ready. To wait instead would let the device run dry."""
        for current in self.passes if self.may_work_ahead and not comparison.is_ready() else ():
            with plain_execution(self.device):
                while len(current.owed) > 1 and not comparison.is_ready():
                    if (delivery := next(current.code)) is None:  # it needs a tangent first
                        break
                    self._collect(*delivery)
                    del current.owed[delivery[0]]

    def _can_hold_gradients(self, inputs: Iterable[torch.Tensor]) -> bool:
        """Not if autograd would add them to others and free them, or send them elsewhere.

        Ranks must also keep their collectives in one order.
        """
        leave = self.forward.owner.job is not None or compat.callers.is_distributed()
        return self.is_first and not leave and all(x.grad is None for x in inputs if x.is_leaf)

    def _collect(self, receiver: int, gradient: torch.Tensor) -> None:
        if receiver in self.ready:
            gradient = self.ready[receiver] + gradient
        self.ready[receiver] = gradient

    def _start(self) -> None:
        tangents, self.fresh, self.started = self.fresh, {}, True
        bypassed, self.bypassed = frozenset(self.bypassed), set()
        recording, left = self.forward.recording, self.forward.left
        if recording is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, after its saved tensors were "
                "freed. Specify retain_graph=True in the earlier call of backward()."
            )
        if left and any(compat.tensors.version(each) != version for each, version in left.aliases):
            raise RuntimeError(
                "An optimized model returned views of one tensor, and one of them has been "
                "modified by an inplace operation. Clone it before changing it."
            )
        reason = _reason_to_rerun(tangents.values())
        if left and not reason:
            self.passes.append(self._planned_pass(recording, left, tangents, bypassed))
            return
        if left:
            self.forward.owner.ran_eagerly(f"backward with {reason} runs the forward again")
        for receiver, gradient in self.forward.owner.rerun.gradients(recording, tangents):
            self._collect(receiver, gradient)
        if left:
            with plain_execution(self.device):
                self.comparisons.append(left.watch.compare_all())

    def _pattern(self, tangents: frozenset[int], bypassed: frozenset[int]) -> tuple[Pattern, bool]:
        """Which outputs this pass serves, and whether it is the last to read what is saved."""
        topology, forward = self.topology, self.forward
        complete = all(will_run(forward.stage_nodes[n]) for n in topology.reached(tangents))
        # Autograd hands a feature's gradient back once, summed, so only one pass may wait for it.
        reached = topology.closure(tangents) if complete and not self.passes else tangents
        # The caller's part of a bypassed feature is late if another device's thread computes it.
        late = (topology.outputs - reached | bypassed) - self.arrived
        to_come = any(will_run(forward.exit_nodes[output]) for output in late)
        last = complete and not (self.passes or compat.autograd.keeps_graph() or to_come)
        last = last and not topology.independent_of(reached)
        return Pattern(reached - bypassed | tangents, bypassed), last

    def _planned_pass(
        self, recording: Recording, left: Left, tangents: dict[int, Any], bypassed: frozenset[int]
    ) -> _Pass:
        forward, executable = self.forward, self.forward.executable
        pattern, last = self._pattern(frozenset(tangents), bypassed)
        if last and pattern == executable.pattern:
            given, outside, arena = left.given, left.outside, left.arena
        else:
            saved = executable.saved_tensors(left.outside, left.arena, forward.values)
            given, outside, arena = [*left.given, *saved], [], None
            executable = forward.owner.rereading(executable, pattern, forward.values)
            if forward.owner.job is not None:
                forward.owner.job.expect(executable.plan.peak_bytes, executable.plan)
        sized = executable.sized(forward.values)
        code = executable.code.backward(given, sized, outside, arena, tangents)
        # Without hooks no code of the user's runs between the stages, so one check serves all.
        hooked = compat.autograd.any_has_gradient_hooks(recording.inputs)
        hooked = hooked or any(watched() for watched in forward.watchers.values())
        if not hooked:
            with plain_execution(self.device):
                self.comparisons.append(left.watch.check(executable.reads))
        if last:
            self.may_work_ahead = not hooked and self._can_hold_gradients(recording.inputs)
            forward.owner.saw(pattern)
            forward.release()
        awaited = pattern.present - tangents.keys()
        return _Pass(code, executable, tangents, awaited, left.watch if hooked else None)


def _reason_to_rerun(tangents: Iterable[torch.Tensor]) -> str | None:
    if torch.is_grad_enabled():
        return "create_graph=True"
    return None if all(map(compat.tensors.is_plain, tangents)) else "a batched or sparse gradient"


def will_run(node: weakref.ref[Any]) -> bool:
    return (alive := node()) is not None and compat.autograd.will_execute(alive)
