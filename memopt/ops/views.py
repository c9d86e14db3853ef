"""Views cost nothing when the program runs: they only say how later ops read a storage."""

from typing import Any, NamedTuple

import torch
from torch import fx

from ..errors import Unsupported
from ..ir import View, map_views, views
from ..ir.strides import extent, is_dense
from .base import library
from .base.builder import Builder
from .geometry import GEOMETRY

aten = torch.ops.aten
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default)
_REINTERPRETATIONS = (
    aten.view.dtype,
    aten.view_as_real.default,
    aten.view_as_complex.default,
    aten._conj.default,
    aten._neg_view.default,
)


class Slice(NamedTuple):
    """Of a view that is a range of another."""

    whole: View
    dim: int


def view(b: Builder, node: fx.Node, source: View, *args: Any, **kwargs: Any) -> Any:
    op: Any = node.target
    if op in _REINTERPRETATIONS:
        dense = torch.contiguous_format
        return library.call(
            b, node, lambda x, *args: op(x.clone(memory_format=dense), *args).clone()
        )
    if op is aten.as_strided.default:
        traced, result = b.traced(node.all_input_nodes[0]), b.traced(node)
        geometry = result.shape, result.strides, b.offset_from(node, node.all_input_nodes[0])
        return strided(library.as_traced(b, source, traced), traced, *geometry)
    if op in _RESHAPES:
        made = b.reshape(source, b.traced(node).shape)
    elif op.overloadpacket in GEOMETRY:
        made = map_views(
            GEOMETRY[op.overloadpacket](source, *args, **kwargs),
            lambda each: views.restride(each, list(map(b.dimension, each.shape)), each.strides),
        )
    else:
        raise Unsupported(f"the graph calls {op}, a view that has no strides")
    if op is aten.slice.Tensor and args and made.strides == source.strides:
        b.note(made, Slice(source, args[0] % len(source.shape)))
    return b.uncopied(made) if isinstance(made, View) else made


def strided(view: View, traced: View, shape: Any, strides: Any, shift: int) -> View:
    """`as_strided` of a view with the traced tensor's layout, `shift` elements past its start."""
    inside = 0 <= shift <= traced.numel - extent(shape, strides)
    if not (inside and is_dense(traced.shape, traced.strides)):
        raise Unsupported("as_strided reaches outside a dense tensor")
    return views.restride(view, shape, strides, shift)
