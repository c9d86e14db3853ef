"""Run part of a graph on one slice of the batch after another, so that its tensors are smaller.

The region is unrolled. Its inner tensors shrink, what it reads from outside is sliced, and what it
gives out is filled in piece by piece, or summed.
"""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from ...ir import (
    Form,
    Nest,
    Op,
    Place,
    Places,
    Program,
    Ref,
    Storage,
    View,
    hint,
    is_symbolic,
    map_views,
    views,
    views_in,
)
from ...ir.symbolic import require, split
from ...ops.base.builder import Builder, accumulator
from ...ops.base.terms import term
from ...ops.housekeeping import GATHER
from .regions import Queue, Region, view_of
from .samples import as_view


def unrolled(
    program: Program, region: Region, parts: int, kept: Collection[Storage] = ()
) -> Program | None:
    """None if something that the region gives out cannot be filled in by slices."""
    unroller = _Unroller(program, region, parts)
    unroller.wanted.update(kept)
    if not region.ops or not unroller.can_assemble():
        return None
    phases = program.ops[: program.boundary], program.ops[program.boundary :]
    return dataclasses.replace(
        program, ops=tuple(op for ops in phases for op in unroller.phase(ops))
    )


class _Slice(NamedTuple):
    start: int
    length: int


def _slices(batch: int, parts: int) -> list[_Slice]:
    if not is_symbolic(batch):
        size = -(-batch // parts)
        return [_Slice(start, min(size, batch - start)) for start in range(0, batch, size)]
    # Their number is fixed, and each has two samples or more.
    parts = min(parts, hint(batch) // 2)
    require(batch >= 2 * parts)
    ends = [batch * part // parts for part in range(parts + 1)]
    return [_Slice(start, stop - start) for start, stop in itertools.pairwise(ends)]


class _Unroller:
    def __init__(self, program: Program, region: Region, parts: int) -> None:
        self.region, self.b = region, Builder(program.device)
        self.slices = _slices(region.batch, parts)
        self.wanted = {s for op in program.ops if op not in region.ops for s in op.reads}
        self.wanted |= {view.storage for view in program.outputs}
        self.pieces: dict[tuple[Storage, int], Storage] = {}
        self.so_far: dict[Storage, Any] = {}

    def results(self, op: Op) -> Iterator[tuple[View, Place | None]]:
        found = self.region.ops[op].items()
        return ((view_of(op, v), place) for v, place in found if v.storage in op.writes)

    def can_assemble(self) -> bool:
        loops = [op for op in self.region.ops if op.form is Form.LOOP]
        if self.slices[-1].length == 1 and any(
            None in self.region.ops[op].values() and self.region.batch in op.nest.shape
            for op in loops
        ):
            return False  # a sum over one sample would no longer be a reduction
        given = {s for op in self.region.ops for s in op.writes if s in self.wanted}
        return given <= {
            view.storage
            for op in self.region.ops
            for view, place in self.results(op)
            if place is None or view.storage.size == self.period(view) * view.dtype.itemsize
        }

    def period(self, view: View) -> int:
        return self.region.steps[view.storage] * self.region.batch

    def phase(self, ops: tuple[Op, ...]) -> list[Op]:
        """Other ops run within the first slice or, if they must wait for the others, at the end."""
        inside = [op for op in ops if op in self.region.ops]
        if not inside:
            return list(ops)
        stop = ops.index(inside[-1]) + 1
        first, after = [], list[Op]()
        queue = Queue()
        for op in ops[:stop]:
            if op in self.region.ops:
                first += self.sliced(op, 0)
                queue.add(op)
            elif queue.delays(op):
                after.append(op)
                queue.add(op)
            else:
                first.append(op)
        rest = [self.sliced(op, part) for part in range(1, len(self.slices)) for op in inside]
        return [*first, *itertools.chain(*rest), *after, *ops[stop:]]

    def piece(self, storage: Storage, part: int, scaled: bool) -> Storage:
        if (storage, part) not in self.pieces:
            share = self.slices[part].length if scaled else self.region.batch
            nbytes = -(-storage.size * share // self.region.batch)
            name = f"{storage.name}/{part}"
            self.pieces[storage, part] = Storage(name, nbytes, storage.device)
        return self.pieces[storage, part]

    def narrowed(self, view: View, place: Place | None, part: int, inner: bool) -> View:
        """A view's share of one slice. `inner` storages are the slice's own, and so are smaller."""
        samples, batch = self.slices[part], self.region.batch
        if place is None:
            return (
                dataclasses.replace(view, storage=self.piece(view.storage, part, False))
                if inner
                else view
            )
        length = view.shape[place.dim] // batch * samples.length
        if not inner:
            return views.narrow(view, place.dim, samples.start * place.inner, length)
        period = view.strides[place.dim] * place.inner * batch

        def shrunk(distance: int) -> int:
            periods, rest = split(distance, period)
            return periods * (period // batch * samples.length) + rest

        shape = (*view.shape[: place.dim], length, *view.shape[place.dim + 1 :])
        storage = self.piece(view.storage, part, True)
        return View(
            storage, view.dtype, shape, tuple(map(shrunk, view.strides)), shrunk(view.offset)
        )

    def sliced(self, op: Op, part: int) -> list[Op]:
        found = self.region.ops[op]
        made = {s.target for s in op.nest.statements} if op.form is Form.LOOP else set(op.writes)

        def change(view: View, key: Any = None) -> View:
            inner = view.storage in made or view.storage in self.region.steps
            return self.narrowed(view, found.get(key or view), part, inner)

        if op.form is Form.LOOP:
            piece = self.sliced_loop(op, found, part, change)
        else:
            args, kwargs, results = map_views((op.args, dict(op.kwargs), op.results), change)
            piece = dataclasses.replace(
                op,
                args=tuple(args),
                kwargs=kwargs,
                results=tuple(results),
                reads=tuple(dict.fromkeys(view.storage for view in views_in([args, kwargs]))),
                writes=tuple(view.storage for view in views_in(results)),
                reuses=(),
            )
        given = [(view, place) for view, place in self.results(op) if view.storage in self.wanted]
        return [piece, *(each for pair in given for each in self.give(op, *pair, part))]

    def sliced_loop(self, op: Op, found: Places, part: int, change: Callable[..., View]) -> Op:
        shape = op.nest.shape
        dim = next(place.dim for place in found.values() if place is not None)
        length = shape[dim] // self.region.batch * self.slices[part].length

        def moved(ref: Ref) -> Ref:
            if ref.storage is not None:
                view = change(as_view(ref, shape), ref)
                ref = Ref(view.storage, view.dtype, view.strides, view.offset)
            return ref._replace(strides=ref.strides[:dim] + ref.strides[dim + (length == 1) :])

        sizes = shape[:dim] + (length,) * (length > 1) + shape[dim + 1 :]
        statements = [statement.with_refs(moved) for statement in op.nest.statements]
        stored = [self.pieces[storage, part] for storage in op.writes]
        return op.with_nest(Nest(sizes, tuple(statements)), stored)

    def give(self, op: Op, view: View, place: Place | None, part: int) -> list[Op]:
        """Add one slice's result to what the rest of the graph reads."""
        b, whole, last = self.b, view.storage, part == len(self.slices) - 1
        b.ops, b.origin, b.backward, b.name = [], op.origin, op.backward, "gather"
        piece = self.pieces[whole, part].flat(view.dtype)
        before = self.so_far.get(whole)
        if place is None:
            total = whole.flat(view.dtype) if last else b.new(piece.shape, accumulator(view.dtype))
            b.assign((total, term(piece) if before is None else term(before) + piece))
            self.so_far[whole] = total
            return [b.ops[0].with_nest(b.ops[0].nest, [total.storage])]
        now = self.so_far[whole] = whole if last else dataclasses.replace(whole)
        start = self.slices[part].start * self.region.steps[whole]
        b.call(GATHER, (piece,), views.narrow(now.flat(view.dtype), 0, start, piece.numel))
        reads = b.ops[0].reads + (() if before is None else (before,))
        return [dataclasses.replace(b.ops[0], reads=reads, continues=before)]
