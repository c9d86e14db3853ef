"""Turn a region into loops over tiles of its axis, one in forward and one in backward.

What only the region reads shrinks to a tile. It reads and fills other tensors through windows, and
adds to its sums in place. Backward's loop makes the large tensors of forward's again.

The tile at the end of the axis, which may be short, runs first and starts the sums. The loop over
the others then has constant sizes, and only its number of trips depends on the call.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ...ir import (
    END,
    REPEAT,
    TILES,
    Form,
    Op,
    Place,
    Program,
    Storage,
    Symbols,
    View,
    Window,
    hint,
    is_symbolic,
    needed_ops,
    views,
)
from ...ir.symbolic import split
from ...ops.base.builder import COPY, Builder, accumulator
from ...ops.base.terms import term
from ...ops.running_sums import into_total, sums_in_place
from .regions import Queue, Region
from .samples import view_of


class _Tile(NamedTuple):
    length: int  # in samples
    start: int
    stride: int  # from one trip to the next
    adds: bool  # to the sums, which another tile has started


def rolled(
    program: Program, region: Region, length: int, kept: Collection[Storage] = ()
) -> Program | None:
    """With tiles of so many samples. None if a result cannot be filled in tile by tile."""
    wanted = {s for op in program.ops if op not in region.ops for s in op.reads}
    wanted.update(kept, (view.storage for view in program.outputs))
    forward, backward = ([op for op in region.ops if op.backward is b] for b in (False, True))
    unsafe = program.off_limits | program.tables
    again = [
        op
        for op in forward
        if (op.checkpointed or not region.large.isdisjoint(op.writes))
        and unsafe.isdisjoint(op.reads)
    ]
    ops = program.ops
    for own, recomputed in ((backward, again), (forward, [])):
        loop = _Loop(Builder(program.device), region, own, recomputed, wanted)
        if not loop.can_fill():
            return None
        if loop.given:
            made = loop.ops(length, program.symbols)
            wanted.update(made[0].reads)
            ops = _in_place_of(ops, own, made)
        elif own:
            ops = _in_place_of(ops, own, [])
    return dataclasses.replace(program, ops=ops)


def one_loop(
    program: Program,
    region: Region,
    length: int,
    wanted: Collection[Storage],
    overwritten: Mapping[Storage, Storage],
) -> list[Op]:
    """The region's ops as they are, and those that round its sums.

    `overwritten` has, for a result, the input whose memory it takes over. The tiles then read that
    input through the result's windows, each before it is filled.
    """
    loop = _Loop(Builder(program.device), region, list(region.ops), [], set(wanted))
    loop.homes = {source: result for result, source in overwritten.items()}
    tiles, *rest = loop.ops(length, program.symbols)
    reads, reuses = (*tiles.reads, *overwritten.values()), tuple(overwritten.items())
    return [dataclasses.replace(tiles, reads=reads, reuses=reuses), *rest]


def _in_place_of(ops: tuple[Op, ...], old: Sequence[Op], new: Sequence[Op]) -> tuple[Op, ...]:
    """Other ops among the old ones run before the new ones or, if they must wait, after them."""
    start, stop, inside = ops.index(old[0]), ops.index(old[-1]) + 1, set(old)
    before, after, queue = list[Op](), list[Op](), Queue()
    for op in ops[start:stop]:
        if op in inside:
            queue.add(op)
        elif queue.delays(op):
            queue.add(op)
            after.append(op)
        else:
            before.append(op)
    return (*ops[:start], *before, *new, *after, *ops[stop:])


def _last_length(batch: int, length: int, symbols: Symbols) -> int:
    if not is_symbolic(batch):
        return (batch - 1) % length + 1
    # A symbolic size is at least 2. Its hint is the most that it can be, so that room is left.
    return symbols.atom(f"(({batch - 2!r}) % {length} + 2)", length + 1)


class _Loop:
    def __init__(
        self, b: Builder, region: Region, own: list[Op], again: list[Op], wanted: set[Storage]
    ) -> None:
        """`again` are the ops of forward that a tile of backward may repeat."""
        self.b, self.region, self.own, self.members = b, region, own, [*again, *own]
        results = (
            (view_of(op, operand), place)
            for op in own
            for operand, place in region.ops[op].items()
            if operand.storage in op.writes and operand.storage in wanted
        )
        self.given = {view.storage: view for view, _ in results}
        self.totals: dict[Storage, View] = {}  # flat, and in full precision
        self.homes: dict[Storage, Storage] = {}  # for an input, the result that has its memory
        b.name = "total"
        for storage, view in self.given.items():
            if storage not in region.steps:
                flat, dtype = storage.flat(view.dtype), accumulator(view.dtype)
                self.totals[storage] = flat if dtype is view.dtype else b.like(flat, dtype)
        self.inner = {
            s for op in self.members for s in op.writes if s in region.steps or not region.ops[op]
        }

    def can_fill(self) -> bool:
        """Whether each sample's part of each result lies in one piece."""
        steps, batch = self.region.steps, self.region.batch
        return all(
            storage.size == steps[storage] * batch * view.dtype.itemsize
            for storage, view in self.given.items()
            if storage in steps
        )

    def ops(self, length: int, symbols: Symbols) -> list[Op]:
        """The loop, and those that round its sums."""
        b, batch, first = self.b, self.region.batch, self.own[0]
        last = _last_length(batch, length, symbols)
        trips = (batch - 1 - is_symbolic(batch)) // length
        once = []
        if self.totals or last != length:
            once = _Body(self, _Tile(last, batch - last, 0, False)).ops()
        repeated = _Body(self, _Tile(length, 0, length, True)).ops()
        results = [self.totals.get(s) or s.flat(view.dtype) for s, view in self.given.items()]
        writes = tuple(view.storage for view in results)
        made = {s for op in repeated for s in op.writes}.union(writes)
        reads = tuple(dict.fromkeys(s for op in repeated for s in op.reads if s not in made))

        b.ops, b.origin, b.backward, b.name = [], first.origin, first.backward, "tiles"
        b.checkpointed = first.checkpointed
        b.emit(REPEAT, (trips + (not once), hint(batch) / length), (), name="repeat")
        b.emit(END, (), (), reads=reads + writes, name="end")
        body, b.ops = (*once, b.ops[0], *repeated, b.ops[1]), []
        b.emit(TILES, (), results, reads=reads, body=body)
        b.name = "round"
        for storage, total in self.totals.items():
            if total.storage is not storage:
                b.assign((storage.flat(self.given[storage].dtype), term(total)))
        return b.ops


