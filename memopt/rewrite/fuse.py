"""Merge loops that share a tensor, so that it is passed in registers or read only once.

One pass in program order. A loop moves up to join an earlier one, or pulls an earlier one down to
itself. Across a library call it does so only if that keeps no more memory alive.
"""

import bisect
import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ..ir import Form, Nest, Op, Program, Ref, Storage
from ..ops.base.merge import merge

_NO_OBSTACLE = (Form.LOOP, Form.DELIVERS)


@dataclass(eq=False)
class _Group:
    op: Op
    position: int
    names: tuple[str, ...]
    merged_into: "_Group | None" = None

    def current(self) -> "_Group":
        group = self
        while group.merged_into is not None:
            group = group.merged_into
        return group


def fuse(program: Program) -> Program:
    return dataclasses.replace(program, ops=_Fusion(program).ops())


def _bytes(storages: Iterable[Storage]) -> int:
    return sum(storage.nbytes for storage in storages)


def _refs(nest: Nest) -> Iterator[Ref]:
    for statement in nest.statements:
        yield from (statement.out, *statement.inputs)


class _Fusion:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.writer: dict[Storage, _Group] = {}
        self.readers: dict[Storage, list[_Group]] = defaultdict(list)
        self.last_read = {s: at for at, op in enumerate(program.ops) for s in op.reads}
        self.last_read |= {view.storage: len(program.ops) for view in program.outputs}
        self.calls = [at for at, op in enumerate(program.ops) if op.form not in _NO_OBSTACLE]

    def ops(self) -> tuple[Op, ...]:
        groups = []
        for position, op in enumerate(self.program.ops):
            group = _Group(op, position, (op.name,))
            groups.append(group)
            self.writer.update(dict.fromkeys(op.writes, group))
            for storage in op.reads:
                self.readers[storage].append(group)
            if op.form is Form.LOOP:
                for storage, other in self.neighbours(group):
                    self.join(other.current(), group.current(), storage, position)
        remaining = sorted((g for g in groups if g.merged_into is None), key=lambda g: g.position)
        return tuple(
            dataclasses.replace(g.op, name="+".join(g.names), fused=g.op.fused or len(g.names) > 1)
            for g in remaining
        )

    def neighbours(self, group: _Group) -> list[tuple[Storage, _Group]]:
        """Loops that write what this one reads, latest first; then those that read it too."""
        reads = group.op.reads
        writers = [(s, self.writer[s].current()) for s in reads if s in self.writer]
        writers.sort(key=lambda pair: -pair[1].position)
        return writers + [(s, self.readers[s][-2]) for s in reads if len(self.readers[s]) > 1]

    def join(self, first: _Group, second: _Group, link: Storage, now: int) -> None:
        if first.position > second.position:
            first, second = second, first
        a, b = first.op, second.op
        if first is second or a.backward != b.backward or not a.form is b.form is Form.LOOP:
            return
        if self.can_rise(second, first, now):
            keeper, leaver = first, second
        elif self.can_sink(first, second, now):
            keeper, leaver = second, first
        else:
            return
        links = [next(ref for ref in _refs(op.nest) if ref.storage is link) for op in (a, b)]
        if link not in a.writes and not all(links[0].strides + links[1].strides):
            return
        merged = merge(a.nest, links[0], b.nest, links[1])
        if merged is not None:
            marks: Any = {
                "checkpointed": a.checkpointed or b.checkpointed,
                "adds": a.adds or b.adds,
            }
            keeper.op = dataclasses.replace(a, **marks).with_nest(merged)
            keeper.names = tuple(dict.fromkeys(first.names + second.names))
            leaver.merged_into = keeper

    def adjacent(self, first: _Group, second: _Group) -> bool:
        return bisect.bisect(self.calls, first.position) == bisect.bisect(
            self.calls, second.position
        )

    def can_rise(self, second: _Group, first: _Group, now: int) -> bool:
        op = second.op
        before = [self.writer[s] for s in op.reads if s in self.writer]
        before += [g for s in op.writes if s.replaces for g in self.readers[s.replaces]]
        if any(g.current().position > first.position and g.current() is not second for g in before):
            return False
        if self.adjacent(first, second):
            return True
        touched = {*first.op.reads, *first.op.writes}
        gained = _bytes(s for s in op.reads if s not in touched) + self.escaping(op, now)
        freed = _bytes(s for s in op.reads if s in touched and self.last_read[s] <= now)
        return gained <= freed + _bytes(op.reads) // 8

    def can_sink(self, first: _Group, second: _Group, now: int) -> bool:
        op = first.op
        if op.effect or self.program.mutated.intersection(op.reads):
            return False
        after = (g.current() for storage in op.writes for g in self.readers[storage])
        if any(first.position < g.position < second.position for g in after):
            return False
        held = _bytes(
            s for s in op.reads if s in self.writer and self.last_read[s] < second.position
        )
        freed = _bytes(s for s in op.writes if self.last_read.get(s, 0) >= second.position)
        return self.adjacent(first, second) or held <= 1.125 * freed

    def escaping(self, op: Op, now: int) -> int:
        return _bytes(s for s in op.writes if self.last_read.get(s, 0) > now)
