"""Make one library call a slice of the batch at a time.

That divides its workspace, and lets the result of a call with no real `out=` live in the arena.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch

from ..ir import Form, Measured, Op, OpKind, Place, map_views, views, views_in
from ..kernels.tiling import ceil_div
from .base.builder import accumulator

_PARTS = 4


@dataclass(frozen=True, eq=False)
class _Sliced:
    piece: Op  # the call on the first slice, at the hints
    batched: frozenset[int]  # positions of arguments
    summed: frozenset[int]  # positions of results

    def __call__(self, *args: Any, out: Any, **kwargs: Any) -> None:
        outs = out if isinstance(out, tuple) else (out,)
        totals: dict[int, torch.Tensor] = {}
        for start in range(0, len(args[0]), size := ceil_div(len(args[0]), _PARTS)):
            rows = slice(start, start + size)
            part = [arg[rows] if at in self.batched else arg for at, arg in enumerate(args)]
            if self.piece.form is Form.FILLS:
                self.piece.kind.run(*part, **kwargs, out=out[rows])
                continue
            results = self.piece.kind.run(*part, **kwargs)
            for at, result in enumerate(results if isinstance(results, tuple) else (results,)):
                if outs[at] is None:
                    continue
                if at not in self.summed:
                    outs[at][rows].copy_(result)
                elif at in totals:
                    totals[at].add_(result)
                else:
                    totals[at] = result.to(accumulator(result.dtype))
            del results, result
        for at, total in totals.items():
            outs[at].copy_(total)

    def workspace(self, op: Op, measured: Measured) -> int:
        piece = self.piece
        results = sum(
            view.nbytes * (4 if at in self.summed else piece.form is Form.ALLOCATES)
            for at, view in enumerate(piece.results)
            if view is not None
        )
        return piece.kind.workspace(piece, measured) + results


def _sliced(op: Op, size: int) -> _Sliced | None:
    if not op.kind.sliceable or op.args[0].shape[0] < 2 or views_in(op.kwargs):
        return None
    places = op.kind.access(op, op.args[0], Place(0, 1))
    if places is None or not places.keys() >= set(views_in(op.results)):
        return None
    batched = frozenset(at for at, arg in enumerate(op.args) if views_in(arg) and arg in places)
    summed = frozenset(at for at, result in enumerate(op.results) if result and not places[result])
    args, results = map_views(
        (op.args, op.results), lambda v: views.narrow(v, 0, 0, size) if places.get(v) else v
    )
    return _Sliced(dataclasses.replace(op, args=args, results=results), batched, summed)


def first_samples(op: Op, count: int) -> Op | None:
    """The call on its first samples only. None unless it is known to treat them separately."""
    sliced = _sliced(op, count)
    return sliced.piece if sliced else None


def in_slices(op: Op) -> Op | None:
    """The call on a quarter of the samples at a time, if it is known to treat them separately."""
    if not op.kind.sliceable:
        return None
    plain = op.at_hints()
    if (sliced := _sliced(plain, ceil_div(plain.args[0].shape[0], _PARTS))) is None:
        return None
    kind = OpKind(
        Form.FILLS,
        sliced,
        slices=_PARTS,
        flops=lambda _: op.kind.flops(plain),
        workspace=sliced.workspace,
    )
    return dataclasses.replace(op, kind=kind)
