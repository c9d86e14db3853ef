"""Find the parts of a program that can run on one slice of the batch after another."""

from collections.abc import Callable
from typing import NamedTuple

from ...ir import Op, Places, Program, Ref, Storage, View, hint, views
from ...ops.cross_entropy import LOG_SUM_EXP
from .samples import as_view, places


class Region(NamedTuple):
    batch: int
    ops: dict[Op, Places]
    steps: dict[Storage, int]  # of what the ops write, sums aside


def view_of(op: Op, operand: View | Ref) -> View:
    return as_view(operand, op.nest.shape) if isinstance(operand, Ref) else operand


class Queue:
    """What is not done until the last slice has run, and so what must wait behind it."""

    def __init__(self) -> None:
        self.reads: set[Storage] = set()
        self.writes: set[Storage] = set()
        self.effect = False

    def add(self, op: Op) -> None:
        self.reads.update(op.reads)
        self.writes.update(op.writes)
        self.effect |= op.effect

    def delays(self, op: Op) -> bool:
        overwrites = any(storage.replaces in self.reads for storage in op.writes)
        return overwrites or (op.effect and self.effect) or not self.writes.isdisjoint(op.reads)


def _grow(program: Program, seed: View, admits: Callable[[Op], bool]) -> Region:
    """The ops downstream of `seed` that keep its first dimension's samples apart."""
    batch, known = seed.shape[0], {seed.storage: seed.strides[0]}
    region = Region(batch, {}, {})
    late: set[Storage] = set()  # not complete until the last slice has run
    queue = Queue()
    for index, op in enumerate(program.ops):
        if index == program.boundary:
            late, queue = set(), Queue()
        if late.isdisjoint(op.reads) and admits(op) and (found := places(op, known, batch)):
            own = {*region.steps.keys() & op.reads, *op.writes}
            outer = [(view_of(op, v), p) for v, p in found.items() if p and v.storage not in own]
            if all(v.shape[p.dim] == p.inner * batch or not v.strides[p.dim] for v, p in outer):
                region.ops[op] = found
                for operand, place in found.items():
                    if operand.storage in op.writes and place is not None:
                        step = operand.strides[place.dim] * place.inner
                        known[operand.storage] = region.steps[operand.storage] = step
                late.update(s for s in op.writes if s not in region.steps)
                queue.add(op)
                continue
        if queue.delays(op) or any(s in region.steps for s in op.reads):
            late.update(op.writes)
            queue.add(op)
    return region


def independent_samples(program: Program) -> Region | None:
    """Of an inference graph: the largest region that follows the batch of one of its inputs."""
    seeds = [v for v in program.inputs if v.storage not in program.parameters and len(v.shape) > 1]
    regions = [_grow(program, v, lambda op: True) for v in seeds if v.shape[0] > 1 and v.strides[0]]
    return max(regions, key=lambda region: sum(s.nbytes for s in region.steps), default=None)


def classifier_head(program: Program) -> Region | None:
    """The product that makes the largest logits, and all that is as large as they are."""
    rows = [op.args[0] for op in program.ops if op.kind is LOG_SUM_EXP]
    logits = max(rows, key=lambda view: hint(view.nbytes), default=None)
    makers = [
        op for op in program.ops if logits and logits.storage in op.writes and op.kind.flops(op)
    ]
    largest = max((s.nbytes for op in program.ops for s in op.writes), default=0)
    if logits is None or 2 * hint(logits.nbytes) < largest or not makers or len(makers[0].args) < 2:
        return None

    def is_large(op: Op) -> bool:
        return any(2 * s.nbytes >= hint(logits.nbytes) for s in (*op.reads, *op.writes))

    features, after = makers[0].args[-2], set(program.ops[program.ops.index(makers[0]) :])
    if not isinstance(features, View):  # the maker is no matrix product
        return None
    if not features.strides[0] or features.shape[0] != logits.shape[0]:
        return None
    # Rows of one tensor may be batch by sequence in another, so try whole sequences too.
    sizes = [features.shape[0], *(view.shape[0] for view in program.outputs if view.shape)]
    seeds = [
        views.restride(features, (n,), (features.strides[0] * features.shape[0] // n,))
        for n in dict.fromkeys(sizes)
        if n > 1 and not features.shape[0] % n
    ]
    regions = [_grow(program, seed, lambda op: op in after and is_large(op)) for seed in seeds]
    return max(regions, key=lambda region: len(region.ops), default=None)
