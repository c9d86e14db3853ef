"""Concatenation, channels-last if any part is."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import fx

from ..ir import Form, Op, OpKind, Place, Places, View, hint, views
from ..ir import strides as layouts
from ..kernels.concatenate import ALIGNMENT, MAX_PARTS, Concatenate, JoinPairs
from ..kernels.tiling import power_of_two
from .base.builder import FLOATS, Builder
from .base.kinds import kernel_kind, leading
from .base.registry import rule
from .base.terms import raw

aten = torch.ops.aten


def _access(op: Op, operand: View, place: Place) -> Places | None:
    joined = op.args[1] % len(operand.shape) == place.dim
    return None if joined else dict.fromkeys(op.operands, place)


def _kernel(*matrices: View) -> Concatenate:
    """Parts beyond the result's width are spares, which let many counts share a kernel."""
    *parts, out = matrices
    ends = itertools.accumulate(part.shape[1] for part in parts)
    widths = tuple(part.shape[1] * (end <= out.shape[1]) for part, end in zip(parts, ends))
    return Concatenate(out.shape[0], widths, tuple(part.strides[0] for part in parts), out.dtype)


_CAT = OpKind(Form.FILLS, torch.cat, graph_safe=True, access=_access)
_SIDE_BY_SIDE = kernel_kind(_kernel, access=leading(MAX_PARTS))


_PAIRS = kernel_kind(lambda a, b, *_: JoinPairs(a.numel, b.numel, a.dtype))


class Channels(NamedTuple):
    """Of a concatenation along the channels: its parts, or theirs if they are such too."""

    parts: tuple[View, ...]


def channels_of(b: Builder, x: View) -> tuple[View, ...]:
    found = b.fact(Channels, x)
    return found.parts if found else (x,)


def join_pairs(b: Builder, first: Sequence[View], second: Sequence[View]) -> tuple[View, View]:
    """Two concatenations of two dense vectors, in one launch."""
    one, other = (b.new((first[0].numel + second[0].numel,), first[0].dtype) for _ in first)
    b.emit(_PAIRS, (first[0], second[0], first[1], second[1]), (one, other))
    return one, other


def _matrix(view: View, order: Sequence[int], rows: int) -> View | None:
    """None unless wide loads can read its rows."""
    flat = views.reshaped(views.permute(view, *order), (rows, -1))
    if flat is None or flat.strides[1] != 1:
        return None
    return None if flat.shape[1] % ALIGNMENT or flat.strides[0] % ALIGNMENT else flat


def as_matrices(op: Op) -> list[View]:
    """The parts and then the result, if it puts matrices of floats side by side."""
    if op.kind is _SIDE_BY_SIDE:
        return [v for v, width in zip(op.operands, (*_kernel(*op.operands).widths, 1)) if width]
    if op.kind is not _CAT or (out := op.operands[-1]).dtype not in FLOATS:
        return []
    order = layouts.order_of(out.strides)
    rows = math.prod(out.shape[d] for d in order[: order.index(op.args[1] % len(order))])
    matrices = [_matrix(view, order, rows) for view in op.operands]
    return [] if None in matrices else list(filter(None, matrices))


@rule(aten.cat.default)
def cat(b: Builder, node: fx.Node, parts: Sequence[View], dim: int = 0) -> View | None:
    result = b.traced(node)
    rank = len(result.shape)
    if any(len(part.shape) != rank or not part.numel for part in parts):
        return None
    if result.dtype in FLOATS and b.can_fuse(*parts):
        parts = [p if p.dtype == result.dtype else b.map(raw(p), result.dtype) for p in parts]
    if any(part.dtype != result.dtype for part in parts):
        return None
    last = any(layouts.is_channels_last(part.shape, part.strides) for part in parts)
    layout = layouts.channels_last if last else layouts.dense
    out = b.new(result.shape, result.dtype, layout(result.shape), result.device)
    order = [0, *range(2, rank), 1] if last else list(range(rank))
    rows = math.prod(out.shape[d] for d in order[: order.index(dim % rank)])
    matrix = functools.partial(_matrix, order=order, rows=rows)
    if last:  # both ways of joining are fast only if all parts have one layout
        parts = [part if matrix(part) else b.in_layout(part, layout(part.shape)) for part in parts]
    if dim % rank == 1:
        b.note(out, Channels(tuple(each for part in parts for each in channels_of(b, part))))
    matrices = [m for m in map(matrix, (*parts, out)) if m]
    if (
        len(matrices) <= len(parts)
        or len(parts) > MAX_PARTS
        or hint(rows) < 64
        or not b.can_fuse(out)
    ):
        return b.call(_CAT, (list(parts), dim), out)
    *sources, target = matrices
    b.call(_SIDE_BY_SIDE, sources + sources[-1:] * (power_of_two(len(parts)) - len(parts)), target)
    return out
