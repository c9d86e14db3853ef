"""Eager's memory, from the same simulator.

It is estimated low, so that a fraction of it is never more than was asked for: no workspaces, and
every tensor freed as soon as Python could possibly let go of it.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..ir import Op, Program, Storage
from .cost import Costs
from .machine import Machine
from .problem import Problem, Recipes, problems
from .search import checkpointed_drops
from .step import Footprint, Pruned, gradient_bytes
from .timeline import Timeline, expand


class _NoWorkspace(Costs):
    def workspace(self, op: Op) -> int:
        return 0


class _Rerun(Recipes):
    """`checkpoint` runs everything again, with the same random numbers."""

    def _make(self, storage: Storage) -> Op | None:
        return None if storage.replaces else self.writers.get(storage)


class _WithNoise(Problem):
    """On the CPU, dropout saves noise in its input's dtype, and not the mask that is traced."""

    @functools.cached_property
    def _noise(self) -> dict[Storage, Storage]:
        dropouts = (op for op in self.ops if op.kind.run is torch.ops.aten.native_dropout.default)
        return {op.writes[1]: op.writes[0] for op in dropouts if op.writes[0].device.type == "cpu"}

    def size(self, storage: Storage) -> int:
        return super().size(self._noise.get(storage, storage))


def eager_timeline(eager: Pruned, machine: Machine, accumulates: bool = False) -> Timeline:
    (problem,) = next(problems(eager, _NoWorkspace(machine), inplace=True))
    ops = _holding_casts(_holding_arguments(problem.ops), problem.program)
    one_by_one = tuple((each,) for each in range(len(eager.full.receivers) * accumulates))
    recipes = _Rerun(problem.program)
    changed: dict[str, Any] = {"ops": ops, "recipes": recipes, "accumulated": one_by_one}
    problem = _WithNoise(**vars(problem) | changed)
    return Timeline(problem, expand(problem, checkpointed_drops(problem)), outputs_held=False)


def eager_footprint(eager: Pruned, machine: Machine, accumulates: bool = False) -> Footprint:
    timeline, program = eager_timeline(eager, machine, accumulates), eager.full
    across = (life for life in timeline.lives if life.start < timeline.boundary < life.stop)
    saved = sum(life.size for life in across if not life.role)
    # An input that gets a gradient was made by an earlier graph, and is part of the step.
    made = (program.inputs[r.position].storage for r in program.receivers if r.is_input)
    saved += sum(s.nbytes for s in made if s in program.eager_saves - program.parameters)
    return Footprint(timeline.peak, saved, 0 if accumulates else gradient_bytes(program))


def eager_peak(footprints: Sequence[Footprint]) -> int:
    peak, before, after = 0, 0, sum(each.gradients for each in footprints)
    for each in footprints:
        after -= each.gradients
        # A graph's own peak may come in forward, before there are any gradients.
        peak = max(peak, before + each.peak, before + each.saved + after)
        before += each.saved
    return peak


def _holding_casts(ops: tuple[Op, ...], program: Program) -> tuple[Op, ...]:
    """Autocast keeps the weights that it has cast until it ends, even with no backward to come."""
    *earlier, last = forward = ops[: program.boundary] or ops[:1]
    casts = (s for op in earlier for s in op.writes if s in program.cached_casts)
    holding = dataclasses.replace(last, reads=tuple(dict.fromkeys([*last.reads, *casts])))
    return (*earlier, holding, *ops[len(forward) :])


def _holding_arguments(ops: tuple[Op, ...]) -> tuple[Op, ...]:
    """What is passed to a module stays alive until that call returns."""
    forward = [(at, op) for at, op in enumerate(ops) if not op.backward]
    # Tracing puts the updates of buffers last, long after their modules have returned.
    in_turn = ((at, op) for at, op in forward if not any(each.replaces for each in op.writes))
    ends = {call: at for at, op in in_turn for call in op.origin.calls}
    made_in = {storage: op.origin.calls for _, op in forward for storage in op.writes}
    overwritten = {source for _, op in forward for _, source in op.reuses[:1]}
    held: dict[int, dict[Storage, None]] = {}
    for _, op in forward:
        for storage in op.reads:
            entered = [call for call in op.origin.calls if call not in made_in.get(storage, [call])]
            if entered and entered[0] in ends and storage not in overwritten:
                held.setdefault(ends[entered[0]], {})[storage] = None
    return tuple(
        dataclasses.replace(op, reads=tuple(dict.fromkeys([*op.reads, *held[at]])))
        if at in held
        else op
        for at, op in enumerate(ops)
    )
