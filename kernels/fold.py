"""Fold each cell of pixels into channels: `out[n, (i, j, c), y, x] = image[n, c, y*s+i-p, ...]`.

What lies beyond the image, and any spare channel, is zero. The result is dense and channels-last,
and may have another dtype. Either tensor crosses memory once.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..ir.strides import extent
from .language import tl
from .launch import Launch
from .tiling import ceil_div, is_wide, tile_width

_TILE = 1024


def cells(folded: torch.Tensor, channels: int, stride: Sequence[int]) -> torch.Tensor:
    """A folded tensor as (n, channel, row, row in cell, column, column in cell)."""
    used = folded[:, : stride[0] * stride[1] * channels].unflatten(1, (*stride, channels))
    return used.permute(0, 3, 4, 1, 5, 2)


@dataclass(frozen=True)
class Fold:
    """Takes the image, and then the result."""

    shape: tuple[int, ...]  # N, C, H, W
    strides: tuple[int, ...]
    folded_shape: tuple[int, ...]
    cell: tuple[int, ...]
    padding: tuple[int, ...]
    dtypes: tuple[torch.dtype, torch.dtype]

    @property
    def reference_workspace(self) -> int:
        return math.prod(self.folded_shape) * self.dtypes[0].itemsize

    def reference(self, *tensors: torch.Tensor) -> None:
        image, out = tensors
        (top, left), (high, wide) = self.padding, self.cell
        bottom = out.shape[2] * high - top - image.shape[2]
        right = out.shape[3] * wide - left - image.shape[3]
        edges = left, right, top, bottom
        padded = torch.constant_pad_nd(image, edges) if any(edges) else image
        if out.shape[1] > high * wide * image.shape[1]:
            out.zero_()
        in_cells = padded.unflatten(3, (-1, wide)).unflatten(2, (-1, high))
        cells(out, image.shape[1], self.cell).copy_(in_cells)

    def launch(self) -> Launch:
        batch, depth, down, across = self.folded_shape
        points, lanes = batch * down * across, tile_width(depth, 64)
        wide = is_wide(points * depth, extent(self.shape, self.strides))
        scalars = points, down, across, *self.shape[2:], *self.strides
        constants = self.shape[1], depth, *self.cell, *self.padding, _TILE // lanes, lanes, wide
        programs = ceil_div(points, _TILE // lanes) * ceil_div(depth, lanes)
        return Launch(_kernel, self.dtypes, scalars, programs, constants=constants)


def _kernel(
    image: tl.tensor,
    out: tl.tensor,
    points: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    n_stride: tl.tensor,
    c_stride: tl.tensor,
    h_stride: tl.tensor,
    w_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
    HIGH: tl.constexpr,
    WIDE: tl.constexpr,
    TOP: tl.constexpr,
    LEFT: tl.constexpr,
    POINTS: tl.constexpr,
    LANES: tl.constexpr,
    FAR: tl.constexpr,
) -> None:
    program, blocks = tl.program_id(0).to(tl.int64 if FAR else tl.int32), (DEPTH - 1) // LANES + 1
    point = program // blocks * POINTS + tl.arange(0, POINTS)[:, None]
    lane = program % blocks * LANES + tl.arange(0, LANES)[None, :]
    line = point // across
    row = line % down * HIGH + (lane // (CHANNELS * WIDE) - TOP)
    col = point % across * WIDE + (lane // CHANNELS % WIDE - LEFT)
    there = (point < points) & (lane < HIGH * WIDE * CHANNELS)
    there &= (row >= 0) & (row < height) & (col >= 0) & (col < width)
    at = line // down * n_stride + lane % CHANNELS * c_stride + row * h_stride + col * w_stride
    value = tl.load(image + at, there, 0.0).to(out.dtype.element_ty)
    tl.store(out + (point * DEPTH + lane), value, (point < points) & (lane < DEPTH))
