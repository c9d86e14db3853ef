"""Find the stretches of a schedule that can be replayed as CUDA graphs.

A CUDA graph has its addresses built in. So a stretch touches only the arena, the model's own
tensors, and small temporaries that live and die inside it. None writes an output or a gradient.
None crosses the edge of a loop over tiles. One that touches the tile has a graph for each trip.
"""

import itertools
from collections.abc import Collection, Sequence

import numpy as np

from ...ir import Form, Instruction, Lifetime, Schedule, live_bytes
from ..problem import Problem

_SHORTEST = 2
# Times the allowance, and bytes. No more: a call that cannot replay needs as much beside the pool.
_WORKSPACES, _LARGEST_WORKSPACE = (6, 3, 0), 32 << 20


def find_stretches(
    problem: Problem,
    schedule: Schedule,
    housed: set[Lifetime],
    outside: np.ndarray,
    borrowers: Collection[int] = (),
) -> tuple[range, ...]:
    """`housed` is what lives in the arena, and `outside` the bytes beside it at each instruction.

    Calls with large workspaces are replayed too, if those then no longer set the peak outside.
    """
    if not (allowed := problem.allowance.nbytes) or not housed:
        return ()
    for times in _WORKSPACES:
        workspace = min(times * allowed, _LARGEST_WORKSPACE)
        replayable = [
            now not in borrowers and _is_replayable(each, problem, housed, workspace)
            for now, each in enumerate(schedule.instructions)
        ]
        stretches = _stretches(schedule, housed, replayable)
        pooled = pooled_bytes(schedule, housed, stretches)
        if pooled.max() + (outside - pooled).max() <= outside.max() + allowed:
            break
    return stretches


def _stretches(
    schedule: Schedule, housed: set[Lifetime], replayable: list[bool]
) -> tuple[range, ...]:
    instructions = schedule.instructions
    users: dict[Lifetime, list[int]] = {}  # of each chain outside the arena, by its first member
    roots: dict[Lifetime, Lifetime] = {}
    for now, instruction in enumerate(instructions):
        for life in (*instruction.reads.values(), *instruction.writes.values()):
            if life not in housed and not life.storage.replaces:
                root = roots.setdefault(life, roots.get(life.overwrites or life, life))
                users.setdefault(root, []).append(now)
    pending = list(users.values())
    while broken := [uses for uses in pending if not all(replayable[uses[0] : uses[-1] + 1])]:
        pending = [uses for uses in pending if all(replayable[uses[0] : uses[-1] + 1])]
        for now in itertools.chain(*broken):
            replayable[now] = False
    groups = itertools.groupby(range(len(instructions)), replayable.__getitem__)
    runs = (list(run) for is_replayable, run in groups if is_replayable)
    spans = (range(run[0], run[-1] + 1) for run in runs)
    return tuple(each for each in spans if _is_worth_a_graph([instructions[now] for now in each]))


def _is_worth_a_graph(instructions: Sequence[Instruction]) -> bool:
    """A library call counts twice: it takes the host far longer than a launch of our own."""
    calls = (each.op.form in (Form.ALLOCATES, Form.FILLS) for each in instructions)
    return len(instructions) + sum(calls) >= _SHORTEST


def pooled_bytes(
    schedule: Schedule, housed: set[Lifetime], stretches: Sequence[range]
) -> np.ndarray:
    """At each instruction, the temporaries and workspace that lie in the CUDA graphs' own pool."""
    spans = []
    for now in itertools.chain(*stretches):
        instruction = schedule.instructions[now]
        spans.append((now, now + 1, instruction.workspace))
        spans += [(t.start, t.stop, t.size) for t in instruction.writes.values() if t not in housed]
    return live_bytes(spans, len(schedule.instructions))


def _is_replayable(
    instruction: Instruction, problem: Problem, housed: set[Lifetime], workspace: int
) -> bool:
    """A call may always have so much `workspace`."""
    op, program, (allowed, cublas) = instruction.op, problem.program, problem.allowance
    safe = op.kind.graph_safe and (cublas or not op.kind.uses_cublas)
    if op.form in (Form.LOOP, Form.KERNEL) and program.device.type == "cuda":
        safe = instruction.in_triton
    inputs = [storage for storage in op.reads if storage not in instruction.reads]
    inputs += [storage.replaces for storage in op.writes if storage.replaces]
    here = all(storage.device == program.device for storage in inputs)
    made = sum(life.storage.nbytes for life in instruction.writes.values() if life not in housed)
    small = made <= allowed and instruction.workspace <= max(workspace, allowed - made)
    return safe and here and small and program.resident.issuperset(inputs)
