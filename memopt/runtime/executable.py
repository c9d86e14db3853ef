"""A verified plan, ready to run."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from ..host import blocks
from ..ir import Pattern, Values
from ..ir.formulas import formula
from ..plan.plan import Plan
from ..plan.resize import Fit, Resizer
from ..plan.verify import verify
from . import codegen
from .deferred import Deferred
from .fingerprints import Fingerprinter
from .instructions import Stacked
from .plain import plain_execution
from .watch import Reads, reads_by_delivery

_REMEMBERED = 64  # sizes
_Result = TypeVar("_Result")


class Executable:
    def __init__(self, plan: Plan, pattern: Pattern, forward: "Executable | None" = None) -> None:
        """A backward by itself is given, after the inputs, what its `forward` saved."""
        verify(plan)
        program = plan.schedule.program
        program.symbols.guards.update(dict.fromkeys(program.guards))
        if plan.schedule.fetches:
            blocks.keep_idle_for(self)
        self.plan, self.pattern, self.device = plan, pattern, program.device
        saved = [each.holds for each in forward.code.saved.values()] if forward else []
        outputs = (forward.plan if forward else plan).schedule.program.outputs
        self.deliveries = reads_by_delivery(plan, outputs)
        self.reads = Reads.union(self.deliveries.values())
        self.code: codegen.Code = codegen.generate(plan, [*program.inputs, *saved])
        self.positions = {view.storage: index for index, view in enumerate(program.inputs)}
        self.snapshots = [self.positions[s] for s in plan.snapshots if s not in self.code.saved]
        self.mutated = [self.positions[storage] for storage in program.mutated]
        # Backward never reads what forward changes, and each fetch checks its own weight.
        unwatched = program.mutated | program.streamed
        self.watched = [each for each in self.positions.items() if each[0] not in unwatched]
        numbered = list(enumerate(program.outputs))
        self.saved_outputs = [(at, v) for at, v in numbered if v.storage in self.code.saved]
        views = tuple((at, v) for at, v in numbered if v.storage in self.positions)
        self._views_of_inputs = formula(program.symbols, views)
        sizes = tuple(each.holds.storage.size for each in self.code.saved.values())
        self._saved_sizes = formula(program.symbols, sizes)
        self.fit = _remembering(Resizer(plan)) if program.symbolic else None
        self.deferred = [Deferred(each, program.symbols) for each in program.deferred]
        self.saved_bytes = plan.saved_bytes()
        self._table = _remembering(self.code.table)
        watched = [*(view for _, view in self.saved_outputs), *program.inputs]
        self.fingerprinter = Fingerprinter(watched, self.device, plan.triton)

    def sized(self, values: Values) -> tuple[list[Any], Fit] | None:
        """What the code needs to know of a call's sizes."""
        return (self._table(values), self.fit(values)) if self.fit else None

    def forward(
        self, inputs: Sequence[torch.Tensor], values: Values
    ) -> tuple[list[Any], list[Any], Any]:
        """The outputs, what is saved outside the arena, and the arena if more is saved there."""
        with plain_execution(self.device):
            result = self.code.forward(inputs, self.sized(values))
        for index, view in self._views_of_inputs(values):  # made here, to share their versions
            given = inputs[self.positions[view.storage]].detach()
            offset = given.storage_offset() + view.offset
            result[0][index] = given.as_strided(view.shape, view.strides, offset)
        return result

    def saved_tensors(
        self, outside: list[Any], arena: torch.Tensor, values: Values
    ) -> list[torch.Tensor]:
        """One tensor for each of `code.saved`."""
        offsets, tensors = self.fit(values).offsets if self.fit else [], []
        for (holds, slot, at), size in zip(self.code.saved.values(), self._saved_sizes(values)):
            start = offsets[at.buffer] if isinstance(at, Stacked) else at
            tensors.append(
                arena[start : start + size].view(holds.dtype) if slot is None else outside[slot]
            )
        return tensors


def _remembering(function: Callable[[Values], _Result]) -> Callable[[Values], _Result]:
    return functools.lru_cache(_REMEMBERED)(function)
