"""Find the parts of a program that can run on one slice of the batch after another."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from ...ir import Op, Places, Program, Ref, Storage, View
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


def grown(
    program: Program, batch: int, seeds: Mapping[Storage, int], admits: Callable[[Op], bool]
) -> Region:
    """The ops that touch the seeds, or follow from those, and keep the samples apart."""
    region, known = Region(batch, {}, {}), dict(seeds)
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
    regions = [
        grown(program, view.shape[0], {view.storage: view.strides[0]}, lambda op: True)
        for view in seeds
        if view.shape[0] > 1 and view.strides[0]
    ]
    return max(regions, key=lambda region: sum(s.nbytes for s in region.steps), default=None)
