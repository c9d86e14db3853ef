"""A verified plan, ready to run."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .. import torch_internals as internals
from ..ir import Form, Pattern, View
from ..plan.plan import Plan
from ..plan.verify import verify
from ..streams import on_device
from . import codegen


@contextlib.contextmanager
def plain_execution(device: torch.device) -> Iterator[None]:
    """Casts and gradients are in the plan already, so neither autocast nor autograd may add any."""
    with on_device(device), internals.without_autocast(), internals.without_autograd():
        yield


class Executable:
    def __init__(self, plan: Plan, pattern: Pattern, saved: Sequence[View] = ()) -> None:
        """`saved` describes what a backward by itself is given after the inputs."""
        verify(plan)
        program = plan.problem.program
        self.plan, self.pattern, self.device = plan, pattern, program.device
        self.delivers = frozenset(op.body for op in program.ops if op.form is Form.DELIVERS)
        self.code = codegen.generate(plan, [*program.inputs, *saved])
        positions = {view.storage: index for index, view in enumerate(program.inputs)}
        self.snapshots = [positions[s] for s in plan.snapshots if s not in self.code.saved]
        self.mutated = [
            positions[s.replaces] for op in program.ops for s in op.writes if s.replaces
        ]

    def forward(self, inputs: Sequence[torch.Tensor]) -> tuple[list[Any], list[Any], Any]:
        """The outputs, what is saved outside the arena, and the arena if more is saved there."""
        with plain_execution(self.device):
            result = self.code.forward(inputs)
        written = [inputs[index] for index in self.mutated]
        torch.autograd.graph.increment_version([t for t in written if not t.is_inference()])
        return result

    def saved_tensors(self, outside: list[Any], arena: torch.Tensor) -> list[torch.Tensor]:
        """One tensor for each of `code.saved`."""
        return [
            arena[offset : offset + holds.storage.nbytes].view(holds.dtype)
            if slot is None
            else outside[slot]
            for holds, slot, offset in self.code.saved.values()
        ]
