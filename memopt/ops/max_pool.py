"""Max pooling with one-byte indices, where only its own backward reads them."""

import math
from typing import Any, NamedTuple

import torch
from torch import fx

from ..ir import Form, OpKind, View
from ..ir import strides as layouts
from ..kernels.max_pool import MAX_WINDOW, MaxPool, MaxPoolBackward, Pooling
from .base.builder import FLOATS, Builder
from .base.kinds import kernel_kind, leading
from .base.library import describe
from .base.registry import only_backward_reads, pair, rule

aten = torch.ops.aten
_BACKWARD = aten.max_pool2d_with_indices_backward.default


class _Window(NamedTuple):
    """Of a storage that holds each winner's place in such a window."""

    size: tuple[int, ...]
    step: tuple[int, ...]
    padding: tuple[int, ...]


def _pooling(x: View, window: _Window, places: View) -> Pooling:
    return Pooling(x.shape, x.strides, places.shape, places.strides, *window, x.dtype)


_MAX_POOL = kernel_kind(
    lambda x, w, out, places: MaxPool(_pooling(x, w, places)), access=leading(1)
)
_GATHER = kernel_kind(
    lambda g, places, w, out: MaxPoolBackward(_pooling(out, w, places)), access=leading(2)
)
describe("max_pool[23]d_with_indices", OpKind(Form.ALLOCATES, access=leading(1, least_rank=4)))


def _layout(x: View) -> Any:
    return layouts.channels_last if layouts.is_channels_last(x.shape, x.strides) else layouts.dense


@rule(aten.max_pool2d_with_indices.default)
def forward(
    b: Builder,
    node: fx.Node,
    x: View,
    window: Any,
    step: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    *_: Any,
) -> Any:
    if not only_backward_reads(node, 1):
        return None
    if not b.can_fuse(x) or x.dtype not in FLOATS or len(x.shape) != 4:
        return None
    if (
        pair(dilation) != (1, 1)
        or max(math.prod(pair(each or 1)) for each in (window, step)) > MAX_WINDOW
    ):
        return None
    shape = b.traced(node)[0].shape
    strides = _layout(x)(shape)
    geometry = _Window(pair(window), pair(step or window), pair(padding))
    out, places = b.new(shape, x.dtype, strides), b.new(shape, torch.int8, strides)
    b.emit(_MAX_POOL, [x, geometry], [out, places], name="max_pool")
    b.note(places.storage, geometry)
    return out, places


@rule(_BACKWARD)
def backward(b: Builder, node: fx.Node, g: View, x: View, *rest: Any) -> View | None:
    places = rest[-1]
    if (window := b.fact(_Window, places.storage)) is None:
        return None
    out = b.new(x.shape, g.dtype, _layout(x)(x.shape))
    args = b.in_layout(g, places.strides), places, window
    return b.call(_GATHER, args, out, name="max_pool_backward")
