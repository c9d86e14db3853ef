"""Concatenate in place: the parts are written into slices of one buffer, and no op joins them.

Concatenations that lie inside a later one, as in a dense block, are slices of its buffer too. With
`ab = cat(a, b)` and `abc = cat(a, b, c)`, each of the three is written once, and `ab`'s readers
step over the room for `c`. The first part makes the buffer, and the others write windows of it.
"""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..ir import Form, Op, Program, Storage, View, Window, views
from ..ops.base.builder import Builder
from ..ops.base.merge import merge
from ..ops.concatenation import as_matrices
from .products.section import with_nest

_SMALLEST = 1 << 20  # bytes of a buffer
_WORTH_A_SEARCH = 0.01  # of the bytes that a program writes
_NEAR = 4  # times a buffer's bytes: it is made early only if no more is written meanwhile


def with_concatenation_in_place(program: Program, kept: Collection[Storage]) -> Program:
    """What is `kept` must still be written."""
    if program.symbolic or program.streamed:
        return program
    pieced, slices = dict[Storage, Op](), list[Op]()

    def rewritten(ops: Sequence[Op], wanted: Collection[Storage]) -> tuple[Op, ...]:
        if not (cats := _cats(ops, wanted)):
            return tuple(ops)
        section = _Section(ops)
        section.rewrite(cats)
        pieced.update(section.pieced)
        slices.extend(section.slices)
        return section.ops(wanted)

    def with_new_body(op: Op) -> Op:
        if not op.body:
            return op
        start = op.repeats_at
        once, repeated = op.body[:start], op.body[start:]
        later = {storage for each in repeated for storage in each.reads}
        body = (*rewritten(once, later), *rewritten(repeated, ()))
        return op if body == op.body else dataclasses.replace(op, body=body)

    wanted = {*kept, *(view.storage for view in program.outputs)}
    ops = rewritten(list(map(with_new_body, program.ops)), wanted)
    written = (s for op in program.ops for each in op.body or [op] for s in each.writes)
    spared = sum(op.writes[0].nbytes for op in (*pieced.values(), *slices))
    if spared <= _WORTH_A_SEARCH * sum(each.nbytes for each in written if not each.window):
        return program
    return dataclasses.replace(program, ops=ops, pieced=pieced, slices=tuple(slices))


class _Cat(NamedTuple):
    """Of matrices, side by side."""

    at: int
    op: Op
    out: View
    parts: tuple[View, ...]  # those that are concatenations themselves give way to their own
    given: tuple[View, ...]  # as the op has them

    def start_in(self, other: "_Cat") -> int | None:
        """How many of the other's parts come before these, if it has them all in a row."""
        count = len(self.parts)
        starts = range(len(other.parts) - count + 1)
        return next((n for n in starts if other.parts[n : n + count] == self.parts), None)

    def slice(self, start: int, count: int) -> View:
        """Of the result, for so many parts."""
        widths = [part.shape[1] for part in self.parts[: start + count]]
        return views.narrow(self.out, 1, sum(widths[:start]), sum(widths[start:]))


def _cats(ops: Sequence[Op], wanted: Collection[Storage]) -> list[_Cat]:
    cats: dict[View, _Cat] = {}
    for at, op in enumerate(ops):
        if op.backward or not (matrices := as_matrices(op)):
            continue
        *given, out = matrices
        if out.storage not in wanted and not out.storage.window:
            nested = (cats[part].parts if part in cats else [part] for part in given)
            cats[out] = _Cat(at, op, out, tuple(itertools.chain(*nested)), tuple(given))
    return list(cats.values())


