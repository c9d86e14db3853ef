"""Matrix products and 1x1 convolutions as loops, so that other loops can be merged with them."""

import math
from typing import NamedTuple

import torch

from ..ir import Depth, Expr, Op, Ref, Statement, View, views
from ..kernels.product_tiling import depth_splits
from . import convolution
from .base.builder import Builder, statement
from .base.terms import term

_ALIGNMENT = 8  # elements of 16 bits
_NARROWEST = 16


class Factors(NamedTuple):
    """`out = left @ right + bias`. The rows may have several dimensions."""

    left: View
    right: View
    out: View
    bias: View | None = None

    def transposed(self) -> "Factors | None":
        if self.bias is not None or len(self.left.shape) > 2:
            return None
        return Factors(*(views.permute(each, 1, 0) for each in (self.right, self.left, self.out)))


def factors_of(op: Op) -> Factors | None:
    """If it is a library's product that a loop could do."""
    found = None
    if op.kind.run in (torch.mm, torch.addmm) and not op.kwargs and op.continues is None:
        *bias, left, right, out = op.operands
        found = Factors(left, right, out, *bias)
    elif matrices := convolution.as_matrices(op):
        found = Factors(*matrices)
    if found is None or op.kind.slices > 1 or not all(map(_suits, found[:3])):
        return None
    return found if found.bias is None or found.bias.shape == found.out.shape[-1:] else None


def _suits(view: View) -> bool:
    """Whether wide loads can bring it to the tensor cores."""
    if view.dtype not in (torch.float16, torch.bfloat16) or min(view.shape) < 2:
        return False
    others = [size if stride == 1 else stride for size, stride in zip(view.shape, view.strides)]
    aligned = not any(each % _ALIGNMENT for each in (*others, view.offset))
    wide = min(math.prod(view.shape[:-1]), view.shape[-1]) >= _NARROWEST
    return aligned and wide and 1 in view.strides[-2:] and min(view.strides) > 0


def emit(b: Builder, factors: Factors) -> None:
    """One loop. Or, for a small result of a deep sum, one for its parts and one to add them."""
    left, right, out, bias = factors
    depth = left.shape[-1]
    splits = depth_splits(out.numel, depth) if len(out.shape) == 2 and bias is None else 1
    if splits == 1:
        right = views.along(right, [len(out.shape) - 2, len(out.shape) - 1], len(out.shape))
        b.loop(out.shape, [_product(left, right, out, bias)])
        return
    (rows, cols), share = out.shape, depth // splits
    left = views.restride(left, (splits, rows, share), (share * left.strides[1], *left.strides))
    right = views.restride(right, (splits, share, cols), (share * right.strides[0], *right.strides))
    strides = (cols, 1) if out.strides[1] == 1 else (1, rows)
    parts = b.new((splits, rows, cols), torch.float32, (rows * cols, *strides))
    b.loop(parts.shape, [_product(left, right, parts, None)])
    b.loop(parts.shape, [statement(parts.shape, out, term(parts), "sum")])


def _product(left: View, right: View, out: View, bias: View | None) -> Statement:
    """The factors have the result's rank. Depth is the last dimension of one, and the last but one
    of the other.
    """
    *outer, down, across = right.strides
    inputs = [
        Ref(left.storage, left.dtype, (*left.strides[:-1], 0), left.offset),
        Ref(right.storage, right.dtype, (*outer, 0, across), right.offset),
    ]
    loads = [Expr("load", (), at) for at in range(3)]
    deep = (left.strides[-1], down, 0)[: 2 + (bias is not None)]
    expr = Expr("product", (loads[0], loads[1]), Depth(left.shape[-1], deep))
    if bias is not None:
        strides = (*[0] * (len(out.shape) - 1), bias.strides[0])
        inputs.append(Ref(bias.storage, bias.dtype, strides, bias.offset))
        expr = Expr("add", (expr, loads[2]))
    return Statement(Ref(out.storage, out.dtype, out.strides, out.offset), expr, tuple(inputs))
