"""Dropout. ATen draws the mask, so the random stream is eager's. Applying it is a loop."""

import dataclasses
from typing import Any

import torch
from torch import fx

from ..ir import Form, OpKind, View
from ..ir import strides as layouts
from . import bits
from .base import library
from .base.builder import Builder
from .base.kinds import on_cuda
from .base.registry import elementwise, rule
from .base.terms import term, varying

aten = torch.ops.aten


def _draw_mask(x: torch.Tensor, p: float) -> torch.Tensor:
    return torch.native_dropout(x, p, True)[1]


_DRAW_MASK = OpKind(
    Form.ALLOCATES,
    _draw_mask,
    recomputable=False,
    effect=True,
    scratch=lambda op: op.args[0].nbytes * (1 if on_cuda(op) else 2),
)


@rule(aten.native_dropout.default)
def dropout(b: Builder, node: fx.Node, x: View, p: float, train: bool | None) -> Any:
    traced_mask = b.traced(node)[1]
    if not b.can_fuse(x) or train is False or not 0 < p <= 1:
        return None
    if p == 1:  # eager draws nothing
        return b.map(term(x) * 0, x.dtype), b.map(term(0), torch.bool, x.shape)
    traced = library.as_traced(b, x, b.traced(node.all_input_nodes[0]))
    mask = b.new(x.shape, torch.bool, traced_mask.strides)
    b.call(_DRAW_MASK, (traced, p), mask)
    if mask.numel == mask.storage.size and bits.worth_packing(mask.numel):
        # What is drawn cannot be drawn again, but this copy can be dropped and unpacked anew.
        copy = bits.unpack(b, bits.pack(b, mask.storage))
        mask = dataclasses.replace(mask, storage=copy)
    return b.map(term(traced) * mask * varying(1 / (1 - p)), x.dtype), mask


def _draw(p: float, *, out: torch.Tensor) -> None:
    out.bernoulli_(p)


_DRAW = OpKind(Form.FILLS, _draw, recomputable=False, effect=True)


@rule(aten.bernoulli.p)
def bernoulli(b: Builder, node: fx.Node, x: View, p: float, generator: Any = None) -> View | None:
    """`bernoulli_` draws in its tensor's layout. Its traced stand-in draws contiguously."""
    if generator is not None or library.written_as(node) == "bernoulli":
        return None
    strides = layouts.dense_like(x.shape, b.traced(node.all_input_nodes[0]).strides)
    return b.call(_DRAW, (p,), b.new(x.shape, x.dtype, strides, x.device))


elementwise(aten.native_dropout_backward)(lambda g, mask, scale: term(g) * mask * varying(scale))
