"""Dropout. ATen draws the mask, so the random stream is eager's. Applying it is a loop."""

import dataclasses
from typing import Any

import torch
from torch import fx

from ... import strides as layouts
from ...ir import View
from .. import bit_masks, library
from ..builder import Builder
from ..terms import term, varying
from .registry import elementwise, rule

aten = torch.ops.aten


def _draw_mask(x: torch.Tensor, p: float) -> torch.Tensor:
    return torch.native_dropout(x, p, True)[1]


@rule(aten.native_dropout.default)
def dropout(b: Builder, node: fx.Node, x: View, p: float, train: bool | None) -> Any:
    traced_mask = node.meta["val"][1]
    if not b.can_fuse(x) or train is False or not 0 < p <= 1:
        return None
    if p == 1:  # eager draws nothing
        return b.map(term(x) * 0, x.dtype), b.map(term(0), torch.bool, x.shape)
    traced = library.as_traced(b, x, node.all_input_nodes[0].meta["val"])
    mask = b.new(x.shape, torch.bool, traced_mask.stride())
    scratch = x.nbytes * (1 if b.device.type == "cuda" else 2)
    b.call(_draw_mask, (traced, p), mask, once=True, effect=True, scratch=scratch)
    if mask.numel == mask.storage.nbytes and bit_masks.worth_packing(mask.numel):
        # What is drawn cannot be drawn again, but this copy can be dropped and unpacked anew.
        copy = bit_masks.unpack(b, bit_masks.pack(b, mask.storage))
        mask = dataclasses.replace(mask, storage=copy)
    return b.map(term(traced) * mask * varying(1 / (1 - p)), x.dtype), mask


def _draw(p: float, *, out: torch.Tensor) -> None:
    out.bernoulli_(p)


@rule(aten.bernoulli.p)
def bernoulli(b: Builder, node: fx.Node, x: View, p: float, generator: Any = None) -> View | None:
    """`bernoulli_` draws in its tensor's layout. Its traced stand-in draws contiguously."""
    if generator is not None or library.written_as(node) == "bernoulli":
        return None
    strides = layouts.dense_like(x.shape, node.all_input_nodes[0].meta["val"].stride())
    return b.fill(_draw, (p,), b.new(x.shape, x.dtype, strides, x.device), once=True, effect=True)


elementwise(aten.native_dropout_backward)(lambda g, mask, scale: term(g) * mask * varying(scale))
