"""One training call's forward, and what it leaves for backward."""

import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from .. import compat
from ..ir import Pattern, Program, Values
from ..ir.strides import extent
from ..plan.plan import Plan
from .executable import Executable
from .plain import plain_execution
from .rerun import Recording, Rerun
from .stages import Topology
from .watch import Watch

# Given a receiver and its gradient, returns what autograd is to get.
PassedOn = Callable[[int, torch.Tensor | None], torch.Tensor | None]


class Owner(Protocol):
    """What a call needs from the graph that it is a call of."""

    program: Program
    topology: Topology
    rerun: Rerun
    job: "Job | None"

    def rereading(self, forward: Executable, pattern: Pattern, values: Values) -> Executable: ...
    def saw(self, pattern: Pattern) -> None: ...
    def saw_outputs(self, kept: bool) -> None: ...
    def ran_eagerly(self, reason: str) -> None: ...


class Job(Protocol):
    """What a call tells a cap on memory."""

    def waits(self, forward: "Forward") -> None: ...
    def expect(self, peak_bytes: int, plan: Plan) -> None: ...
    def backward_starts(self, forward: "Forward") -> PassedOn | None: ...


class Left(NamedTuple):
    given: list[torch.Tensor]  # the inputs, or copies of small ones
    outside: list[torch.Tensor]  # what is saved outside the arena
    arena: Any
    watch: Watch
    # Outputs that share memory without autograd's knowledge, each with its version.
    aliases: list[tuple[torch.Tensor, int]]


class Forward:
    """It lives as long as the autograd nodes of its outputs."""

    def __init__(
        self, owner: Owner, executable: Executable, inputs: Sequence[torch.Tensor], values: Values
    ) -> None:
        self.owner, self.executable, self.values = owner, executable, values
        self.stage_nodes: dict[int, weakref.ref[Any]] = {}
        self.exit_nodes: dict[int, weakref.ref[Any]] = {}
        self.watchers: dict[int, Callable[[], bool]] = {}  # by feature: is its gradient wanted?
        self.spent: set[int] = set()  # stages that ran without `retain_graph`

        self.recording: Recording | None = owner.rerun.record(inputs, values)
        self.outputs, outside, arena = executable.forward(inputs, values)
        self.left: Left | None = self._left(inputs, outside, arena)
        if owner.job is not None:
            owner.job.waits(self)
        share = executable.plan.outputs_share
        # Those that matter to the peak; a loss is always kept.
        self.large_outputs = weakref.WeakSet(
            t.untyped_storage() for t in self.outputs if 0 < share < 100 * t.nbytes
        )
        for each in executable.deferred:
            self.outputs[each.deferral.output] = each.unread(self.outputs, values)

    def _left(self, inputs: Sequence[torch.Tensor], outside: list[Any], arena: Any) -> Left:
        executable, program, given = self.executable, self.owner.program, list(inputs)
        watched = {view.storage: self.outputs[index] for index, view in executable.saved_outputs}
        watched.update({storage: inputs[index] for storage, index in executable.watched})
        with plain_execution(executable.device):
            copies = _copies([inputs[index] for index in executable.snapshots])
            watch = Watch(executable.plan, executable.fingerprinter, watched)
        for index, copy in zip(executable.snapshots, copies):
            given[index] = copy
        homes = [program.outputs[index].storage for index in program.tangents]
        aliases = [
            (self.outputs[index], compat.tensors.version(self.outputs[index]))
            for index, home in zip(program.tangents, homes)
            if homes.count(home) > 1 or home in executable.positions
        ]
        return Left(given, outside, arena, watch, aliases)

    def keep_old_values(self, changing: Collection[torch.UntypedStorage]) -> None:
        """Copy the inputs in that memory from which backward recomputes what eager would save."""
        if (left := self.left) is None:
            return
        executable, program = self.executable, self.owner.program
        for storage in executable.reads.recomputing - program.eager_saves - left.watch.copied:
            index = executable.positions.get(storage)
            if index is not None and left.given[index].untyped_storage() in changing:
                with plain_execution(executable.device):
                    (left.given[index],) = _copies([left.given[index]])
                left.watch.follow_copy(storage, left.given[index])

    def take_outputs(self) -> list[torch.Tensor]:
        outputs, self.outputs = self.outputs, []
        return outputs

    def save_nothing(self) -> None:
        """For a call that should have no backward. If it has one after all, that reruns forward."""
        self.left = None

    def release(self) -> None:
        self.recording = self.left = None


def _copies(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """With the same strides; in one launch for the usual, dense floats."""
    usual = [t for t in tensors if t.is_floating_point() and t.is_contiguous()]
    fast = dict(zip(map(id, usual), compat.tensors.copy_all(usual))) if usual else {}

    def copy(t: torch.Tensor) -> torch.Tensor:
        span = extent(t.shape, t.stride())
        return t.as_strided((span,), (1,)).clone().as_strided(t.shape, t.stride())

    return [fast[id(t)] if id(t) in fast else copy(t) for t in tensors]
