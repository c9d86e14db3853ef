"""Depthwise convolutions and their gradients as kernels, in place of calls of cuDNN."""

import torch

from ..ir import Op, OpKind, View, views
from ..kernels import depthwise
from ..kernels.depthwise import Convolve, Depthwise, Image, WeightGradient
from ..kernels.tiling import choose_splits
from . import convolution
from .base.builder import Builder, statement
from .base.kinds import kernel_kind, leading
from .base.terms import term

_LEAST_WORK = 10**8  # multiply-adds. Less gains under 10 µs, which the small loops around it take
_FEW_ROWS = 64
_INSTRUCTIONS = 1.3  # for each multiply-add


def _described(fine: View, coarse: View, window: int, stride: int) -> Depthwise:
    images = (Image(each.shape, each.strides) for each in (fine, coarse))
    return Depthwise(next(images), next(images), window, stride, fine.dtype)


def _convolve(x: View, taps: View, stride: int, out: View) -> Convolve:
    return Convolve(_described(x, out, taps.shape[0], stride))


def _data_gradient(g: View, taps: View, stride: int, out: View) -> Convolve:
    return Convolve(_described(out, g, taps.shape[0], stride), transposed=True)


def _weight_gradient(g: View, x: View, stride: int, sums: View) -> WeightGradient:
    return WeightGradient(_described(x, g, sums.shape[2], stride), sums.shape[0])


def _instructions(op: Op) -> int:
    return int(_INSTRUCTIONS * op.kind.run(op)[0].of.multiply_adds)


_CONVOLVE = kernel_kind(_convolve, access=leading(1), instructions=_instructions)
_DATA_GRADIENT = kernel_kind(_data_gradient, access=leading(1), instructions=_instructions)
_WEIGHT_GRADIENT = kernel_kind(
    _weight_gradient, access=leading(2, summed=[0]), instructions=_instructions
)
_IN_PLACE_OF: dict[object, OpKind] = {
    convolution.convolve: _CONVOLVE,
    convolution.cudnn_convolve: _CONVOLVE,
    convolution.data_gradient: _DATA_GRADIENT,
    convolution.weight_gradient: _WEIGHT_GRADIENT,
}


def _suits(fine: View, weight: View, coarse: View, how: convolution.Geometry) -> bool:
    channels, window = fine.shape[1], weight.shape[-1]
    return (
        weight.shape == (channels, 1, window, window)
        and how.groups == channels
        and window in (3, 5, 7)
        and how.padding == (window // 2,) * 2
        and how.stride in ((1, 1), (2, 2))
        and how.dilation == (1, 1)
        and fine.strides[1] == coarse.strides[1] == 1
        and fine.dtype != torch.float64
    )


def beats_cudnn(kind: OpKind, of: Depthwise) -> bool:
    """By timings on an H200, of ConvNeXt's, EfficientNet's and MobileNet's layers.

    A 3x3 forward is near the bandwidth either way. At stride 2 a 7x7 outgrows the registers.
    """
    fills_strips = of.coarse.shape[3] >= 0.75 * of.strips * depthwise.STRIP
    if not fills_strips or of.strips * of.channels < 128 or (of.window, of.stride) == (7, 2):
        return False
    if kind is _DATA_GRADIENT:
        return of.multiply_adds >= _LEAST_WORK // 5
    if of.dtype == torch.float32:
        gains = of.window > 3 and of.stride == 1
    else:
        gains = of.window > 3 or kind is _WEIGHT_GRADIENT
    return gains and of.multiply_adds >= _LEAST_WORK


def emit(b: Builder, op: Op) -> bool:
    """Ops that give the same result sooner, if this is a convolution for which there are any."""
    if (kind := _IN_PLACE_OF.get(op.kind.run)) is None:
        return False
    (fine, weight, coarse), how = convolution.parts(op), op.args[-1]
    if not _suits(fine, weight, coarse, how):
        return False
    of = _described(fine, coarse, weight.shape[-1], how.stride[0])
    if not beats_cudnn(kind, of):
        return False
    by_tap = views.permute(views.without(weight, [1]), 1, 2, 0)
    if kind is _WEIGHT_GRADIENT:
        sums = b.new((depthwise.parts_of_sum(of), of.strips, *by_tap.shape), torch.float32)
        _add_up(b, b.call(kind, (coarse, fine, of.stride), sums), by_tap)
    else:
        taps = b.new(by_tap.shape, weight.dtype)  # so that a warp's loads are adjacent
        b.copy(views.without(weight, [1]), views.permute(taps, 2, 0, 1))
        b.call(kind, (op.operands[0], taps, of.stride), op.operands[-1])
    return True


def _add_up(b: Builder, sums: View, out: View) -> None:
    """In two rounds, if one would leave most of the card idle."""
    rows = b.reshape(sums, (sums.numel // out.numel, *out.shape))
    if rows.shape[0] > _FEW_ROWS:
        splits = choose_splits(1, rows.shape[0], out.numel, False)
        fewer = b.new((splits, *out.shape), torch.float32)
        first = views.without(fewer, [0])
        b.loop(rows.shape, [statement(rows.shape, first, term(rows), "sum", splits)])
        rows = fewer
    reduce = "sum" if rows.shape[0] > 1 else None
    b.loop(rows.shape, [statement(rows.shape, out, term(rows), reduce)])
