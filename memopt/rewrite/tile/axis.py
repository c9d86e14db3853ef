"""The axis along which a program's large tensors divide: the batch, or one image's rows.

Each op is judged by itself, so that the planner can roll any run of ops into a loop.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence

from ...ir import Op, Places, Program, Storage, View
from ...plan.step import Split
from .regions import Region
from .roll import one_loop
from .samples import locate, places, view_of

_MOST_TILES = 8
_LARGE = 1 / 16  # of the largest tensor
_SMALLEST_TILE = 1 << 20  # bytes of the largest tensor
_LENGTHS_TRIED = 3


def outer_axis(program: Program) -> "OuterAxis":
    """The one that divides the most bytes. A length that all tile counts divide is preferred."""
    first = OuterAxis(program, _MOST_TILES)
    lengths = sorted({_outermost(view)[1] for view in first.results if first.is_large(view)} - {1})
    others = [OuterAxis(program, n) for n in lengths[:_LENGTHS_TRIED] if n % _MOST_TILES]
    return max([first, *others], key=OuterAxis.divided_bytes) if others else first


class OuterAxis:
    def __init__(self, program: Program, count: int) -> None:
        self.program, self.count = program, count
        self._steady = set(program.resident)  # weights, sums, and what is made from those alone
        self.results: list[View] = []
        for op in program.ops[: program.boundary]:
            if self._steady.issuperset(op.reads):
                self._steady.update(op.writes)
            elif not op.body:
                self.results += [view for view in _views(op) if view.storage in op.writes]
        self.largest = max((view.storage.nbytes for view in self.results), default=0)
        self.most_tiles = min(_MOST_TILES, count, self.largest // _SMALLEST_TILE)
        self._steps: dict[Storage, int] = {}
        self._places: dict[Op, Places] = {}
        self._splits: dict[Op, Split] = {}
        for op in program.ops:  # in order, so that a storage's writer settles its step
            self.split(op)

    def split(self, op: Op) -> Split:
        if op not in self._splits:
            self._splits[op] = self._judged(op) or Split()
        return self._splits[op]

    def divided_bytes(self) -> int:
        return sum(s.nbytes for op in self.program.ops for s in self.split(op).along)

    def rolled(
        self,
        ops: Sequence[Op],
        tiles: int,
        wanted: Collection[Storage],
        overwritten: Mapping[Storage, Storage],
        backward: bool,
    ) -> list[Op]:
        steps = {s: self._steps[s] for op in ops for s in op.writes if s in self.split(op).along}
        region = Region(self.count, {op: self._places[op] for op in ops}, steps)
        made = one_loop(self.program, region, -(-self.count // tiles), wanted, overwritten)
        return [dataclasses.replace(op, backward=backward) for op in made]

    def is_large(self, view: View) -> bool:
        broadcast = any(n > 1 and not stride for n, stride in zip(view.shape, view.strides))
        large = view.nbytes > _LARGE * self.largest
        return large and not broadcast and view.storage not in self._steady

    def _judged(self, op: Op) -> Split | None:
        if op.reads and self._steady.issuperset(op.reads):
            self._steady.update(op.writes)
            return None
        views = _views(op)
        steps = self._known_steps(views)
        if op.body or op.continues or not (found := places(op, steps, self.count)):
            return None
        placed = {view_of(op, operand): p for operand, p in found.items() if operand.storage}
        for view in views:
            if (place := placed.get(view)) and (step := view.strides[place.dim] * place.inner) > 0:
                own = [(v, placed.get(v)) for v in views if v.storage is view.storage]
                if all(p and p == locate(v, step, self.count) for v, p in own):
                    steps[view.storage] = step
        sums = {view.storage for view, place in placed.items() if place is None}
        # Not so rows that run over positions, and within each position over the batch.
        apart = all(
            view.shape[place.dim] == place.inner * self.count
            for view, place in placed.items()
            if place and view.strides[place.dim]
        )
        if not (apart and sums.union(steps).issuperset(op.writes)):
            return None
        self._steady |= sums
        self._steps |= steps
        self._places[op] = found
        in_one_piece = (
            view.storage
            for view in views
            if steps.get(view.storage, 0) * self.count * view.dtype.itemsize == view.storage.size
        )
        return Split(frozenset(steps), frozenset(in_one_piece))

    def _known_steps(self, views: Sequence[View]) -> dict[Storage, int]:
        """Failing any, the widest view is cut along its outermost dimension."""
        known = {v.storage: self._steps[v.storage] for v in views if v.storage in self._steps}
        widest = max(filter(self.is_large, views), key=lambda view: view.nbytes, default=None)
        if known or widest is None:
            return known
        step, rest = divmod(math.prod(_outermost(widest)), self.count)
        return {} if rest else {widest.storage: step}


def _views(op: Op) -> list[View]:
    """Those of what it reads and writes."""
    refs = (ref for each in op.nest.statements for ref in (*each.inputs, each.out))
    stored = {*op.reads, *op.writes}
    return [*op.operands, *(ref.view(op.nest.shape) for ref in refs if ref.storage in stored)]


def _outermost(view: View) -> tuple[int, int]:
    """The stride and the size of that dimension."""
    return max(((s, n) for n, s in zip(view.shape, view.strides) if n > 1), default=(1, 1))
