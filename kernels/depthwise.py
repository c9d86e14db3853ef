"""Depthwise convolutions with a square, odd window that is padded by half its size.

`coarse[c, y, x]` is the sum over `i, j` of `taps[i, j, c] * fine[c, y*stride + i - pad, ...]`.
Each kernel moves either image once, and sums in float32. The weights' gradient is left in parts,
for a loop to add up, so it needs no atomics. It takes the gradient beyond the edge for zero, so an
infinite input there gives NaN for more taps of its channel than it touches.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn import functional as F
from torch.nn.grad import conv2d_input, conv2d_weight

from . import depthwise_triton
from .depthwise_triton import LANES, Scheme
from .launch import Launch, define
from .product_tiling import MULTIPROCESSORS
from .tiling import ceil_div, is_wide

STRIP = 7  # it divides the sides of most networks' images


class Image(NamedTuple):
    shape: tuple[int, ...]  # N, C, H, W
    strides: tuple[int, ...]  # 1 for the channels


@dataclass(frozen=True)
class Depthwise:
    fine: Image  # the input
    coarse: Image  # the output
    window: int
    stride: int
    dtype: torch.dtype

    @property
    def channels(self) -> int:
        return self.fine.shape[1]

    @property
    def strips(self) -> int:
        return ceil_div(self.coarse.shape[3], STRIP)

    @property
    def steps(self) -> int:
        return self.coarse.shape[0] * self.coarse.shape[2]

    @property
    def multiply_adds(self) -> int:
        return self.steps * self.strips * STRIP * self.channels * self.window**2

    @property
    def settings(self) -> tuple[int, int, int, int]:
        """As `conv2d` takes them."""
        return self.stride, self.window // 2, 1, self.channels

    @property
    def float32_bytes(self) -> int:
        return 4 * (math.prod(self.fine.shape) + math.prod(self.coarse.shape))

    @property
    def scheme(self) -> Scheme:
        images = self.fine, self.coarse
        outer = [each.strides[dim] for each in images for dim in (0, 2, 3) if each.shape[dim] > 1]
        sides = tuple(self.stride * side for side in self.coarse.shape[2:])
        even = self.coarse.shape[3] % STRIP == 0 and self.fine.shape[2:] == sides
        wide = is_wide(*(each.shape[2] * each.strides[2] for each in images))
        vector = math.gcd(4 // self.dtype.itemsize, self.channels, *outer)  # four bytes a load
        return Scheme(self.window, self.stride, STRIP, vector, even, wide)

    @property
    def lanes(self) -> int:
        return self.strips * self.channels // self.scheme.vector

    def launch(self, source: str, parts: int, result: torch.dtype) -> Launch:
        """`parts` sets of programs share the steps."""
        vector, lanes = self.scheme.vector, self.lanes
        scalars = [self.channels // vector, lanes, self.steps, ceil_div(self.steps, parts)]
        for shape, strides in (self.fine, self.coarse):
            scalars += [*shape[2:], *(strides[dim] // vector for dim in (0, 2, 3))]
        dtypes, programs = (self.dtype, self.dtype, result), parts * ceil_div(lanes, LANES)
        return Launch(define(source), dtypes, tuple(scalars), programs, warps=1)


def _share(of: Depthwise, least: int) -> int:
    """The steps for each program, so that all run at once. A second wave is up to 30% slower."""
    # A multiprocessor's registers hold 12 warps of a 3x3 kernel, and 8 of the others.
    programs = MULTIPROCESSORS * (12 if of.window == 3 else 8)
    parts = max(1, programs // ceil_div(of.lanes, LANES))
    return max(least, ceil_div(of.steps, parts))


def _parts(of: Depthwise) -> int:
    """A cut inside a sample costs a window's height in steps, so whole samples are preferred."""
    share, height = _share(of, STRIP), of.coarse.shape[2]
    spare = -share % height
    return ceil_div(of.steps, share + spare if spare < of.window else share)


def parts_of_sum(of: Depthwise) -> int:
    """Few enough that their sums take about the bytes of the coarse image, at most."""
    return ceil_div(of.steps, _share(of, 2 * STRIP))


@dataclass(frozen=True)
class Convolve:
    """Takes the fine image, the taps and the coarse one. If `transposed`, the images swap."""

    of: Depthwise
    transposed: bool = False

    @property
    def reference_workspace(self) -> int:
        return self.of.float32_bytes

    def reference(self, *tensors: torch.Tensor) -> None:
        image, taps, out = tensors
        weight = taps.permute(2, 0, 1)[:, None].float()
        if self.transposed:
            out.copy_(conv2d_input(out.shape, weight, image.float(), *self.of.settings))
        else:
            out.copy_(F.conv2d(image.float(), weight, None, *self.of.settings))

    def launch(self) -> Launch:
        source = depthwise_triton.convolution(self.of.scheme, self.transposed)
        return self.of.launch(source, _parts(self.of), self.of.dtype)


@dataclass(frozen=True)
class WeightGradient:
    """Takes the coarse image's gradient, the fine image, and sums by part, strip, tap and channel.

    Only their total is defined.
    """

    of: Depthwise
    parts: int

    @property
    def reference_workspace(self) -> int:
        return self.of.float32_bytes

    def reference(self, *tensors: torch.Tensor) -> None:
        g, x, sums = tensors
        shape = (self.of.channels, 1, self.of.window, self.of.window)
        total = conv2d_weight(x.float(), shape, g.float(), *self.of.settings)
        sums.zero_()[0, 0].copy_(total[:, 0].permute(1, 2, 0))

    def launch(self) -> Launch:
        source = depthwise_triton.weight_gradient(self.of.scheme)
        return self.of.launch(source, self.parts, torch.float32)
