"""Find the parts of a program that can run on one slice of the batch after another."""

from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

from ...ir import Op, Places, Program, Storage
from .samples import places, view_of

_WORTH_REPEATING = 1 / 128  # of all constants' bytes


class Region(NamedTuple):
    batch: int
    ops: dict[Op, Places]
    steps: dict[Storage, int]  # of what the ops write, sums aside
    large: frozenset[Storage] = frozenset()  # made again in backward, and not kept for it


class Queue:
    """What is not done until the last tile has run, and so what must wait behind it."""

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


def grown(
    ops: Iterable[Op], batch: int, seeds: Mapping[Storage, int], admitted: Container[Op]
) -> Region:
    """The admitted ops that touch the seeds, or follow from those, and keep the samples apart."""
    region, known = Region(batch, {}, {}), dict(seeds)
    late: set[Storage] = set()  # not complete until the last tile has run
    queue, backward = Queue(), False
    for op in ops:
        if op.backward and not backward:
            late, queue, backward = set(), Queue(), True
        if op in admitted and late.isdisjoint(op.reads) and (found := places(op, known, batch)):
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
        if queue.delays(op):
            late.update(op.writes)
            queue.add(op)
    return region


def independent_samples(program: Program) -> Region | None:
    """Of an inference graph: the largest region that follows the batch of one of its inputs."""
    seeds = [v for v in program.inputs if v.storage not in program.parameters and len(v.shape) > 1]
    regions = [
        grown(program.ops, view.shape[0], {view.storage: view.strides[0]}, set(program.ops))
        for view in seeds
        if view.shape[0] > 1 and view.strides[0]
    ]
    regions = [region for region in regions if region.ops]
    return max(regions, key=lambda region: sum(s.nbytes for s in region.steps), default=None)


def with_constants(program: Program, region: Region) -> Region:
    """With the ops that make its large constants, such as casts of weights.

    Each tile then makes those again, and they need not all be held at once.
    """
    steady = {view.storage for view in program.inputs} - program.mutated
    makers = []
    for op in program.ops:
        pure = op.kind.recomputable and not op.effect
        if pure and op not in region.ops and steady.issuperset(op.reads):
            makers.append(op)
            steady.update(op.writes)
    whole = {operand.storage for found in region.ops.values() for operand in found}
    whole.update(view.storage for view in program.outputs)
    sizes = {op: sum(storage.nbytes for storage in op.writes) for op in makers}
    least, added = _WORTH_REPEATING * sum(sizes.values()), set[Op]()
    for op in reversed(program.ops):
        if op in sizes and sizes[op] >= least and whole.isdisjoint(op.writes):
            added.add(op)
        elif op not in region.ops:
            whole.update(op.reads)
    ops = {op: region.ops.get(op, {}) for op in program.ops if op in region.ops or op in added}
    return region._replace(ops=ops)
