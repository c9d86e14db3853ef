"""Time and height of the offset packer.

Runs on simulated training steps, and on the MiniMalloc problems (`NAME.CAPACITY.csv`) in the
folder that MINIMALLOC_DIR names. Heights are in each benchmark's `extra_info`.
"""

import csv
import os
import random
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from memopt.plan.layout.packing import Block, live_bound, pack

MIB = 2**20
FOLDER = os.environ.get("MINIMALLOC_DIR")
MINIMALLOC = sorted(Path(FOLDER).glob("*.csv")) if FOLDER else []


@dataclass(frozen=True)
class Op:
    """Makes one tensor from earlier ones, which it names by position."""

    nbytes: int
    inputs: tuple[int, ...] = ()
    workspace: int = 0
    recomputable: bool = True


def residual_network(depths, rng):
    """The forward and backward ops of a bottleneck ResNet at batch 128."""
    ops = []

    def emit(*args, **kwargs):
        ops.append(Op(*args, **kwargs))
        return len(ops) - 1

    def workspace(nbytes):
        return rng.choice([0, 0, 512 * rng.randint(1, 8192), nbytes // 4, nbytes // 2, nbytes])

    tape = []
    x = emit(98 * MIB, recomputable=False)
    for stage, depth in enumerate(depths):
        wide = 392 * MIB >> stage
        for _ in range(depth):
            skip, layers = x, []
            for nbytes, joins in (wide // 4, ()), (wide // 4, ()), (wide, (skip,)):
                conv = emit(nbytes, (x,), workspace(nbytes))
                statistics = emit(512 << rng.randint(0, 5), (conv,), recomputable=False)
                layers.append((x, conv, statistics))
                x = emit(nbytes, (conv, statistics, *joins))
            tape.append(layers)

    grad = emit(ops[x].nbytes, (x,), recomputable=False)
    for layers in reversed(tape):
        skip = grad
        for x, conv, statistics in reversed(layers):
            grad = emit(ops[conv].nbytes, (grad, conv, statistics), recomputable=False)
            emit(4096 << rng.randint(0, 10), (grad, x), workspace(ops[x].nbytes), False)
            grad = emit(ops[x].nbytes, (grad,), workspace(ops[x].nbytes), False)
        grad = emit(ops[grad].nbytes, (grad, skip), recomputable=False)
    return ops


class Simulation:
    """Runs ops within a budget, evicting when full and recomputing on demand."""

    def __init__(self, ops, budget):
        self.ops, self.room = ops, budget
        self.born, self.used = {}, {}  # steps of the resident tensors, by op
        self.step = 0
        self.spans = defaultdict(list)  # by op, from each computation to its last use
        self.workspaces = []
        last_use = {source: index for index, op in enumerate(ops) for source in op.inputs}
        for index in range(len(ops)):
            self.compute(index, set())
            for done in [i for i in self.born if last_use.get(i, i) <= index]:
                self.release(done)

    def compute(self, index, pinned):
        op = self.ops[index]
        for source in sorted(op.inputs):
            if source not in self.born:
                self.compute(source, pinned)
            pinned = pinned | {source}
        self.born[index] = self.step
        self.used.update(dict.fromkeys((index, *op.inputs), self.step))
        self.room -= op.nbytes
        while self.room < op.workspace and (victim := self.victim(pinned | {index})) is not None:
            self.release(victim)
        if op.workspace:
            self.workspaces.append(Block(op.workspace, ((self.step, self.step + 1),)))
        self.step += 1

    def victim(self, pinned):
        """A large, stale tensor with resident neighbours, which make it cheap to recompute."""
        kept = sorted(i for i in self.born if self.ops[i].recomputable)
        scores = {
            i: self.ops[i].nbytes * (self.step - self.used[i]) / (after - before) ** 3
            for before, i, after in zip([-1, *kept], kept, [*kept[1:], len(self.ops)])
            if i not in pinned
        }
        return max(scores, key=scores.get, default=None)

    def release(self, index):
        self.room += self.ops[index].nbytes
        self.spans[index].append((self.born.pop(index), self.used[index] + 1))


def training_step(depths, budget_mib, seed=0, *, flat=False, gradients=False):
    """The blocks of one step.

    With `flat`, every evicted tensor that fits under the peak after all is kept, so the curve
    touches the peak far more often. With `gradients`, those of the weights live to the end.
    """
    ops = residual_network(depths, random.Random(seed))
    run = Simulation(ops, budget_mib * MIB)
    if gradients:
        for index in set(range(len(ops))) - {source for op in ops for source in op.inputs}:
            run.spans[index] = [(run.spans[index][0][0], run.step)]
    tensors = [Block(ops[index].nbytes, tuple(spans)) for index, spans in run.spans.items()]
    live = np.zeros(run.step, dtype=np.int64)
    for block in tensors + run.workspaces:
        for start, end in block.spans:
            live[start:end] += block.nbytes

    blocks = list(run.workspaces)
    for tensor in tensors:
        (start, end), *later = tensor.spans
        for again, until in later:
            if flat and live[end:again].max(initial=0) + tensor.nbytes <= live.max():
                live[end:again] += tensor.nbytes
            else:
                blocks.append(Block(tensor.nbytes, ((start, end),)))
                start = again
            end = until
        blocks.append(Block(tensor.nbytes, ((start, end),)))
    return blocks


def share_by_size(blocks):
    """Let blocks of one size take turns in a few buffers, each with many spans."""
    buffers = defaultdict(list)
    for block in sorted(blocks, key=lambda block: block.spans):
        free = (spans for spans in buffers[block.nbytes] if spans[-1][1] <= block.spans[0][0])
        if spans := next(free, None):
            spans.extend(block.spans)
        else:
            buffers[block.nbytes].append(list(block.spans))
    return [Block(nbytes, tuple(spans)) for nbytes in buffers for spans in buffers[nbytes]]


def read_minimalloc(path):
    with path.open() as file:
        rows = list(csv.DictReader(file))
    return [Block(int(row["size"]), ((int(row["lower"]), int(row["upper"])),)) for row in rows]


RESNET50, RESNET101, RESNET152 = (3, 4, 6, 3), (3, 4, 23, 3), (3, 8, 36, 3)
STEPS = {
    "resnet50": lambda: training_step(RESNET50, 2000),
    "resnet50-flat": lambda: training_step(RESNET50, 2000, flat=True),
    "resnet101-gradients": lambda: training_step(RESNET101, 3500, gradients=True),
    "resnet101-flat": lambda: training_step(RESNET101, 2400, flat=True),
    "resnet152": lambda: training_step(RESNET152, 2400),
    "resnet152-flat": lambda: training_step(RESNET152, 2600, flat=True),
    "resnet152-shared": lambda: share_by_size(training_step(RESNET152, 3000)),
    "deep": lambda: training_step((160, 160, 160), 120_000),
}


def measure(benchmark, blocks, effort, reference):
    """Time one packing, and record its height as a multiple of `reference`."""
    offsets = benchmark.pedantic(pack, (blocks,), {"effort": effort})
    height = max(offset + block.nbytes for offset, block in zip(offsets, blocks))
    benchmark.extra_info.update(blocks=len(blocks), ratio=height / reference)
    assert live_bound(blocks) <= height <= 1.25 * reference
    spans = sorted((*span, at, at + b.nbytes) for at, b in zip(offsets, blocks) for span in b.spans)
    alive = []
    for start, stop, bottom, top in spans:
        alive = [each for each in alive if each[0] > start]
        assert all(top <= low or high <= bottom for _, low, high in alive)
        alive.append((stop, bottom, top))


@pytest.mark.parametrize("effort", [0, 1])
@pytest.mark.parametrize("name", STEPS)
def test_training_step(benchmark, name, effort):
    blocks = STEPS[name]()
    measure(benchmark, blocks, effort, live_bound(blocks))


@pytest.mark.parametrize("effort", [0, 1, 5])
@pytest.mark.parametrize("path", MINIMALLOC, ids=lambda path: path.name)
def test_minimalloc(benchmark, path, effort):
    capacity = int(path.stem.rpartition(".")[2])
    measure(benchmark, read_minimalloc(path), effort, capacity)