class _Body:
    """The region's ops on one tile."""

    def __init__(self, loop: _Loop, tile: _Tile) -> None:
        self.loop, self.tile, self.batch = loop, tile, loop.region.batch
        self.pieces: dict[Storage, Storage] = {}
        self.windows: dict[tuple[Storage, int], Storage] = {}

    def ops(self) -> list[Op]:
        ops = [each for op in self.loop.members for each in self.on_tile(op)]
        filled = [s for op in ops for s in op.writes if s.window]
        needed = filter(None, needed_ops(reversed(ops), filled, tidy=True))
        return [op.reading_wholes() for op in needed][::-1]

    def window(self, view: View, step: int) -> View:
        """The view, moved to the tile. `step` is the bytes from one sample to the next."""
        whole, (length, start, stride, _) = view.storage, self.tile
        if (whole, step) not in self.windows:
            size = whole.size - (self.batch - length) * abs(step)
            where = Window(self.loop.homes.get(whole, whole), start * step, stride * step)
            self.windows[whole, step] = Storage(f"{whole}[tile]", size, whole.device, None, where)
        return dataclasses.replace(view, storage=self.windows[whole, step])

    def outer(self, view: View, place: Place | None) -> View:
        """The tile's share of a view whose storage stays whole."""
        if place is None:
            return view
        step = self.loop.region.steps.get(view.storage) if view.storage in self.loop.given else None
        step = step or view.strides[place.dim] * place.inner
        view = self.narrowed(view, place)
        return self.window(view, step * view.dtype.itemsize) if step else view

    def narrowed(self, view: View, place: Place) -> View:
        length = view.shape[place.dim] // self.batch * self.tile.length
        return views.narrow(view, place.dim, 0, length)

    def piece(self, view: View, place: Place | None) -> View:
        """The tile's share of a view, in a storage of the tile's own."""
        whole, batch, length = view.storage, self.batch, self.tile.length
        if whole not in self.pieces:
            size = -(-whole.size // batch) * length if place else whole.size
            self.pieces[whole] = Storage(f"{whole}/tile", size, whole.device)
        if place is None:
            return dataclasses.replace(view, storage=self.pieces[whole])
        period = view.strides[place.dim] * place.inner * batch

        def shrunk(distance: int) -> int:
            periods, rest = split(distance, period)
            return periods * (period // batch * length) + rest

        shape, strides = self.narrowed(view, place).shape, tuple(map(shrunk, view.strides))
        return View(self.pieces[whole], view.dtype, shape, strides, shrunk(view.offset))

    def on_tile(self, op: Op) -> list[Op]:
        loop = self.loop
        places = {view_of(op, operand): place for operand, place in loop.region.ops[op].items()}
        made = {s.target for s in op.nest.statements}.union(op.writes)
        given = {v: place for v, place in places.items() if v.storage in made & loop.given.keys()}
        in_place = sums_in_place(op) and None in given.values()

        def change(view: View) -> View:
            storage, place = view.storage, places.get(view)
            if in_place and storage in made:
                total = self.window(loop.totals[storage], 0)
                return dataclasses.replace(view, storage=total.storage, dtype=total.dtype)
            allocated = storage in self.pieces or (storage in made and op.form is Form.ALLOCATES)
            if place and storage in loop.given and not allocated:
                return self.outer(view, place)
            is_inner = storage in made or storage in loop.inner
            return self.piece(view, place) if is_inner else self.outer(view, place)

        piece = op.with_views(change)
        if op.form is Form.LOOP and places:
            along = next((view, place) for view, place in places.items() if place)
            piece = dataclasses.replace(
                piece, nest=piece.nest._replace(shape=self.narrowed(*along).shape)
            )
        if in_place:
            return [into_total(piece, self.tile.adds)]
        b = loop.b
        b.ops, b.origin, b.backward = [piece], op.origin, op.backward
        for view, place in given.items():
            if place is None:
                part, total = self.pieces[view.storage], self.window(loop.totals[view.storage], 0)
                b.name, value = "add_up", term(part.flat(view.dtype))
                b.assign((total, value + _again(total) if self.tile.adds else value))
            elif view.storage in self.pieces:
                b.call(COPY, (self.piece(view, place),), self.outer(view, place), name="gather")
        return b.ops


def _again(view: View) -> View:
    """The same memory under another name, as a loop cannot read the storage that it writes."""
    return dataclasses.replace(view, storage=dataclasses.replace(view.storage))
