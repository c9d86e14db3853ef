"""Convolutions, channels-last whatever the user's layout, and written straight into the arena.

- Bias and its gradient are loops, so they fuse with what is around them.
- A 1x1 convolution is a matrix product. On CUDA it stays with cuDNN in float32, which is allowed
  TF32 where `mm` is not, and in a small graph that would otherwise never start cuBLAS.
- A stride-1 data gradient is a forward convolution with flipped, transposed weights, because only
  the forward one has a real `out=`.
- The two gradients are separate ops, so that the input is freed before its gradient is made.
- Volumes are treated as images are, unless they have groups or, on CUDA, more than 16 bits.
"""

import functools
import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx

from .. import compat
from ..ir import Form, Op, Place, Places, View, at_hints, hint, views
from ..ir import strides as layouts
from . import stem
from .base.builder import FLOATS, Builder
from .base.kinds import leading, measured_or, on_cuda
from .base.library import ATEN, describe
from .base.registry import rule
from .base.terms import apply, index, integer, term, where
from .matmul import MM

aten = torch.ops.aten
_PROBE_ELEMENTS = 1 << 24
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_CUDNN = compat.operators.direct(aten.cudnn_convolution.out)
_BACKWARD = compat.operators.direct(aten.convolution_backward.default)


class Geometry(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    traced: "Traced | None" = None


class Traced(NamedTuple):
    """A float32 convolution as eager would call it."""

    image: tuple[tuple[int, ...], tuple[int, ...]]  # shape and strides
    weight: tuple[tuple[int, ...], tuple[int, ...]]
    how: Geometry
    device: torch.device


@functools.cache
def _eager_uses_tf32(traced: Traced, flags: Any) -> bool:
    """TF32 is only allowed, and cuDNN often does without for few channels or another layout."""
    (shape, strides), step = traced.image, 2.0**-12  # too fine for TF32
    batch = max(1, min(shape[0], _PROBE_ELEMENTS // math.prod(shape[1:])))
    last = layouts.is_channels_last(shape, strides)
    layout = torch.channels_last if last else torch.contiguous_format
    options: Any = {"dtype": torch.float32, "device": traced.device}
    image = torch.empty((batch, *shape[1:]), memory_format=layout, **options)
    weight = torch.empty_strided(*traced.weight, **options).fill_(1)
    ones, more = (convolve(image.fill_(value), weight, traced.how).max() for value in (1, 1 + step))
    return bool(more < ones * (1 + step / 2))


def cudnn_convolve(
    x: torch.Tensor, weight: torch.Tensor, how: Geometry, *, out: torch.Tensor
) -> None:
    stride, padding, dilation, groups, traced = how
    *flags, tf32 = every = compat.cuda.cudnn_flags()
    tf32 = tf32 and (traced is None or _eager_uses_tf32(traced, every))  # never less exact
    _CUDNN(x, weight, padding, stride, dilation, groups, *flags, tf32, out=out)


def convolve(x: torch.Tensor, weight: torch.Tensor, how: Geometry) -> torch.Tensor:
    return torch.convolution(x, weight, None, *how[:3], False, (0,) * len(how.stride), how[3])


def data_gradient(g: torch.Tensor, weight: torch.Tensor, shape: Any, how: Geometry) -> torch.Tensor:
    # Only the input's shape matters. ATen would copy a stand-in for it into a full tensor, so
    # ask for the transposed convolution, which is the same computation.
    stride, padding, dilation, groups, _ = how
    reached = zip(g.shape[2:], stride, padding, dilation, weight.shape[2:])
    extra = [
        n - ((m - 1) * s - 2 * p + d * (k - 1) + 1)
        for n, (m, s, p, d, k) in zip(shape[2:], reached)
    ]
    return torch.convolution(g, weight, None, stride, padding, dilation, True, extra, groups)


def weight_gradient(g: torch.Tensor, x: torch.Tensor, shape: Any, how: Geometry) -> torch.Tensor:
    layout = _CHANNELS_LAST[x.dim()] if x.stride(1) == 1 else torch.contiguous_format
    weight = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)
    wanted, unpadded = (False, True, False), (0,) * len(how.stride)
    return _BACKWARD(g, x, weight, None, *how[:3], False, unpadded, how[3], wanted)[1]


def _flops(pixels: Any, weight_shape: Any) -> int:
    """cuDNN takes three times as long over a window of few channels, such as a folded image."""
    thin = 1 < weight_shape[1] <= 16 and math.prod(weight_shape[2:]) > 1
    return 2 * pixels[0] * math.prod(pixels[2:]) * math.prod(weight_shape) * (3 if thin else 1)


def _estimated_workspace(op: Op) -> int:
    first, sizes = op.operands[0], sorted(view.nbytes for view in op.operands)
    if on_cuda(op):
        return 2 * sizes[0]
    if first.dtype == torch.float64:  # unfolds the input, once for each tap of a 3x3 window
        return 9 * first.nbytes
    return 2 * sizes[0] + (sizes[1] if len(op.results) > 1 else 0)


def _forward_flops(op: Op) -> int:
    return _flops(op.operands[-1].shape, op.args[1].shape)


def _gradient_flops(op: Op) -> int:
    """Of the data's or the weights' gradient: the weights are an argument, or else the result."""
    g, second, out = op.operands
    return _flops(g.shape, (second if op.kind.run is data_gradient else out).shape)


def parts(op: Op) -> tuple[View, View, View]:
    """The image, weights and result of a convolution. A gradient stands in for its tensor."""
    first, second, out = op.operands
    if op.kind.run is weight_gradient:
        return second, out, first
    return (out, second, first) if op.kind.run is data_gradient else (first, second, out)


def _by_samples_or_rows(op: Op, operand: View, place: Place) -> Places | None:
    """Rows keep apart if no two windows share one, as in a 1x1 convolution."""
    how, sums = op.args[-1], op.kind.run is weight_gradient
    if place.dim != 2:
        return (leading(2, summed=[0]) if sums else leading(1))(op, operand, place)
    image, weight, result = parts(op)
    step, padding, dilation = (each[0] for each in how[:3])
    apart = not padding and dilation * (weight.shape[2] - 1) < step
    even = image.shape[2] == step * result.shape[2] and image.shape[0] == 1
    inner, rest = divmod(place.inner, step if operand == image else 1)
    if not (apart and even) or rest or operand == weight:
        return None
    found: Places = {op.operands[-1]: None}
    return found | {image: Place(2, inner * step), result: Place(2, inner)}


_ANY = replace(ATEN, sliceable=True, workspace=measured_or(_estimated_workspace), access=leading(1))
_CONVOLVE = replace(
    _ANY, run=convolve, graph_safe=True, flops=_forward_flops, access=_by_samples_or_rows
)
_CUDNN_CONVOLVE = replace(_CONVOLVE, form=Form.FILLS, run=cudnn_convolve)
_DATA_GRADIENT = replace(_CONVOLVE, run=data_gradient, flops=_gradient_flops, access=leading(1))
_WEIGHT_GRADIENT = replace(_DATA_GRADIENT, run=weight_gradient, access=_by_samples_or_rows)
# Those of one dimension, transposed ones and the other volumes stay as they are.
describe("convolution", _ANY)
describe("convolution_backward", replace(_ANY, access=leading(2, summed=[1, 2])))


def _geometry(b: Builder, x: View, weight: View, *args: Any) -> Geometry | None:
    stride, padding, dilation, transposed, _, groups = args
    rank, cuda = len(x.shape) - 2, b.device.type == "cuda"
    suits = rank == 2 or (rank == 3 and groups == 1 and (x.dtype.itemsize == 2 or not cuda))
    if transposed or not suits or x.dtype not in FLOATS or not b.can_fuse(x, weight):
        return None
    if cuda and not _cudnn_takes(x):
        return None
    steps, edges, gaps = (tuple(v) * (rank // len(v)) for v in (stride, padding, dilation))
    return Geometry(steps, edges, gaps, groups)


def _cudnn_takes(x: View) -> bool:
    cudnn = torch.backends.cudnn.enabled and torch.backends.cudnn.is_available()
    too_old = x.dtype == torch.bfloat16 and torch.cuda.get_device_capability(x.device) < (8, 0)
    return cudnn and not (torch.version.hip or too_old)


def _last(b: Builder, x: View) -> View:
    return b.in_layout(x, layouts.channels_last(x.shape))


def _new(b: Builder, shape: Any, dtype: torch.dtype) -> View:
    return b.new(shape, dtype, layouts.channels_last(shape))


def _matrix(x: View) -> View:
    """A channels-last tensor with a row for each pixel."""
    return views.restride(x, (x.numel // x.shape[1], x.shape[1]), (x.shape[1], 1))


def _is_pointwise(weight: View, how: Geometry) -> bool:
    return max(weight.shape[2:]) == 1 and not any(how.padding) and how.groups == 1


def unpadded_parts(op: Op) -> tuple[View, View, View, Geometry] | None:
    """The image, weights and result of an unpadded convolution, or of its weights' gradient."""
    if op.kind.run not in (convolve, cudnn_convolve, weight_gradient):
        return None
    how = op.args[-1]
    if how.padding != (0, 0) or how.dilation != (1, 1) or how.groups != 1:
        return None
    return *parts(op), how


def _convolve(b: Builder, x: View, weight: View, how: Geometry, shape: Any) -> View:
    x, out, cuda = _last(b, x), _new(b, shape, x.dtype), b.device.type == "cuda"
    needs_cudnn = cuda and (x.dtype == torch.float32 or not b.affords_cublas)
    if _is_pointwise(weight, how) and max(how.stride) == 1 and not needs_cudnn:
        matrix = views.permute(weight, 1, 0)
        b.call(MM, (_matrix(x), matrix), _matrix(out), name="convolution")
        return out
    weight = _last(b, weight)
    # cuDNN guesses the output's layout from its operands, so one must be beyond doubt.
    certain = any(layouts.is_channels_last(each.shape, each.strides) for each in (x, weight))
    certain = certain and x.dtype != torch.float64  # for which it is always contiguous
    direct = cuda and certain and x.numel < 2**31 and out.numel < 2**31
    kind = _CUDNN_CONVOLVE if direct else _CONVOLVE
    return b.call(kind, (x, weight, how), out, name="convolution")


@rule(aten.convolution.default)
def forward(b: Builder, node: fx.Node, x: View, weight: View, bias: View | None, *args: Any) -> Any:
    if (how := _geometry(b, x, weight, *args)) is None:
        return None
    shape = b.traced(node).shape
    traced = None
    if x.dtype == torch.float32 and b.device.type == "cuda":
        image, kernel = (b.traced(node.args[at]) for at in (0, 1))  # type: ignore[arg-type]
        traced = Traced((x.shape, image.strides), (weight.shape, kernel.strides), how, b.device)
        traced = at_hints(traced)
    if stem.applies(b, x, weight, how):
        x, weight = stem.fold_input(b, x, weight, how, shape), stem.fold_weight(b, weight, how)
        how = _PLAIN
    out = _convolve(b, x, weight, how._replace(traced=traced), shape)
    return out if bias is None else b.map(term(out) + views.along(bias, [1], len(shape)), out.dtype)


_PLAIN = Geometry((1, 1), (0, 0), (1, 1), 1)


def _transposed(b: Builder, weight: View, groups: int) -> View:
    """The weights of the convolution that carries gradients back."""
    outs, ins, *window = weight.shape
    taps = range(2, len(weight.shape))
    if max(window) == 1 and groups == 1:
        return views.permute(weight, 1, 0, *taps)
    corner = sum((weight.shape[dim] - 1) * weight.strides[dim] for dim in taps)
    flipped = (*weight.strides[:2], *(-weight.strides[dim] for dim in taps))
    source = views.restride(weight, weight.shape, flipped, corner)
    result = _new(b, (ins * groups, outs // groups, *window), weight.dtype)

    def by_group(view: View) -> View:
        rows = view.shape[0] // groups
        strides = (rows * view.strides[0], *view.strides)
        return views.restride(view, (groups, rows, *view.shape[1:]), strides)

    swapped = views.permute(by_group(source), 0, 2, 1, *(dim + 1 for dim in taps))
    b.assign((by_group(result), term(swapped)))
    return result


def _spread(b: Builder, small: View, shape: Any, stride: tuple[int, ...]) -> View:
    """Put each pixel at the corner of a cell of zeros. The loop that adds it on absorbs this."""
    out = _new(b, shape, small.dtype)
    n, c, h, w = small.shape
    sn, sc, sh, sw = out.strides
    cells = views.restride(
        out, (n, c, h, stride[0], w, stride[1]), (sn, sc, sh * stride[0], sh, sw * stride[1], sw)
    )
    corner = apply("eq", index(3) + index(5), integer(0))
    b.assign((cells, where(corner, views.along(small, [0, 1, 2, 4], 6), 0)))
    return out


def _data_gradient(b: Builder, g: View, weight: View, shape: Any, how: Geometry) -> View:
    padding = tuple(d * (k - 1) - p for d, k, p in zip(how.dilation, weight.shape[2:], how.padding))
    if max(how.stride) == 1 and min(padding) >= 0:
        return _convolve(
            b, g, _transposed(b, weight, how.groups), how._replace(padding=padding), shape
        )
    spreads = len(shape) == 4 and _is_pointwise(weight, how)
    if spreads and not any(n % s for n, s in zip(shape[2:], how.stride)):
        small = _convolve(b, g, _transposed(b, weight, 1), _PLAIN, (*shape[:2], *g.shape[2:]))
        return _spread(b, small, shape, how.stride)
    args = (g, _last(b, weight), shape, how)
    return b.call(_DATA_GRADIENT, args, _new(b, shape, g.dtype))


def _weight_gradient(b: Builder, g: View, x: View, weight: View, how: Geometry) -> View:
    # For grouped channels-last weights, oneDNN's workspace is some 250 times their size.
    wasteful = how.groups > 1 and hint(x.nbytes) < 100 * hint(weight.nbytes)
    # And with a part of a block of channels it corrupts memory: uxlfoundation/oneDNN#6035.
    unsafe = max(weight.shape[2:]) == 1 and max(how.stride) > 1 and weight.shape[1] % 16
    plain = b.device.type == "cpu" and (wasteful or unsafe)
    layout = layouts.dense if plain else layouts.channels_last
    g, x = (b.in_layout(each, layout(each.shape)) for each in (g, x))
    out = b.new(weight.shape, g.dtype, layout(weight.shape))
    return b.call(_WEIGHT_GRADIENT, (g, x, weight.shape, how), out)


@rule(aten.convolution_backward.default)
def backward(b: Builder, node: fx.Node, g: View, x: View, weight: View, _: Any, *args: Any) -> Any:
    wanted = args[-1]
    if (how := _geometry(b, x, weight, *args[:-1])) is None or not b.can_fuse(g):
        return None
    g = _last(b, g)
    grad_input = grad_weight = grad_bias = None
    if wanted[2]:
        others = [0, *range(2, len(g.shape))]
        total = views.without(b.sums([term(g)], g, others)[0], others)
        grad_bias = b.map(term(total), g.dtype)
    if wanted[1] and stem.applies(b, x, weight, how):
        folded = stem.fold_input(b, x, weight, how, g.shape), stem.fold_weight(b, weight, how)
        grad_weight = stem.unfold_weight(b, _weight_gradient(b, g, *folded, _PLAIN), weight, how)
    elif wanted[1]:
        grad_weight = _weight_gradient(b, g, x, weight, how)
    if wanted[0]:
        grad_input = _data_gradient(b, g, weight, x.shape, how)
    return grad_input, grad_weight, grad_bias
