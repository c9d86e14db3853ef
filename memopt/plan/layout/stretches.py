"""Find the stretches of a schedule that can be replayed as CUDA graphs.

A CUDA graph has its addresses built in. So a stretch touches only the arena, the model's own
tensors, and small temporaries that live and die inside it. None writes an output or a gradient.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from ...ir import Form, Instruction, Lifetime, Program, Schedule, live_bytes
from ..cost import Costs

_SHORTEST = 3


def find_stretches(schedule: Schedule, housed: set[Lifetime], costs: Costs) -> tuple[range, ...]:
    """`housed` is what lives in the arena."""
    if not costs.cuda_graph_bytes or not housed:
        return ()
    instructions = schedule.instructions
    replayable = [_is_replayable(each, schedule.program, housed, costs) for each in instructions]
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
    return tuple(range(run[0], run[-1] + 1) for run in runs if len(run) >= _SHORTEST)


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
    instruction: Instruction, program: Program, housed: set[Lifetime], costs: Costs
) -> bool:
    op = instruction.op
    safe = op.kind.graph_safe and (costs.machine.pools or not op.kind.uses_cublas)
    if op.form in (Form.LOOP, Form.KERNEL) and program.device.type == "cuda":
        safe = instruction.in_triton
    inputs = [storage for storage in op.reads if storage not in instruction.reads]
    inputs += [storage.replaces for storage in op.writes if storage.replaces]
    here = all(storage.device == program.device for storage in inputs)
    outside = (life.storage.nbytes for life in instruction.writes.values() if life not in housed)
    small = instruction.workspace + sum(outside) <= costs.cuda_graph_bytes
    windows = (s.window for s in op.touched() if s.window)
    safe = safe and not any(window.stride for window in windows)
    return safe and here and small and program.resident.issuperset(inputs)
