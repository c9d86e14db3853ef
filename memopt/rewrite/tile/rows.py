"""Run a product that widens its rows, and all that is as wide, on some rows at a time.

That is a classifier's head with whatever loss follows it, or the inside of an MLP.
"""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from ...ir import Form, Nest, Op, Place, Program, Storage, View, hint
from ...ir.loops import remap
from .regions import Region, grown
from .samples import places


def widened(op: Op) -> View | None:
    """The result of a matrix product of forward, if that is at least twice its input's width."""
    if op.backward or op.form is not Form.FILLS or not op.kind.uses_cublas or len(op.args) < 2:
        return None
    rows, out = op.args[-2], op.operands[-1]
    if not isinstance(rows, View) or len(out.shape) != 2:
        return None
    wider = hint(out.shape[1]) >= 2 * hint(rows.shape[1]) and hint(out.shape[0]) > 1
    return out if wider and op.kind.access(op, out, Place(0, 1)) else None


def flattened(program: Program) -> Program:
    """With loops over rows, where they were over batch and sequence."""
    return dataclasses.replace(program, ops=tuple(map(_flattened, program.ops)))


def _flattened(op: Op) -> Op:
    """A loop over batch and sequence becomes one over rows, if all its operands allow."""
    shape, statements = op.nest
    refs = [ref for each in statements for ref in (each.out, *each.inputs)]
    sizes: dict[int, int] = {}  # by the innermost of the dimensions that it joins
    for dim, size in enumerate(shape):
        joins = dim and all(ref.strides[dim - 1] == ref.strides[dim] * size for ref in refs)
        sizes[dim] = size * sizes.pop(dim - 1) if joins else size
    if len(sizes) == len(shape):
        return op
    nest = Nest(tuple(sizes.values()), remap(statements, [(dim, 1) for dim in sizes]))
    return op.with_nest(nest, op.writes)


class Regions:
    """Those of one program."""

    def __init__(self, program: Program) -> None:
        self.ops, self.positions = program.ops, {op: at for at, op in enumerate(program.ops)}
        self.users: dict[Storage, list[Op]] = defaultdict(list)
        for op in program.ops:
            for storage in (*op.writes, *op.reads):
                self.users[storage].append(op)

    def around(self, wide: View) -> Region | None:
        """Along rows or else, as when a loss skips each sequence's last row, along sequences."""
        rows, users = wide.shape[0], self.users[wide.storage]
        if not users or any(op.body for op in users):
            return None  # it is in a loop already
        shapes = [
            op.nest.shape or op.operands[0].shape for op in users if op.operands or op.nest.shape
        ]
        for batch in dict.fromkeys([rows, *(shape[0] for shape in shapes if shape)]):
            if hint(batch) > 1 and not rows % batch:
                steps = {wide.storage: wide.strides[0] * rows // batch}
                if region := self._region(batch, steps):
                    return region
        return None

    def _region(self, batch: int, steps: dict[Storage, int]) -> Region | None:
        """None unless every op that reads one of its large tensors is in it."""
        if (touching := self._spread(batch, steps)) is None:
            return None
        spans = []
        for _, phase in itertools.groupby(sorted(touching, key=self.positions.__getitem__), _phase):
            positions = [self.positions[op] for op in phase]
            spans.append(self.ops[positions[0] : positions[-1] + 1])
        admitted = {op for span in spans for op in _between(span, touching)}
        region = grown(itertools.chain(*spans), batch, steps, admitted)
        if not touching <= region.ops.keys():
            return None
        return region._replace(large=frozenset(steps.keys() & region.steps.keys()))

    def _spread(self, batch: int, steps: dict[Storage, int]) -> set[Op] | None:
        """The ops on tensors more than half as wide as the first, all of which join `steps`."""
        (least,), pending, touching = map(hint, steps.values()), list(steps), set[Op]()
        while pending:
            writer, *readers = self.users[storage := pending.pop()]
            if storage not in writer.writes or not places(writer, steps, batch):
                continue  # it stays whole, as an input or a random mask does
            for op in (each for each in (writer, *readers) if each not in touching):
                if (found := places(op, steps, batch)) is None:
                    return None
                touching.add(op)
                for operand, place in found.items():
                    step = operand.strides[place.dim] * place.inner if place else 0
                    other = operand.storage
                    if (
                        other
                        and other in self.users
                        and other not in steps
                        and 2 * hint(step) > least
                    ):
                        steps[other] = step
                        pending.append(other)
        return touching


def _phase(op: Op) -> bool:
    return op.backward


def _between(span: Sequence[Op], ends: Collection[Op]) -> set[Op]:
    """These ops, and those on the way from one to another."""
    later, made = [], set[Storage]()
    for op in span:
        if op in ends or not made.isdisjoint(op.reads):
            later.append(op)
            made.update(op.writes)
    return set(leading_to(later, ends))


def leading_to(ops: Sequence[Op], ends: Collection[Op]) -> Iterable[Op]:
    """Those among the ops that are ends, or whose results the ends need, last first."""
    needed = set[Storage]()
    for op in reversed(ops):
        if op in ends or not needed.isdisjoint(op.writes):
            needed.update(op.reads)
            yield op
