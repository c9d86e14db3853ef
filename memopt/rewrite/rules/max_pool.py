"""Max pooling with one-byte indices, where only its own backward reads them."""

import math
from typing import Any

import torch
from torch import fx

from ... import strides as layouts
from ...ir import View
from ...kernels.max_pool import MAX_WINDOW, MaxPool, MaxPoolBackward, Pooling
from ..builder import FLOATS, Builder
from .registry import only_backward_reads, rule

aten = torch.ops.aten
_BACKWARD = aten.max_pool2d_with_indices_backward.default


def pair(value: Any) -> tuple[int, ...]:
    return (value,) * 2 if isinstance(value, int) else tuple(value) * (2 // len(value))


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
    shape = tuple(node.meta["val"][0].shape)
    strides = _layout(x)(shape)
    geometry = pair(window), pair(step or window), pair(padding)
    out, places = b.new(shape, x.dtype, strides), b.new(shape, torch.int8, strides)
    b.kernel(
        MaxPool(Pooling(x.shape, x.strides, shape, strides, *geometry, x.dtype)), [x], [out, places]
    )
    b.facts["pooling", places.storage] = geometry
    return out, places


@rule(_BACKWARD)
def backward(b: Builder, node: fx.Node, g: View, x: View, *rest: Any) -> View | None:
    places = rest[-1]
    if (geometry := b.facts.get(("pooling", places.storage))) is None:
        return None
    out = b.new(x.shape, g.dtype, _layout(x)(x.shape))
    window, step, padding = geometry
    pooled = places.shape, places.strides
    pooling = Pooling(x.shape, out.strides, *pooled, window, step, padding, g.dtype)
    b.kernel(MaxPoolBackward(pooling), [b.in_layout(g, places.strides), places], [out])
    return out
