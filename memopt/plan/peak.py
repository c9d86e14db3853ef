"""Add up a plan's peak: all that it holds throughout, and the most that is ever beside that."""

import dataclasses

import numpy as np

from ..ir import SNAPSHOT_BYTES, Schedule, Storage
from .layout import Layout
from .plan import Plan
from .problem import Problem
from .reserve import idle_outputs, reservation
from .stretches import pooled_bytes


def with_peak(problem: Problem, steps: Schedule, layout: Layout, eager: int, fixed: int) -> Plan:
    """`fixed` bytes are part of every plan's peak."""
    snapshots, outside = _snapshots(steps), int(layout.outside.max())
    plan = Plan(0, eager, layout.buffers, layout.arena_bytes, outside, problem, steps, snapshots)
    pooled = pooled_bytes(plan)
    beside = layout.outside - pooled
    held = layout.arena_bytes + pooled.max() + fixed + sum(map(problem.size, snapshots))
    # The blocks are allocated for a moment, before the arena, and may exceed all that follows.
    blocks, waste = reservation(plan, int(layout.arena_bytes + beside.max()))
    opening = pooled.max() + fixed + sum(blocks)
    peak = int(max(opening, held + beside.max()))
    without_outputs = int(max(opening, held + (beside - _idle_bytes(problem, steps)).max()))
    return dataclasses.replace(
        plan,
        peak_bytes=peak,
        pool_bytes=int(pooled.max()),
        outputs_share=peak - without_outputs,
        blocks=blocks,
        waste_bytes=waste,
    )


def _idle_bytes(problem: Problem, steps: Schedule) -> np.ndarray:
    """At each step, the bytes of outputs that only the caller can be holding."""
    idle = np.zeros(len(steps.steps), dtype=np.int64)
    for tensor, now in idle_outputs(steps).items():
        idle[now : tensor.stop] += problem.size(tensor.storage)
    return idle


def _snapshots(steps: Schedule) -> tuple[Storage, ...]:
    """Small inputs that only our backward reads. Eager would not mind if they changed."""
    program = steps.program
    if not program.boundary:  # a backward by itself uses the copies that its forward made
        return ()
    read = {storage for step in steps.steps[steps.boundary + 1 :] for storage in step.op.reads}
    inputs = (view.storage for view in program.inputs)
    read -= program.eager_saves
    return tuple(s for s in inputs if s in read and s.nbytes <= SNAPSHOT_BYTES)
