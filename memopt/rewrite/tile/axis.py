"""The axis along which a training step's large tensors divide: the batch, or one image's rows.

Each op is judged by itself, so that the planner can roll any run of ops into a loop.
"""

import dataclasses
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from ...ir import Op, Places, Program, Storage, View
from .regions import Region
from .roll import one_loop
from .samples import locate, places, view_of

_MOST_TILES = 8
_LARGE = 1 / 16  # of the largest tensor
_SMALLEST_TILE = 1 << 20  # bytes of the largest tensor


class OuterAxis:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.steady = set(program.resident)  # weights, their casts, sums and what follows
        results = []
        for op in program.ops[: program.boundary]:
            if self.steady.issuperset(op.reads):
                self.steady.update(op.writes)
            elif not op.body:
                results += [view for view in _views(op) if view.storage in op.writes]
        self.largest = max((view.storage.nbytes for view in results), default=0)
        self.count = _common_length([view for view in results if self._is_large(view)])
        self.most_tiles = min(_MOST_TILES, self.count, self.largest // _SMALLEST_TILE)
        self._steps: dict[Storage, int] = {}
        self._whole_pieces: set[Storage] = set()
        self._places: dict[Op, Places] = {}
        self._along: dict[Op, frozenset[Storage]] = {}

    def along(self, op: Op) -> frozenset[Storage]:
        """The storages that a tile of the op needs only a tile of. Empty if it cannot be tiled."""
        if not self._along:
            for each in self.program.ops:  # in order, so that writers settle the steps
                self._along[each] = self._judge(each)
        if op not in self._along:
            self._along[op] = self._judge(op)
        return self._along[op]

    def in_one_piece(self, storage: Storage) -> bool:
        """Whether each tile is one range of the storage's bytes."""
        return storage in self._whole_pieces

    def rolled(
        self,
        ops: Sequence[Op],
        tiles: int,
        wanted: Collection[Storage],
        overwritten: Mapping[Storage, Storage],
        backward: bool,
    ) -> list[Op]:
        steps = {s: self._steps[s] for op in ops for s in self.along(op).intersection(op.writes)}
        region = Region(self.count, {op: self._places[op] for op in ops}, steps)
        loop, *rest = one_loop(self.program, region, -(-self.count // tiles), wanted, overwritten)
        return [dataclasses.replace(op, backward=backward) for op in (loop, *rest)]

    def _is_large(self, view: View) -> bool:
        nbytes = view.nbytes * all(s or n == 1 for n, s in zip(view.shape, view.strides))
        return view.storage not in self.steady and nbytes > _LARGE * self.largest

    def _judge(self, op: Op) -> frozenset[Storage]:
        if op.reads and self.steady.issuperset(op.reads):
            self.steady.update(op.writes)
            return frozenset()
        if op.body or op.continues or not (views := _views(op)):
            return frozenset()
        known = {v.storage: self._steps[v.storage] for v in views if v.storage in self._steps}
        if not known and (widest := max(filter(self._is_large, views), key=_nbytes, default=None)):
            known[widest.storage] = self._outer_step(widest)
        if not (found := all(known.values()) and places(op, known, self.count)):
            return frozenset()
        placed = {view_of(op, operand): p for operand, p in found.items() if operand.storage}
        if not {view.storage for view in placed}.issuperset(op.writes):
            return frozenset()
        for view, place in placed.items():
            if place is None:
                continue
            if view.shape[place.dim] != place.inner * self.count and view.strides[place.dim]:
                return frozenset()
            step = view.strides[place.dim] * place.inner
            own = [(v, placed.get(v)) for v in views if v.storage is view.storage]
            if step > 0 and all(p and p == locate(v, step, self.count) for v, p in own):
                known[view.storage] = step
        sums = {view.storage for view, place in placed.items() if place is None}
        if not (known.keys() | sums).issuperset(op.writes):
            return frozenset()
        self.steady |= sums
        self._places[op] = found
        self._steps |= known
        self._whole_pieces |= {
            view.storage
            for view in views
            if known.get(view.storage, 0) * self.count * view.dtype.itemsize == view.storage.size
        }
        return frozenset(known)

    def _outer_step(self, view: View) -> int:
        """0 if the storage does not divide evenly."""
        step, rest = divmod(view.storage.size // view.dtype.itemsize, self.count)
        return 0 if rest else step


def _nbytes(view: View) -> int:
    return view.nbytes


def _views(op: Op) -> list[View]:
    """Those of what it reads and writes."""
    refs = (ref for each in op.nest.statements for ref in (*each.inputs, each.out))
    stored = {*op.reads, *op.writes}
    return [*op.operands, *(ref.view(op.nest.shape) for ref in refs if ref.storage in stored)]


def _common_length(views: Sequence[View]) -> int:
    """The number that divides the outermost dimension of the most bytes, or else 1."""
    lengths = Counter[int]()
    for view in views:
        if dims := [(stride, size) for size, stride in zip(view.shape, view.strides) if size > 1]:
            lengths[max(dims)[1]] += view.nbytes

    def divided_bytes(count: int) -> int:
        return sum(nbytes for length, nbytes in lengths.items() if not length % count)

    return max([_MOST_TILES, *sorted(lengths)], key=divided_bytes) if lengths else 1
