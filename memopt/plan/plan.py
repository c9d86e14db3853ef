"""A plan: a schedule, and where its tensors live."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from ..ir import Buffer, Form, Schedule, Storage
from ..sizes import format_bytes
from ..terminal import printable
from .problem import Problem


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """`peak_bytes`, `eager_peak_bytes` and `buffers` are public; `print(plan)` shows every step."""

    peak_bytes: int
    eager_peak_bytes: int
    buffers: tuple[Buffer, ...]
    arena_bytes: int
    outside_bytes: int  # the most that is ever beside the arena
    problem: Problem
    schedule: Schedule
    snapshots: tuple[Storage, ...]  # inputs that backward reads from a copy
    pool_bytes: int = 0  # held for the temporaries of CUDA graphs
    outputs_share: int = 0  # of the peak: what goes if the caller drops the outputs before backward
    blocks: tuple[int, ...] = ()  # that the allocator starts with, for all that is beside the arena
    waste_bytes: int = 0  # reserved, beyond the most that is allocated

    @functools.cached_property
    def without_outputs(self) -> "Plan":
        """The same plan, with the peak of a caller who keeps only the loss."""
        if not self.outputs_share:
            return self
        return replace(self, peak_bytes=self.peak_bytes - self.outputs_share, outputs_share=0)

    @functools.cached_property
    def live_bytes(self) -> np.ndarray:
        """At each step: tensors and workspace, without the arena's unused space."""
        steps = self.schedule.steps
        changes = np.zeros(len(steps) + 1, dtype=np.int64)
        for tensor in self.schedule.tensors:
            if tensor.storage.device == self.schedule.program.device:
                changes[tensor.start] += tensor.storage.nbytes
                changes[tensor.stop] -= tensor.storage.nbytes
        return np.cumsum(changes[:-1]) + [step.workspace for step in steps]

    @property
    def culprit(self) -> str:
        """The step with the most memory in use."""
        op = self.schedule.steps[int(self.live_bytes.argmax())].op
        where = f"module '{op.origin.path}' ({op.origin.kind})" if op.origin.kind else "the model"
        return printable(f"{op.name} in {where}")

    def __repr__(self) -> str:
        steps = self.schedule.steps
        return (
            f"<{'training' if self.schedule.program.tangents else 'inference'} plan: "
            f"peak {format_bytes(self.peak_bytes)} (eager {format_bytes(self.eager_peak_bytes)}), "
            f"arena {format_bytes(self.arena_bytes)} in {len(self.buffers)} buffers, "
            f"{len(steps)} steps, {sum(step.recomputed for step in steps)} recomputed>"
        )

    def __str__(self) -> str:
        homes = {tensor: buffer for buffer in self.buffers for tensor in buffer.tenants}
        lines, peak = [repr(self)], int(self.live_bytes.argmax())
        for now, step in enumerate(self.schedule.steps):
            if step.op.form is Form.DELIVERS:
                continue
            notes = ["recomputed"] * step.recomputed + ["PEAK"] * (now == peak)
            for tensor in step.writes.values():
                if tensor.storage.nbytes >= max(s.nbytes for s in step.writes) / 8:
                    home = homes[tensor].key if tensor in homes else "outside"
                    home = "in place" if tensor.overwrites else home
                    notes.append(f"{format_bytes(tensor.storage.nbytes)} {home}")
            live = format_bytes(self.live_bytes[now])
            lines.append(
                f"{now:5} {live:>11}  {step.op.origin.path:28} {step.op.name}: {', '.join(notes)}"
            )
        return "\n".join(map(printable, lines))
