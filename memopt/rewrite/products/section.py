"""Ops that run one after another, while they are being replaced: a program's, or a tile's."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from ...ir import Form, Nest, Op, Program, Storage
from ...kernels.product_tiling import is_feasible
from ...ops.base.builder import Builder
from ...ops.product_loops import Factors, emit

Seconds = Callable[[Op], float]
Change = Mapping[int, Sequence[Op]]  # what takes the place of some ops

_MARGIN = 1.125  # on bytes, for small operands beside the large ones
_LEAST_GAIN = 1e-5  # seconds. Less is not worth another kernel to compile


class Section:
    def __init__(
        self, program: Program, ops: Sequence[Op], wanted: Collection[Storage], seconds: Seconds
    ) -> None:
        """Later code reads what is `wanted`."""
        self.program, self.wanted, self.seconds = program, wanted, seconds
        self.places = [[op] for op in ops]  # the first op at a place is the one that may change
        self.inlined = set[Storage]()  # read by forward's arithmetic in backward
        self._readers = defaultdict[Storage, set[int]](set)
        self._overwritten = defaultdict[Storage, list[int]](list)
        for at, op in enumerate(ops):
            for storage in op.reads:
                self._readers[storage].add(at)
            targets = (s.replaces or (s.window and s.window.whole) for s in op.writes)
            for storage in filter(None, (op.continues, *targets)):
                if storage not in program.pieced:  # each of its bytes is written once
                    self._overwritten[storage].append(at)

    def ops(self) -> tuple[Op, ...]:
        return tuple(op for place in self.places for op in place)

    def readers(self, storage: Storage) -> list[int]:
        return sorted(self._readers[storage])

    def must_be_written(self, storage: Storage) -> bool:
        return storage in self.wanted or bool(storage.window or storage.replaces)

    def can_wait(self, sources: Iterable[Storage], start: int, stop: int, freed: int) -> bool:
        """Whether what an op reads at `start` may be read until `stop`, if that frees so much."""
        wholes, program = {each.whole for each in sources}, self.program
        if any(start < at <= stop for each in wholes for at in self._overwritten[each]):
            return False
        if self.places[start][0].backward != self.places[stop][0].backward and not (
            wholes.isdisjoint(program.off_limits) and wholes.isdisjoint(program.tables)
        ):
            return False
        held = (each for each in wholes if max(self._readers[each], default=start) < stop)
        between = (op for place in self.places[start + 1 : stop] for op in place)
        calls = (op for op in between if op.form not in (Form.LOOP, Form.DELIVERS))
        return sum(each.nbytes for each in held) <= _MARGIN * freed or not any(calls)

    def as_loops(self, op: Op, factors: Factors) -> list[Op]:
        b = Builder(self.program.device)
        loops = b.in_place_of(op)
        emit(b, factors)
        return [with_nest(each, each.nest, each.writes) for each in loops]

    def gain(self, change: Change) -> float:
        before = sum(self.seconds(op) for at in change for op in self.places[at])
        return before - sum(self.seconds(op) for ops in change.values() for op in ops)

    def pays(self, change: Change) -> bool:
        loops = (
            op.kind.run(op)[0].loop for ops in change.values() for op in ops if op.nest.products
        )
        return self.gain(change) > _LEAST_GAIN and all(map(is_feasible, loops))

    def apply(self, change: Change, source: int) -> None:
        """Some of the arithmetic at `source` has moved to the other places."""
        forward = self.places[source][0]
        for at, ops in change.items():
            for storage in (s for op in self.places[at] for s in op.reads):
                self._readers[storage].discard(at)
            for storage in (s for op in ops for s in op.reads):
                self._readers[storage].add(at)
            if ops and ops[0].backward and not forward.backward:
                self.inlined.update(set(forward.reads).intersection(ops[0].reads))
            self.places[at] = list(ops)


def with_nest(op: Op, nest: Nest, stored: Collection[Storage], name: str = "") -> Op:
    """As `Op.with_nest`, but an op that touches a window reads the storage behind it."""
    new = op.with_nest(nest, stored).reading_wholes()
    return dataclasses.replace(new, name=name or op.name, fused=op.fused or bool(name))
