"""Follow the batch through a graph, to prove that samples are independent.

A storage's `step` is the distance in elements between neighbouring samples. From it, any view of
the storage can tell which of its dimensions holds the batch, even after merging it with others.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from .. import compat
from ..ir import Form, Op, Ref, Storage, View, views_in
from ..kernels.concatenate import Concatenate
from ..kernels.log_sum_exp import LogSumExp
from ..kernels.max_pool import MaxPool
from .library import FUSED_LAYERS
from .rules import convolution, cross_entropy, matmul, stem

aten = torch.ops.aten

# Calls that treat the first dimension of so many leading arguments, and of their results, alike.
_LEADING = {
    convolution.convolve: 1,
    convolution.cudnn_convolve: 1,
    convolution.data_gradient: 1,
    stem.fold: 1,
    cross_entropy.pick: 2,
    torch.bmm: 2,
    aten.convolution.default: 1,
}
_POOLS = ("avg_pool", "adaptive_avg_pool", "upsample_", "max_pool2d_with", "max_pool3d_with")
_PRODUCTS = (torch.mm, torch.addmm, matmul.product_in_parts)


class Place(NamedTuple):
    """The batch is part of dimension `dim`, with `inner` of its indices to a sample."""

    dim: int
    inner: int


Places = dict[View | Ref, Place | None]  # None: the result is a sum over the samples


def as_view(ref: Ref, shape: tuple[int, ...]) -> View:
    assert ref.storage is not None
    return View(ref.storage, ref.dtype, shape, ref.strides, ref.offset)


def locate(view: View, step: int, batch: int) -> Place | None:
    """None unless one dimension runs over all samples, and nothing else moves between them."""
    holders = [
        dim
        for dim, (size, stride) in enumerate(zip(view.shape, view.strides))
        if stride > 0 and not step % stride and not size % (step // stride * batch)
    ]
    if len(holders) != 1:
        return None
    (dim,), period = holders, step * batch
    inner = step // view.strides[dim]
    others = [(n, s) for d, (n, s) in enumerate(zip(view.shape, view.strides)) if d != dim]
    reach = view.offset % period + (inner - 1) * view.strides[dim]
    reach += sum((size - 1) * abs(stride) for size, stride in others if stride % period)
    return Place(dim, inner) if reach < step else None


def places(op: Op, steps: Mapping[Storage, int], batch: int) -> Places | None:
    """Where the batch is in each operand that has it; None if the op may mix samples."""
    if op.effect or op.once:
        return None
    if op.form is Form.LOOP:
        refs = [r for s in op.body.statements for r in s.inputs if r.storage in steps]
        known = {locate(as_view(r, op.body.shape), steps[r.storage], batch) for r in refs}  # type: ignore[index]
        return _in_loop(op, known.pop()) if len(known) == 1 and None not in known else None  # type: ignore[arg-type]
    args = [view for view in views_in([op.args, op.kwargs]) if view.storage in steps]
    found = {view: locate(view, steps[view.storage], batch) for view in args}
    if not found or None in found.values():
        return None
    result = _in_call(op, args[0], found[args[0]])  # type: ignore[arg-type]
    return result if result and all(result.get(v) == place for v, place in found.items()) else None


def _in_loop(op: Op, place: Place) -> Places | None:
    result: Places = {}
    summed = set()
    for statement in op.body.statements:
        for ref in statement.inputs:
            if ref in summed or (ref.storage is None and ref.strides[place.dim]):
                return None
            if ref.strides[place.dim]:
                result[ref] = place
        if statement.out.strides[place.dim]:
            result[statement.out] = place
        elif statement.reduce == "sum":
            result[statement.out] = None
            summed.add(statement.out)
        else:
            return None
    return result


def _in_call(op: Op, first: View, place: Place) -> Places | None:
    args = list(views_in([op.args, op.kwargs]))
    results = list(views_in(op.results))
    if op.body in _PRODUCTS:
        *bias, left, right = args
        if (
            (first, place.dim) == (left, 0)
            and left != right
            and all(len(b.shape) < 2 for b in bias)
        ):
            return dict.fromkeys([left, *results], place)
        if (first, place.dim) in ((left, 1), (right, 0)) and left != right and not bias:
            return {left: Place(1, place.inner), right: Place(0, place.inner), results[0]: None}
        return None
    if op.body is torch.cat:
        joined = op.args[1] % len(first.shape) == place.dim
        return None if joined else dict.fromkeys([*args, *results], place)
    if isinstance(op.body, Concatenate):
        return dict.fromkeys([*args, *results], place) if place.dim == 0 else None
    if op.body is aten.embedding.default:
        return dict.fromkeys([args[1], *results], place)
    if place.dim != 0:
        return None
    if "scaled_dot_product" in op.name:
        wide = [v for v in (*args, *results) if len(v.shape) > 2 and v.shape[0] == first.shape[0]]
        return dict.fromkeys(wide, place) if len(first.shape) == 4 else None
    if op.name in FUSED_LAYERS:
        masked = compat.operators.argument(op.body, op.args, op.kwargs, "mask") is not None
        sequences = [view for view in (*args, *results) if len(view.shape) > 2]
        return None if masked else dict.fromkeys(sequences, place)
    count = _LEADING.get(op.body, 0) if op.form is not Form.KERNEL else 0
    pools = op.name.startswith(_POOLS) and "backward" not in op.name and len(first.shape) > 3
    if pools or isinstance(op.body, MaxPool | LogSumExp):
        count = 1
    if not count or set(args[:count]) & set(args[count:]):  # the batch is the weights as well
        return None
    return dict.fromkeys([*args[:count], *results], place)
