"""The one simulator: every candidate, eager's order included, is priced here.

A candidate is a set of drops. `(storage, n)` says that the storage is forgotten after the n-th op;
whoever needs it later recomputes it just before, recursively. Everything is freed at its last use.
With `(storage, PARKED)` it is sent to the host when it is first forgotten, and fetched from there.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..ir import Form, Op, Storage, live_bytes
from .problem import Problem

Drop = tuple[Storage, int]
PARKED = -1


class Slot(NamedTuple):
    op: Op
    base: int  # the problem's op that this is, or is recomputed for
    recomputed: bool = False


class Life:
    """A Lifetime while it is being worked out."""

    __slots__ = ("overwrites", "role", "size", "start", "stop", "storage", "uses")

    def __init__(self, storage: Storage, size: int, start: int) -> None:
        self.storage, self.size, self.start, self.stop = storage, size, start, start + 1
        self.uses = [start]
        self.role = ""  # set where the tensor is not ours alone: output, tangent or result
        self.overwrites: Life | None = None


def expand(problem: Problem, drops: Iterable[Drop]) -> list[Slot]:
    forget: dict[int, list[Storage]] = {}
    for storage, after in drops:
        forget.setdefault(after, []).append(storage)
    resident, slots = set(problem.given), []
    parked, fetches = set(forget.get(PARKED, ())), dict[Storage, Op]()
    for base, op in enumerate(problem.ops):
        missing = [s for s in reversed(op.reads) if s not in resident]
        while missing:
            if missing[-1] in resident:
                missing.pop()
                continue
            recipe = fetches.get(missing[-1]) or problem.recipes[missing[-1]]
            assert recipe is not None, f"{missing[-1]} is needed, but cannot be recomputed"
            deeper = [s for s in reversed(recipe.reads) if s not in resident]
            missing += deeper
            if not deeper:
                slots.append(Slot(recipe, base, True))
                resident.update(recipe.writes)
        slots.append(Slot(op, base))
        resident.update(op.writes)
        if forgotten := forget.get(base):
            leaving = parked.intersection(forgotten) & resident
            for storage in sorted(leaving, key=lambda each: each.name):
                send, fetches[storage] = problem.parking.trip(storage, op.origin)
                slots.append(Slot(send, base))
                resident.update(send.writes)
            parked -= leaving
            resident.difference_update(forgotten)
    return slots


class Timeline:
    def __init__(self, problem: Problem, slots: Sequence[Slot], outputs_held: bool = True) -> None:
        self.problem, self.slots = problem, slots
        self.lives: list[Life] = []
        self.lives_of: dict[Storage, list[Life]] = {}
        self.boundary = 0
        outputs = {view.storage for view in problem.program.outputs}
        overwriting = []
        for now, (op, _, _) in enumerate(slots):
            for storage in op.reads:
                if storage in self.lives_of:
                    life = self.lives_of[storage][-1]
                    life.uses.append(now)
                    life.stop = now + 1
                    if op.form is Form.DELIVERS:
                        life.role = "result"
                    elif op.form is Form.RETURNS and storage in outputs:
                        life.role = "output"
            for storage in op.writes:
                if storage.window:
                    continue
                life = Life(storage, problem.size(storage), now)
                if op.form in (Form.RETURNS, Form.DELIVERS):
                    life.role = "tangent"
                self.lives.append(life)
                self.lives_of.setdefault(storage, []).append(life)
            if op.form is Form.RETURNS:
                self.boundary = now
            if op.continues is not None:
                new, old = self.lives[-1], self.lives_of[op.continues][-1]
                new.overwrites, old.stop = old, now
            elif problem.inplace:
                for target, source in op.reuses:
                    if source in self.lives_of:
                        overwriting.append((self.lives_of[target][-1], self.lives_of[source][-1]))

        for new, old in overwriting:
            # A collective's result may be its input under another name, so it is left alone.
            ours = not old.role and slots[old.start].op.kind.recomputable
            if ours and old.stop == new.start + 1 and new.overwrites is None:
                new.overwrites, old.stop = old, new.start

        for life in self.lives:
            if life.role == "result" or (life.role == "output" and outputs_held):
                life.stop = len(slots)
        if problem.accumulated:
            self._release_gradients()
        spans = ((life.start, life.stop, life.size) for life in self.lives)
        ops, workspaces = [slot.op for slot in slots], problem.workspaces
        for op in [op for op in ops if op not in workspaces]:
            workspaces[op] = _workspace(problem, op)
        self.workspace = np.array([workspaces[op] for op in ops], dtype=np.int64)
        self.memory = live_bytes(spans, len(slots)) + self.workspace
        self.seconds = problem.costs.total_seconds(ops)

    def _release_gradients(self) -> None:
        program, slots = self.problem.program, self.slots
        delivered = {op.receiver: now for now, (op, _, _) in enumerate(slots) if op.receiver >= 0}
        for group in self.problem.accumulated:
            times = {each: delivered[each] for each in group if each in delivered}
            last = max(times.values(), default=0)
            for receiver, now in times.items():
                is_input, position = program.receivers[receiver]
                if is_input and program.inputs[position].storage in program.parameters:
                    life = self.lives_of[slots[now].op.reads[0]][-1]
                    life.stop = max(last, life.uses[-1]) + 1

    def extent(self, now: int) -> tuple[int, int]:
        """The first and last of the slots that run together with this one."""
        return now, now

    def idle_between(self, life: Life, before: int, after: int) -> tuple[int, int]:
        """The slots between which memory is freed, if it is dropped between these two uses."""
        return before, after

    def rejoined(self, old: Life, new: Life) -> slice:
        """The slots that need more memory, if a tensor is kept instead of being made again."""
        return slice(min(old.stop, new.start), new.start)

    @property
    def peak(self) -> int:
        return int(self.memory.max())


def _workspace(problem: Problem, op: Op) -> int:
    """To the search a loop over tiles is one op, and all that a tile makes is its workspace."""
    if op.body:
        return Timeline(problem, [Slot(each, 0) for each in op.body]).peak
    return problem.costs.workspace(op)
