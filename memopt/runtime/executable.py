"""A verified plan, ready to run."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .. import compat
from ..ir import Pattern
from ..plan.plan import Plan
from ..plan.verify import verify
from ..streams import on_device
from . import codegen
from .fingerprints import Fingerprinter
from .watch import Reads, reads_by_delivery


@contextlib.contextmanager
def plain_execution(device: torch.device) -> Iterator[None]:
    """Casts and gradients are in the plan already, so neither autocast nor autograd may add any."""
    with on_device(device), compat.autograd.without_autocast(), compat.autograd.without_autograd():
        yield


class Executable:
    def __init__(self, plan: Plan, pattern: Pattern, forward: "Executable | None" = None) -> None:
        """A backward by itself is given, after the inputs, what its `forward` saved."""
        verify(plan)
        program = plan.schedule.program
        self.plan, self.pattern, self.device = plan, pattern, program.device
        saved = [each.holds for each in forward.code.saved.values()] if forward else []
        outputs = (forward.plan if forward else plan).schedule.program.outputs
        self.deliveries = reads_by_delivery(plan, outputs)
        self.reads = Reads.union(self.deliveries.values())
        self.code: codegen.Code = codegen.generate(plan, [*program.inputs, *saved])
        self.positions = {view.storage: index for index, view in enumerate(program.inputs)}
        self.snapshots = [self.positions[s] for s in plan.snapshots if s not in self.code.saved]
        self.mutated = [self.positions[storage] for storage in program.mutated]
        numbered = list(enumerate(program.outputs))
        self.saved_outputs = [(at, v) for at, v in numbered if v.storage in self.code.saved]
        self.views_of_inputs = [(at, v) for at, v in numbered if v.storage in self.positions]
        watched = [*(view for _, view in self.saved_outputs), *program.inputs]
        self.fingerprinter = Fingerprinter(watched, self.device, plan.triton)

    def forward(self, inputs: Sequence[torch.Tensor]) -> tuple[list[Any], list[Any], Any]:
        """The outputs, what is saved outside the arena, and the arena if more is saved there."""
        with plain_execution(self.device):
            result = self.code.forward(inputs)
        for index, view in self.views_of_inputs:  # made here, to share their versions
            given = inputs[self.positions[view.storage]].detach()
            offset = given.storage_offset() + view.offset
            result[0][index] = given.as_strided(view.shape, view.strides, offset)
        return result

    def saved_tensors(self, outside: list[Any], arena: torch.Tensor) -> list[torch.Tensor]:
        """One tensor for each of `code.saved`."""
        return [
            arena[offset : offset + holds.storage.nbytes].view(holds.dtype)
            if slot is None
            else outside[slot]
            for holds, slot, offset in self.code.saved.values()
        ]
