"""A plan: a schedule, and where its tensors live. It is plain data."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ..ir import Buffer, Form, Lifetime, Schedule, Storage, live_bytes
from ..sizes import format_bytes, format_needed
from ..terminal import printable


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """`peak_bytes`, `eager_peak_bytes` and `buffers` are public; `print(plan)` shows the rest."""

    peak_bytes: int
    eager_peak_bytes: int
    buffers: tuple[Buffer, ...]
    schedule: Schedule
    arena_bytes: int
    outside_bytes: int  # the most that is ever beside the arena
    snapshots: Mapping[Storage, int]  # inputs that backward reads from a copy, and the copy's size
    stretches: tuple[range, ...]  # of instructions, to be replayed as CUDA graphs
    pool_bytes: int  # held for those stretches' temporaries
    outputs_share: int  # of the peak: what goes if the caller drops the outputs before backward
    blocks: tuple[int, ...]  # that the allocator starts with, for all that is beside the arena
    waste_bytes: int  # reserved, beyond the most that is allocated
    triton: bool
    alignment: int
    order: tuple[tuple[int, int], ...]  # with symbolic sizes: pairs of a lower and an upper buffer
    loans: Mapping[int, tuple[range, ...]]  # by instruction: the arena's bytes that it allocates in

    def without_outputs(self) -> "Plan":
        """The same plan, with the peak of a caller who keeps only the loss."""
        return replace(self, peak_bytes=self.peak_bytes - self.outputs_share, outputs_share=0)

    @functools.cached_property
    def housed(self) -> frozenset[Lifetime]:
        """Those in the arena."""
        return frozenset(life for buffer in self.buffers for life in buffer.tenants)

    @functools.cached_property
    def largest_outside_bytes(self) -> int:
        """Of one tensor that is beside the arena."""
        outside = (life for life in self.schedule.lifetimes if life not in self.housed)
        return max((life.size for life in outside), default=0)

    def keeps_arena(self) -> bool:
        """Whether forward leaves anything in it. Beside CUDA graphs, the snapshots are there."""
        saves_in_it = not self.housed.isdisjoint(self.schedule.saved)
        return saves_in_it or bool(self.stretches and self.snapshots)

    def saved_bytes(self) -> int:
        """What it holds between forward and backward."""
        outside = sum(life.size for life in self.schedule.saved if life not in self.housed)
        outside += sum(self.snapshots.values())
        return (outside + self.arena_bytes * self.keeps_arena()) * bool(
            self.schedule.program.tangents
        )

    def used_bytes(self) -> np.ndarray:
        """At each instruction: tensors and workspace, without the arena's unused space."""
        instructions = self.schedule.instructions
        spans = ((life.start, life.stop, life.size) for life in self.schedule.lifetimes)
        return live_bytes(spans, len(instructions)) + [each.workspace for each in instructions]

    def culprit(self) -> str:
        """The operation, and the module, at which the most memory is in use."""
        op = self.schedule.instructions[int(self.used_bytes().argmax())].op
        where = f"module '{op.origin.path}' ({op.origin.kind})" if op.origin.kind else "the model"
        return printable(f"{op.name} in {where}")

    def __repr__(self) -> str:
        instructions = self.schedule.instructions
        recomputed = sum(each.recomputed for each in instructions)
        return (
            f"<{'training' if self.schedule.program.tangents else 'inference'} plan: "
            f"peak {format_needed(self.peak_bytes)} (eager {format_bytes(self.eager_peak_bytes)}), "
            f"arena {format_bytes(self.arena_bytes)} in {len(self.buffers)} buffers, "
            f"{len(instructions)} steps, {recomputed} recomputed>"
        )

    def __str__(self) -> str:
        homes = {life: buffer for buffer in self.buffers for life in buffer.tenants}
        lines, used = [repr(self)], self.used_bytes()
        peak = used.argmax()
        for now, instruction in enumerate(self.schedule.instructions):
            if (op := instruction.op).form is Form.DELIVERS:
                continue
            notes = ["recomputed"] * instruction.recomputed + ["PEAK"] * int(now == peak)
            for life in instruction.writes.values():
                if life.storage.nbytes >= max(s.nbytes for s in instruction.writes) / 8:
                    home = homes[life].key if life in homes else "outside"
                    home = "in place" if life.overwrites else home
                    notes.append(f"{format_bytes(life.storage.nbytes)} {home}")
            level = format_bytes(used[now])
            lines.append(f"{now:5} {level:>11}  {op.origin.path:28} {op.name}: {', '.join(notes)}")
        return "\n".join(map(printable, lines))


@dataclass(frozen=True, eq=False)
class StepPlan:
    plans: tuple[Plan, ...]  # one for each graph call
    peak_bytes: int  # with several, an upper bound
    eager_peak_bytes: int
    cublas_bytes: int  # of the peak: what a process pays once, with or without memopt

    @property
    def seconds(self) -> float:
        return sum(plan.schedule.seconds for plan in self.plans)
