"""Run part of a graph on one slice of the batch after another, so that its tensors are smaller.

The region is unrolled. Its inner tensors shrink, what it reads from outside is sliced, and what it
gives out is filled in piece by piece, or summed.
"""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from ..ir import Form, Nest, Op, Program, Ref, Storage, View, views_in
from ..kernels.concatenate import Concatenate
from ..kernels.log_sum_exp import LogSumExp
from ..kernels.max_pool import MaxPool
from . import nests, views
from .builder import Builder, accumulator, copy_into
from .library import materialize
from .samples import Place, Places, as_view, places
from .terms import term


class Region(NamedTuple):
    batch: int
    ops: dict[Op, Places]
    steps: dict[Storage, int]  # of what the ops write, sums aside


def _shape(op: Op, operand: View | Ref) -> View:
    return as_view(operand, op.body.shape) if isinstance(operand, Ref) else operand


class _Queue:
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
    queue = _Queue()
    for index, op in enumerate(program.ops):
        if index == program.boundary:
            late, queue = set(), _Queue()
        if late.isdisjoint(op.reads) and admits(op) and (found := places(op, known, batch)):
            own = {*region.steps.keys() & op.reads, *op.writes}
            outer = [(_shape(op, v), p) for v, p in found.items() if p and v.storage not in own]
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
    rows = [op.args[0] for op in program.ops if isinstance(op.body, LogSumExp)]
    logits = max(rows, key=lambda view: view.nbytes, default=None)
    makers = [op for op in program.ops if logits and logits.storage in op.writes and op.flops]
    largest = max((s.nbytes for op in program.ops for s in op.writes), default=0)
    if logits is None or 2 * logits.nbytes < largest or not makers or len(makers[0].args) < 2:
        return None

    def is_large(op: Op) -> bool:
        return any(2 * s.nbytes >= logits.nbytes for s in (*op.reads, *op.writes))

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


