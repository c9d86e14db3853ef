"""A plan at other sizes than it was made for: the same schedule, with the arena stacked anew."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..ir import Lifetime, Schedule, Symbols, Values, hint, is_symbolic
from ..ir.formulas import formula
from .plan import Plan


class Fit(NamedTuple):
    offsets: list[int]  # of the plan's buffers
    arena_bytes: int
    outside_bytes: int
    blocks: tuple[int, ...]
    peak_bytes: int
    saved_bytes: int
    growth: float  # of all that varies, over its planned size
    larger: bool  # whether any tensor is


class _Sizes:
    """The few distinct sizes among many tensors, as a vector that counts can be multiplied by."""

    def __init__(self, symbols: Symbols, sizes: Iterable[int], alignment: int) -> None:
        self.places = {size: place for place, size in enumerate(dict.fromkeys(sizes))}
        self.alignment, self._formula = alignment, formula(symbols, tuple(self.places))
        self.planned = self._aligned([hint(size) for size in self.places])
        self.symbolic = np.array(list(map(is_symbolic, self.places)), dtype=bool)

    def _aligned(self, sizes: Sequence[int]) -> np.ndarray:
        return -(-np.array(sizes, dtype=np.int64) // self.alignment) * self.alignment

    def at(self, values: Values) -> np.ndarray:
        return self._aligned(self._formula(values))

    def alive(self, lifetimes: Iterable[Lifetime], length: int) -> np.ndarray:
        """At each instruction, how many tensors of each size."""
        changes = np.zeros((length + 1, len(self.places)), dtype=np.int64)
        for life in lifetimes:
            if life.size:
                changes[life.start, self.places[life.storage.size]] += 1
                changes[life.stop, self.places[life.storage.size]] -= 1
        return changes[:-1].cumsum(0)


def _sizes_in(schedule: Schedule) -> list[int]:
    inputs = (view.storage for view in schedule.program.inputs)
    return [each.size for each in (*inputs, *(life.storage for life in schedule.lifetimes))]


class PeakGrowth:
    """A schedule's most live bytes at some sizes, over those at the hints."""

    def __init__(self, schedule: Schedule, held_bytes: int) -> None:
        self.held_bytes = held_bytes
        self.sizes = _Sizes(schedule.program.symbols, _sizes_in(schedule), 1)
        self.alive = self.sizes.alive(schedule.lifetimes, len(schedule.instructions))
        self.planned = max(1, (self.alive @ self.sizes.planned).max() + held_bytes)

    def __call__(self, values: Values) -> float:
        return ((self.alive @ self.sizes.at(values)).max() + self.held_bytes) / self.planned


class Resizer:
    def __init__(self, plan: Plan) -> None:
        self.plan, schedule = plan, plan.schedule
        self.sizes = sizes = _Sizes(schedule.program.symbols, _sizes_in(schedule), plan.alignment)
        tenants = {
            (index, sizes.places[life.storage.size])
            for index, buffer in enumerate(plan.buffers)
            for life in buffer.tenants
        }
        self.buffers, self.tenants = np.array(list(tenants), dtype=np.int64).reshape(-1, 2).T
        outside = [life for life in schedule.lifetimes if life not in plan.housed]
        alive = sizes.alive(outside, len(schedule.instructions))
        saved = [life for life in schedule.saved if life not in plan.housed]  # so not the tangents
        self.saved = sizes.alive(saved, len(schedule.instructions))[schedule.boundary].copy()
        workspaces = [each.workspace for each in schedule.instructions]
        moments = np.unique(np.column_stack([alive, workspaces]), axis=0)
        self.outside, self.workspaces = moments[:, :-1].copy(), moments[:, -1].copy()
        self.snapshots = np.array([sizes.places[s.size] for s in plan.snapshots], dtype=np.int64)
        self.keeps_arena = plan.keeps_arena()
        self.fixed = plan.peak_bytes - plan.arena_bytes - plan.outside_bytes
        self.fixed -= sum(plan.snapshots.values())

    def __call__(self, values: Values) -> Fit:
        plan, sizes, planned = self.plan, self.sizes.at(values), self.sizes.planned
        varying = self.sizes.symbolic
        growth = sizes[varying].sum() / max(1, planned[varying].sum())
        offsets, arena_bytes = self._stacked(sizes)
        # Libraries' workspaces were measured at the hints, and are taken to grow with the rest.
        outside = int((self.outside @ sizes + self.workspaces * max(1, growth)).max())
        snapshots = int(sizes[self.snapshots].sum())
        return Fit(
            offsets,
            arena_bytes,
            outside,
            tuple(block * outside // plan.outside_bytes for block in plan.blocks),
            self.fixed + arena_bytes + outside + snapshots,
            int(self.saved @ sizes) + snapshots + arena_bytes * self.keeps_arena,
            growth,
            bool((sizes > planned).any()),
        )

    def _stacked(self, sizes: np.ndarray) -> tuple[list[int], int]:
        widest = np.zeros(len(self.plan.buffers), dtype=np.int64)
        np.maximum.at(widest, self.buffers, sizes[self.tenants])
        heights, offsets = widest.tolist(), [0] * len(widest)
        for lower, upper in self.plan.order:
            if (top := offsets[lower] + heights[lower]) > offsets[upper]:
                offsets[upper] = top
        return offsets, int((widest + offsets).max(initial=0))
