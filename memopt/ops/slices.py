"""Make one library call a slice of the batch at a time or, for one sample, of another axis.

That divides its workspace, and lets the result of a call with no real `out=` live in the arena.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..ir import (
    Form,
    Measured,
    Op,
    OpKind,
    Place,
    Places,
    View,
    map_views,
    strides,
    views,
    views_in,
)
from ..kernels.tiling import ceil_div
from .base.builder import accumulator

_PARTS = 4


@dataclass(frozen=True, eq=False)
class _Sliced:
    piece: Op  # the call on the first slice, at the hints
    dim: int  # of the axis, in every operand that has it
    given: Mapping[int, int]  # by position of argument: its indices for each of the axis
    made: Mapping[int, int]  # the same for results, bar those that are summed

    def __call__(self, *args: Any, out: Any, **kwargs: Any) -> None:
        outs = out if isinstance(out, tuple) else (out,)
        totals: dict[int, torch.Tensor] = {}
        length = args[0].shape[self.dim] // self.given[0]
        for start in range(0, length, size := ceil_div(length, _PARTS)):
            cut = functools.partial(self._cut, start, min(size, length - start))
            part = [cut(x, self.given[at]) if at in self.given else x for at, x in enumerate(args)]
            if self.dim:  # such a slice has gaps, which a library may not expect
                part = [x.contiguous() if at in self.given else x for at, x in enumerate(part)]
            if self.piece.form is Form.FILLS:
                self.piece.kind.run(*part, **kwargs, out=cut(out, self.made[0]))
                continue
            results = self.piece.kind.run(*part, **kwargs)
            for at, result in enumerate(results if isinstance(results, tuple) else (results,)):
                if outs[at] is None:
                    continue
                if at in self.made:
                    cut(outs[at], self.made[at]).copy_(result)
                elif at in totals:
                    totals[at].add_(result)
                else:
                    totals[at] = result.to(accumulator(result.dtype))
            del part, results, result
        for at, total in totals.items():
            outs[at].copy_(total)

    def _cut(self, start: int, size: int, tensor: torch.Tensor, inner: int) -> torch.Tensor:
        return tensor.narrow(self.dim, start * inner, size * inner)

    def workspace(self, op: Op, measured: Measured) -> int:
        piece = self.piece
        results = sum(
            view.nbytes * (piece.form is Form.ALLOCATES if at in self.made else 4)
            for at, view in enumerate(piece.results)
            if view is not None
        )
        copies = sum(piece.args[at].nbytes for at in self.given) if self.dim else 0
        return piece.kind.workspace(piece, measured) + results + copies


def _samples(op: Op) -> Places | None:
    several = op.kind.sliceable and op.args[0].shape[0] >= 2
    return op.kind.access(op, op.args[0], Place(0, 1)) if several else None


def _sliced(op: Op, places: Places | None, size: int | None = None) -> _Sliced | None:
    """By default a slice is a quarter of the axis."""
    if not places or views_in(op.kwargs) or not places.keys() >= set(views_in(op.results)):
        return None
    first = places[op.args[0]]
    assert first is not None
    count = size or ceil_div(op.args[0].shape[first.dim] // first.inner, _PARTS)

    def narrowed(view: View) -> View:
        if not (place := places.get(view)):
            return view
        piece = views.narrow(view, place.dim, 0, count * place.inner)
        dense = strides.dense(piece.shape)
        return dataclasses.replace(piece, strides=dense) if place.dim else piece

    def inner(operands: Sequence[Any]) -> dict[int, int]:
        found = (places.get(each) if isinstance(each, View) else None for each in operands)
        return {at: place.inner for at, place in enumerate(found) if place}

    args, results = map_views((op.args, op.results), narrowed)
    piece = dataclasses.replace(op, args=args, results=results)
    return _Sliced(piece, first.dim, inner(op.args), inner(op.results))


def first_samples(op: Op, count: int) -> Op | None:
    """The call on its first samples only. None unless it is known to treat them separately."""
    sliced = _sliced(op, _samples(op), count)
    return sliced.piece if sliced else None


def in_slices(op: Op) -> Op | None:
    """The call on a quarter of an axis at a time, if it is known to keep that axis apart."""
    if not op.kind.sliceable:
        return None
    plain = op.at_hints()
    if (sliced := _sliced(plain, _samples(plain) or op.kind.within_a_sample(plain))) is None:
        return None
    kind = OpKind(
        Form.FILLS,
        sliced,
        graph_safe=op.kind.graph_safe,
        slices=_PARTS,
        flops=lambda _: op.kind.flops(plain),
        workspace=sliced.workspace,
    )
    return dataclasses.replace(op, kind=kind)
