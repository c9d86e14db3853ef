"""Matrix products and unpadded convolutions as loops, so that others can be merged with them."""

import math
from typing import NamedTuple

import torch

from ..ir import Depth, Expr, Op, Ref, Statement, View, views
from ..ir import strides as layouts
from ..kernels.product_tiling import depth_splits
from . import convolution
from .base.builder import Builder, statement
from .base.terms import term

_ALIGNMENT = 8  # elements of 16 bits
_NARROWEST = 16
_PARTS_SHARE = 1 / 8


class Factors(NamedTuple):
    """`out = left @ right + bias`. The rows and the depth may have several dimensions."""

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
    if op.kind.run in (torch.mm, torch.addmm) and not op.kwargs and op.continues is None:
        *bias, left, right, out = op.operands
        found: Factors | None = Factors(left, right, out, *bias)
    else:
        found = _of_convolution(op)
    if found is None or op.kind.slices > 1 or not all(map(_suits, found[:3])):
        return None
    return found if found.bias is None or found.bias.shape == found.out.shape[-1:] else None


def _of_convolution(op: Op) -> Factors | None:
    """Channels-last, a row of a window is one run of memory."""
    if (parts := convolution.unpadded_parts(op)) is None:
        return None
    image, weight, result, how = parts
    if not all(
        layouts.same_layout(each.shape, each.strides, layouts.channels_last(each.shape))
        for each in (image, weight, result)
    ):
        return None
    (_, channels, height, width), (outs, _, high, wide) = image.shape, weight.shape
    line, run = width * channels, wide * channels
    pixels = result.shape[0], *result.shape[2:]
    steps: layouts.Dims = height * line, how.stride[0] * line, how.stride[1] * channels
    if (high, wide, *how.stride) == (1, 1, 1, 1):
        pixels, steps = (math.prod(pixels),), (channels,)
    elif pixels[0] == 1:
        pixels, steps = pixels[1:], steps[1:]
    window, within = ((high, run), (line, 1)) if high > 1 else ((run,), (1,))
    columns = views.restride(result, (*pixels, outs), layouts.dense((*pixels, outs)))
    matrix = views.restride(weight, (*window, outs), (*layouts.dense(window), high * run))
    if weight.storage in op.writes:
        if (
            len(pixels) == 3
            and _PARTS_SHARE * result.nbytes < 4 * pixels[0] * weight.numel > 1 << 20
        ):
            return None  # each image would have a float32 sum of its own
        return Factors(views.restride(image, window + pixels, within + steps), columns, matrix)
    return Factors(views.restride(image, pixels + window, steps + within), matrix, columns)


def _suits(view: View) -> bool:
    """Whether wide loads can bring it to the tensor cores."""
    if view.dtype not in (torch.float16, torch.bfloat16) or min(view.shape) < 2:
        return False
    others = [size if stride == 1 else stride for size, stride in zip(view.shape, view.strides)]
    aligned = not any(each % _ALIGNMENT for each in (*others, view.offset))
    wide = min(math.prod(view.shape[:-1]), view.shape[-1]) >= _NARROWEST
    return aligned and wide and 1 in view.strides and min(view.strides) > 0


def emit(b: Builder, factors: Factors) -> None:
    """One loop. Or, for a small result of a deep sum, one for its parts and one to add them."""
    left, right, out, bias = factors
    rank, depth = len(out.shape) - 1, right.shape[:-1]
    counts = depth_splits(out.numel, depth) if bias is None else ()
    parts = [(dim, count) for dim, count in enumerate(counts) if count > 1]
    shares = [size // count for size, count in zip(depth, counts)] + [*depth[len(counts) :]]
    shape = (*(count for _, count in parts), *out.shape)
    kept = [dim for dim, size in enumerate(shares) if size > 1]

    def split(view: View, deep: layouts.Dims, own: layouts.Dims) -> tuple[Ref, layouts.Dims]:
        strides = (*(shares[dim] * deep[dim] for dim, _ in parts), *own)
        return Ref(view.storage, view.dtype, strides, view.offset), tuple(deep[d] for d in kept)

    operands = [
        split(left, left.strides[rank:], (*left.strides[:rank], 0)),
        split(right, right.strides, (*[0] * rank, right.strides[-1])),
    ]
    if bias is not None:
        operands.append(split(bias, (0,) * len(depth), (*[0] * rank, *bias.strides)))
    inputs, strides = zip(*operands)
    first, second, third = (Expr("load", (), at) for at in range(3))
    expr = Expr("product", (first, second), Depth(tuple(shares[dim] for dim in kept), strides))
    expr = expr if bias is None else Expr("add", (expr, third))

    target = out
    if parts:
        outer = [out.numel * each for each in layouts.dense(shape[: len(parts)])]
        inner = layouts.dense_like(out.shape, out.strides)
        target = b.new(shape, torch.float32, (*outer, *inner))
    b.loop(
        shape,
        [Statement(Ref(target.storage, target.dtype, target.strides, target.offset), expr, inputs)],
    )
    if parts:
        b.loop(shape, [statement(shape, out, term(target), "sum")])
