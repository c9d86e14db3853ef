"""Find the stretches of a plan that can be replayed as CUDA graphs.

A graph has its addresses built in. So a stretch touches only the arena, the model's own tensors,
and small temporaries that live and die inside it. No graph writes an output or a gradient.
"""

import itertools

import numpy as np
import torch

from ..ir import Form, Step, Tensor
from ..rewrite import builder
from ..rewrite.lower import count_up
from ..rewrite.rules import convolution, matmul, stem
from .plan import Plan

_SHORTEST = 3
_PRODUCTS = (torch.mm, torch.addmm, torch.bmm, torch.baddbmm, matmul.product_in_parts)
# Calls that are known to queue work and nothing else: no waiting, no host state, no chance.
_CALLS = (
    *(*_PRODUCTS, torch.cat),
    *(convolution.cudnn_convolve, convolution.convolve),
    *(convolution.data_gradient, convolution.weight_gradient),
    *(stem.fold, stem.unfold, builder.copy_into, count_up),
)
_FAMILIES = ("avg_pool", "scaled_dot_product")


def stretches(plan: Plan) -> list[range]:
    steps, allowance = plan.schedule.steps, plan.problem.costs.graph_bytes
    if not allowance or not plan.arena_bytes:
        return []
    housed = {tensor for buffer in plan.buffers for tensor in buffer.tenants}
    replayable = [_is_replayable(step, plan, housed) for step in steps]

    users: dict[Tensor, list[int]] = {}  # of each chain outside the arena, by its first tensor
    roots: dict[Tensor, Tensor] = {}
    for now, step in enumerate(steps):
        for tensor in (*step.reads.values(), *step.writes.values()):
            if tensor not in housed and not tensor.storage.replaces:
                root = roots.setdefault(tensor, roots.get(tensor.overwrites or tensor, tensor))
                users.setdefault(root, []).append(now)
    pending = list(users.values())
    while broken := [uses for uses in pending if not all(replayable[uses[0] : uses[-1] + 1])]:
        pending = [uses for uses in pending if all(replayable[uses[0] : uses[-1] + 1])]
        for now in itertools.chain(*broken):
            replayable[now] = False

    runs = (
        list(run) for ok, run in itertools.groupby(range(len(steps)), replayable.__getitem__) if ok
    )
    return [range(run[0], run[-1] + 1) for run in runs if len(run) >= _SHORTEST]


def pooled_bytes(plan: Plan) -> np.ndarray:
    """At each step, the temporaries and workspace that lie in the graphs' own pool."""
    steps, housed = plan.schedule.steps, {t for buffer in plan.buffers for t in buffer.tenants}
    pooled = np.zeros(len(steps), dtype=np.int64)
    for now in itertools.chain(*stretches(plan)):
        pooled[now] += steps[now].workspace
        for storage, tensor in steps[now].writes.items():
            if tensor not in housed and not storage.replaces:
                pooled[tensor.start : tensor.stop] += plan.problem.size(storage)
    return pooled


def _is_replayable(step: Step, plan: Plan, housed: set[Tensor]) -> bool:
    op, costs, program = step.op, plan.problem.costs, plan.schedule.program
    if op.form in (Form.LOOP, Form.KERNEL):
        known = costs.runs_in_triton(op) or costs.device.type == "cpu"
    else:
        known = op.body in _CALLS or (op.name.startswith(_FAMILIES) and not op.once)
        if op.body in _PRODUCTS and costs.device.type == "cuda":
            # Only the native allocator has pools, in which to keep cuBLAS's workspace safe.
            known = torch.cuda.get_allocator_backend() == "native"
    inputs = [storage for storage in op.reads if storage not in step.reads]
    inputs += [storage.replaces for storage in op.writes if storage.replaces]
    own = step.workspace + sum(t.storage.nbytes for t in step.writes.values() if t not in housed)
    here = all(storage.device == costs.device for storage in inputs)
    return known and here and program.resident.issuperset(inputs) and own <= costs.graph_bytes
