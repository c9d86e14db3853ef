"""Views cost nothing when the program runs: they only say how later ops read a storage."""

from typing import Any, NamedTuple

import torch
from torch import fx

from ..errors import Unsupported
from ..ir import View, views
from ..ir.strides import extent, is_dense
from .base import library
from .base.builder import Builder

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
    traced, result = node.all_input_nodes[0].meta["val"], node.meta["val"]
    if op in _REINTERPRETATIONS:
        dense = torch.contiguous_format
        return library.call(
            b, node, lambda x, *args: op(x.clone(memory_format=dense), *args).clone()
        )
    if op is aten.as_strided.default:
        geometry = result.shape, result.stride(), result.storage_offset()
        return strided(library.as_traced(b, source, traced), traced, *geometry)
    if op in _RESHAPES:
        made = b.reshape(source, tuple(result.shape))
    else:
        made = views.through(op, source, *args, **kwargs)
    if op is aten.slice.Tensor and args and made.strides == source.strides:
        b.note(made, Slice(source, args[0] % len(source.shape)))
    return b.uncopied(made) if isinstance(made, View) else made


def strided(view: View, traced: torch.Tensor, shape: Any, strides: Any, offset: int | None) -> View:
    """`as_strided` of a view with the traced tensor's layout, but not its place in a storage."""
    shift = 0 if offset is None else offset - int(traced.storage_offset())
    inside = 0 <= shift <= traced.numel() - extent(shape, strides)
    if not (inside and is_dense(traced.shape, traced.stride())):
        raise Unsupported("as_strided reaches outside a dense tensor")
    return views.restride(view, shape, strides, shift)