class _Section:
    """Ops that run one after another: a program's, or a tile's."""

    def __init__(self, ops: Sequence[Op]) -> None:
        self.places = [[op] for op in ops]
        self.pieced: dict[Storage, Op] = {}
        self.slices: list[Op] = []
        self.passed_on: set[Storage] = set()  # parts that reach their slice in registers
        self.writer = {storage: at for at, op in enumerate(ops) for storage in op.writes}
        self.written = [0, *itertools.accumulate(sum(s.nbytes for s in op.writes) for op in ops)]
        self.readers = defaultdict[Storage, set[int]](set)
        for at, op in enumerate(ops):
            for storage in op.reads:
                self.readers[storage].add(at)

    def ops(self, wanted: Collection[Storage]) -> tuple[Op, ...]:
        ops = [op for place in self.places for op in place]
        unread = self.passed_on.difference(wanted, *(op.reads for op in ops))
        return tuple(
            op if unread.isdisjoint(op.writes) else with_nest(op, op.nest, set(op.writes) - unread)
            for op in ops
        )

    def rewrite(self, cats: list[_Cat]) -> None:
        while cats:
            if (last := cats.pop()).out.nbytes < _SMALLEST:
                continue
            inner = [each for each in cats if each.start_in(last) is not None]
            if inner and self._can_grow(last, inner):
                cats = [each for each in cats if each.start_in(last) is None]
                self._grow(last, inner)
            else:
                self._fill(last._replace(parts=last.given))

    def _can_grow(self, last: _Cat, inner: Sequence[_Cat]) -> bool:
        """Such a buffer is kept for backward, which the inside of a checkpoint must not be."""
        joining = {each.at for each in (*inner, last)}
        return not any(each.op.checkpointed for each in (*inner, last)) and all(
            _moved(op, cat, last)
            for cat in inner
            for at in self.readers[cat.out.storage] - joining
            for op in self.places[at]
        )

    def _grow(self, last: _Cat, inner: Sequence[_Cat]) -> None:
        """Its parts are made from it, so it cannot be made again from those."""
        cats, filled = [*inner, last], set[int]()
        results = {cat.out.storage for cat in cats}
        for cat in cats:
            self.places[cat.at] = []
        for cat in cats:
            start = cat.start_in(last) or 0
            for number in sorted(set(range(start, start + len(cat.parts))) - filled):
                # A loop that makes the part, or the next that reads it, may write the slice too.
                hosts = self.writer.get(last.parts[number].storage, -1), cat.at + 1
                free = (
                    at
                    for at in hosts
                    if cats[0].at < at < len(self.places)
                    and all(results.isdisjoint(op.reads) for op in self.places[at])
                )
                self._write(last, number, [*free] * bool(filled), cat.at, bool(filled))
                filled.add(number)
        for cat in inner:
            for at in self.readers[cat.out.storage]:
                self.places[at] = [_moved(op, cat, last) or op for op in self.places[at]]
            own = last.slice(cat.start_in(last) or 0, len(cat.parts))
            self.slices.append(_copy(cat.op, own, cat.out))
        lasting = dataclasses.replace(last.op.kind, recomputable=False)
        self.pieced[last.out.storage] = dataclasses.replace(last.op, kind=lasting)

    def _fill(self, cat: _Cat) -> None:
        """If loops make most of its parts. When it is made again, the op still joins them."""
        near, places = self.written[cat.at] - _NEAR * cat.out.nbytes, []
        for number, part in enumerate(cat.parts):
            at = self.writer.get(part.storage, cat.at)
            copy = _copy(cat.op, part, cat.slice(number, 1))
            direct = self.written[at] >= near and at not in places and self._joined(at, copy)
            places.append(at if direct else cat.at)
        if places.count(cat.at) > min(2, len(places) // 2):
            return
        self.places[cat.at] = []
        for turn, (at, number) in enumerate(sorted(zip(places, itertools.count()))):
            self._write(cat, number, [at] * (at != cat.at), cat.at, bool(turn))
        self.pieced[cat.out.storage] = cat.op

    def _write(self, cat: _Cat, number: int, hosts: list[int], latest: int, is_made: bool) -> None:
        """A part into its slice: by the first of these loops that can, or else by a new one."""
        part, target = cat.parts[number], cat.slice(number, 1)
        copy = _copy(cat.op, part, _window(target) if is_made else target)
        for at in hosts:
            if joined := self._joined(at, copy):
                self.places[at] = [joined]
                if part.storage in joined.writes and not (
                    part.storage.window or part.storage.replaces
                ):
                    self.passed_on.add(part.storage)
                return
        self.places[latest].append(copy)
        self.readers[part.storage].add(latest)

    def _joined(self, at: int, copy: Op) -> Op | None:
        if len(self.places[at]) != 1 or (host := self.places[at][0]).form is not Form.LOOP:
            return None
        (source,) = copy.nest.statements[0].inputs
        refs = (ref for each in host.nest.statements for ref in (each.out, *each.inputs))
        link = next((ref for ref in refs if ref.storage is source.storage), None)
        if link is None or link.dtype != source.dtype or 0 in link.strides or host.backward:
            return None
        if host.continues or (nest := merge(host.nest, link, copy.nest, source)) is None:
            return None
        return with_nest(host, nest, [*host.writes, *copy.writes], f"{host.name}+cat")


def _window(view: View) -> View:
    whole, start = view.storage, view.offset * view.dtype.itemsize
    window = Window(whole, start, 0)
    storage = Storage(f"{whole}[{view.offset}:]", whole.size - start, whole.device, None, window)
    return dataclasses.replace(view, storage=storage, offset=0)


def _copy(like: Op, source: View, target: View) -> Op:
    b = Builder(source.device)
    b.name, b.origin, b.checkpointed = "cat", like.origin, like.checkpointed
    b.copy(source, target)
    (op,) = b.ops
    return with_nest(op, op.nest, op.writes)


def _moved(op: Op, cat: _Cat, last: _Cat) -> Op | None:
    """The op, reading the concatenation's slice instead. cuDNN would copy that, so only a loop."""
    if cat.out.storage not in op.reads:
        return op
    if op.form is not Form.LOOP:
        return None
    new, found = last.slice(cat.start_in(last) or 0, len(cat.parts)), list[View | None]()

    def change(view: View) -> View:
        if view.storage is cat.out.storage:
            found.append(views.on_source(view, cat.out, new) if view.dtype == new.dtype else None)
            return found[-1] or view
        return view

    moved = op.with_views(change)
    return None if None in found else with_nest(moved, moved.nest, moved.writes)
