"""Repeat elementwise arithmetic in the loops that use it, where they then read no more than before.

Batch norm's backward reads its input anyway, so it works out the ReLU mask from that; and none of
the steps of a hand-written GELU is ever stored. This is recomputation that costs nothing.
"""

import dataclasses
from collections.abc import Collection

from ..ir import Form, Nest, Op, Program, Ref, Statement, Storage
from ..ops.base.merge import merge


def inline(program: Program) -> Program:
    # What must be in memory whatever is inlined.
    fixed = {s for op in program.ops if op.form is not Form.LOOP for s in op.reads}
    fixed |= {view.storage for view in program.outputs}
    read = fixed | {s for op in program.ops for s in op.reads}
    unsafe, inlined = program.off_limits | program.tables, set[Storage]()

    producers: dict[Storage, Op] = {}
    ops = []
    for op in program.ops:
        if op.form is Form.LOOP:
            forbidden = unsafe if op.backward else program.mutated
            nest, own = op.nest, op.writes
            for storage in op.reads:
                if storage in producers:
                    choice = _Choice(producers[storage].nest, nest, storage, fixed, read, forbidden)
                    if merged := choice.inlined():
                        nest = merged
                        if op.backward and not producers[storage].backward:
                            inlined |= choice.best_leaves(storage)
            op = op if nest is op.nest else op.with_nest(nest)
            producers.update(dict.fromkeys(own, op))
            read.update(op.reads)
        ops.append(op)
    return dataclasses.replace(program, ops=tuple(ops), inlined=frozenset(inlined))


class _Choice:
    """Whether a consumer reads `value`, or computes it; and if so, from what."""

    def __init__(
        self,
        producer: Nest,
        consumer: Nest,
        value: Storage,
        fixed: Collection[Storage],
        stored: Collection[Storage],
        forbidden: Collection[Storage],
    ) -> None:
        self.producer, self.consumer, self.value = producer, consumer, value
        self.fixed, self.stored, self.forbidden = fixed, stored, forbidden
        self.made = {statement.target: statement for statement in producer.statements}
        self.already_read = set(consumer.reads) - {value}
        self.leaves: dict[Storage, frozenset[Storage]] = {}

    def cost(self, leaves: Collection[Storage]) -> float:
        if any(leaf in self.forbidden for leaf in leaves):
            return float("inf")
        sizable = self.value.nbytes / 8  # per-channel operands stay in the cache
        return sum(s.nbytes for s in leaves if s not in self.already_read and s.nbytes > sizable)

    def best_leaves(self, storage: Storage) -> frozenset[Storage]:
        if storage not in self.leaves:
            statement, itself = self.made.get(storage), frozenset([storage])
            if statement is None or statement.reduce or not all(statement.out.strides):
                self.leaves[storage] = itself
            else:
                deeper = frozenset[Storage]().union(*map(self.best_leaves, statement.sources()))
                margin = self.cost(deeper) - self.cost(itself)
                stops = margin > 0 or (margin == 0 and storage in self.fixed)
                self.leaves[storage] = itself if stops and storage in self.stored else deeper
        return self.leaves[storage]

    def inlined(self) -> Nest | None:
        refs = {r for s in self.consumer.statements for r in s.inputs if r.storage is self.value}
        if len(refs) != 1 or not all((link := refs.pop()).strides) or not link.strides:
            return None
        leaves = self.best_leaves(self.value)
        if self.value in leaves:
            return None
        # The copies get names of their own, so that every storage still has one writer.
        piece = self.producer.needed_for([self.value], leaves)
        names = {s.target: dataclasses.replace(s.target) for s in piece.statements}

        def renamed(statement: Statement, among: Collection[Storage]) -> Statement:
            def rename(ref: Ref) -> Ref:
                new = ref.storage is not None and ref.storage in among and names[ref.storage]
                return ref._replace(storage=new) if new else ref

            return statement.with_refs(rename)

        first = Nest(piece.shape, tuple(renamed(s, names) for s in piece.statements))
        statements = tuple(renamed(s, [self.value]) for s in self.consumer.statements)
        link = link._replace(storage=names[self.value])
        return merge(first, first.statements[-1].out, Nest(self.consumer.shape, statements), link)