def split(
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


class _Unroller:
    def __init__(self, program: Program, region: Region, parts: int) -> None:
        self.region, self.b = region, Builder(program.device)
        size = -(-region.batch // parts)
        self.slices = [range(n, min(n + size, region.batch)) for n in range(0, region.batch, size)]
        self.wanted = {s for op in program.ops if op not in region.ops for s in op.reads}
        self.wanted |= {view.storage for view in program.outputs}
        self.pieces: dict[tuple[Storage, int], Storage] = {}
        self.so_far: dict[Storage, Any] = {}

    def results(self, op: Op) -> Iterator[tuple[View, Place | None]]:
        found = self.region.ops[op].items()
        return ((_shape(op, v), place) for v, place in found if v.storage in op.writes)

    def can_assemble(self) -> bool:
        loops = [op for op in self.region.ops if op.form is Form.LOOP]
        if len(self.slices[-1]) == 1 and any(
            None in self.region.ops[op].values() and self.region.batch in op.body.shape
            for op in loops
        ):
            return False  # a sum over one sample would no longer be a reduction
        given = {s for op in self.region.ops for s in op.writes if s in self.wanted}
        return given <= {
            view.storage
            for op in self.region.ops
            for view, place in self.results(op)
            if place is None or view.storage.nbytes == self.period(view) * view.dtype.itemsize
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
        queue = _Queue()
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
            share = len(self.slices[part]) if scaled else self.region.batch
            nbytes = -(-storage.nbytes * share // self.region.batch)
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
        length = view.shape[place.dim] // batch * len(samples)
        if not inner:
            return views.narrow(view, place.dim, samples.start * place.inner, length)
        period = view.strides[place.dim] * place.inner * batch

        def shrunk(distance: int) -> int:
            return distance // period * (period // batch * len(samples)) + distance % period

        shape = (*view.shape[: place.dim], length, *view.shape[place.dim + 1 :])
        storage = self.piece(view.storage, part, True)
        return View(
            storage, view.dtype, shape, tuple(map(shrunk, view.strides)), shrunk(view.offset)
        )

    def sliced(self, op: Op, part: int) -> list[Op]:
        found = self.region.ops[op]
        made = {s.target for s in op.body.statements} if op.form is Form.LOOP else set(op.writes)

        def change(view: View, key: Any = None) -> View:
            inner = view.storage in made or view.storage in self.region.steps
            return self.narrowed(view, found.get(key or view), part, inner)

        if op.form is Form.LOOP:
            piece = self.sliced_loop(op, found, part, change)
        else:
            args, kwargs, results = materialize((op.args, dict(op.kwargs), op.results), change)
            piece = dataclasses.replace(
                op,
                body=_resized(op.body, args, results),
                args=tuple(args),
                kwargs=kwargs,
                results=tuple(results),
                reads=tuple(dict.fromkeys(view.storage for view in views_in([args, kwargs]))),
                writes=tuple(view.storage for view in views_in(results)),
                flops=op.flops * len(self.slices[part]) // self.region.batch,
                scratch=op.scratch * len(self.slices[part]) // self.region.batch,
                reuses=(),
            )
        given = [(view, place) for view, place in self.results(op) if view.storage in self.wanted]
        return [piece, *(each for pair in given for each in self.give(op, *pair, part))]

    def sliced_loop(self, op: Op, found: Places, part: int, change: Callable[..., View]) -> Op:
        shape = op.body.shape
        dim = next(place.dim for place in found.values() if place is not None)
        length = shape[dim] // self.region.batch * len(self.slices[part])

        def moved(ref: Ref) -> Ref:
            if ref.storage is not None:
                view = change(as_view(ref, shape), ref)
                ref = Ref(view.storage, view.dtype, view.strides, view.offset)
            return ref._replace(strides=ref.strides[:dim] + ref.strides[dim + (length == 1) :])

        sizes = shape[:dim] + (length,) * (length > 1) + shape[dim + 1 :]
        statements = [nests.with_refs(statement, moved) for statement in op.body.statements]
        stored = [self.pieces[storage, part] for storage in op.writes]
        return nests.as_op(op, Nest(sizes, tuple(statements)), stored)

    def give(self, op: Op, view: View, place: Place | None, part: int) -> list[Op]:
        """Add one slice's result to what the rest of the graph reads."""
        b, whole, last = self.b, view.storage, part == len(self.slices) - 1
        b.ops, b.origin, b.backward, b.name = [], op.origin, op.backward, "gather"
        piece = _flat(self.pieces[whole, part], view)
        before = self.so_far.get(whole)
        if place is None:
            total = _flat(whole, view) if last else b.new(piece.shape, accumulator(view.dtype))
            b.assign((total, term(piece) if before is None else term(before) + piece))
            self.so_far[whole] = total
            return [nests.as_op(b.ops[0], b.ops[0].body, [total.storage])]
        now = self.so_far[whole] = whole if last else dataclasses.replace(whole)
        start = self.slices[part].start * self.region.steps[whole]
        b.fill(copy_into, (piece,), views.narrow(_flat(now, view), 0, start, piece.numel))
        reads = b.ops[0].reads + (() if before is None else (before,))
        return [dataclasses.replace(b.ops[0], reads=reads, once=True, continues=before)]


def _flat(storage: Storage, like: View) -> View:
    return View(storage, like.dtype, (storage.nbytes // like.dtype.itemsize,), (1,))


def _resized(body: Any, args: list[View], results: list[View]) -> Any:
    if isinstance(body, LogSumExp):
        return dataclasses.replace(body, rows=args[0].shape[0], row_stride=args[0].strides[0])
    if isinstance(body, Concatenate):
        return dataclasses.replace(body, rows=results[0].shape[0])
    if isinstance(body, MaxPool):
        geometry: Mapping[str, Any] = {"shape": args[0].shape, "strides": args[0].strides}
        pooled: Mapping[str, Any] = {
            "pooled_shape": results[0].shape,
            "pooled_strides": results[0].strides,
        }
        return MaxPool(dataclasses.replace(body.pooling, **geometry, **pooled))
    return body
