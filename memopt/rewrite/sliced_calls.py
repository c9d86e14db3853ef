"""Make one library call a slice of the batch at a time.

That divides its workspace, and lets the result of a call with no real `out=` live in the arena.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch

from .. import compat
from ..ir import Form, Op, View, views_in
from . import views
from .builder import accumulator
from .rules import convolution

PARTS = 4
_CONVOLUTIONS = (
    *(convolution.convolve, convolution.cudnn_convolve, convolution.data_gradient),
    torch.ops.aten.convolution.default,  # of one or three dimensions, or transposed
)
# Which results are sums over the samples. The first two arguments hold the batch.
_GRADIENTS: dict[Any, set[int]] = {
    convolution.weight_gradient: {0},
    torch.ops.aten.convolution_backward.default: {1, 2},
}


@dataclass(frozen=True, eq=False)
class Sliced:
    piece: Op  # the call on the first slice
    batched: frozenset[int]  # positions of arguments
    size: int
    summed: frozenset[int]  # positions of results

    def __call__(self, *args: Any, out: Any, **kwargs: Any) -> None:
        outs = out if isinstance(out, tuple) else (out,)
        totals: dict[int, torch.Tensor] = {}
        for start in range(0, len(args[0]), self.size):
            rows = slice(start, start + self.size)
            part = [arg[rows] if at in self.batched else arg for at, arg in enumerate(args)]
            if self.piece.form is Form.FILLS:
                self.piece.body(*part, **kwargs, out=out[rows])
                continue
            results = self.piece.body(*part, **kwargs)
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


def in_slices(op: Op, size: int = 0) -> Op | None:
    """`size` samples at a time; by default a quarter of them.

    None unless the call is known to treat the samples separately, and without chance.
    """
    if op.form not in (Form.ALLOCATES, Form.FILLS):
        return None
    summed = _GRADIENTS.get(op.body, set())
    if summed or op.body in _CONVOLUTIONS:
        batched = {0, 1} if summed else {0}
    elif "scaled_dot_product" in op.name and "backward" in op.name:
        if compat.operators.argument(op.body, op.args, op.kwargs, "dropout_p"):
            return None
        batched = {
            at for at, arg in enumerate(op.args) if isinstance(arg, View) and len(arg.shape) > 2
        }
    else:
        return None
    batch = op.args[0].shape[0]
    rows = [result for at, result in enumerate(op.results) if at not in summed]
    others = [*(op.args[at] for at in batched), *views_in(rows)]
    if batch < 2 or any(view.shape[:1] != (batch,) for view in others) or list(views_in(op.kwargs)):
        return None

    size = size or -(-batch // PARTS)
    args = tuple(
        views.narrow(a, 0, 0, size) if at in batched else a for at, a in enumerate(op.args)
    )
    results = tuple(
        r if r is None or at in summed else views.narrow(r, 0, 0, size)
        for at, r in enumerate(op.results)
    )
    piece = dataclasses.replace(op, args=args, results=results)
    return dataclasses.replace(
        op, form=Form.FILLS, body=Sliced(piece, frozenset(batched), size, frozenset(summed))
    )
