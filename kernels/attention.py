"""softmax(q k^T) v, where each query sees one span of the keys, less those that are hidden.

That covers padding, packed rows and sliding windows, alone or together. PyTorch's flash kernel has
no form for a padded row's queries, and its other kernels want a square mask and repeated heads.

This is flash attention. Tiles outside the spans are skipped, and only those on a border are masked.
Forward saves one float a query and head. In backward, some programs own a tile of keys and the rest
a tile of queries, so there are no atomics and no workspace. A query that sees nothing gives zeros.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..ir.symbolic import factor
from .language import tl
from .launch import Launch
from .support import interpreting
from .tiling import ceil_div, power_of_two

_REFERENCE_ROWS = 256


class Spans(NamedTuple):
    """The rows of a table (batch, 5, length) of int32. Queries have one, and keys another.

    A query sees a key that is in its span and whose level is at least its own. A key's span
    includes all the queries that see it. An empty span starts after it ends.
    """

    start: torch.Tensor
    end: torch.Tensor
    solid_start: torch.Tensor  # of a part of the span in which nothing is hidden
    solid_end: torch.Tensor
    level: torch.Tensor


class _Tiles(NamedTuple):
    owned: int  # positions that a program writes the results of
    step: int  # positions of the other side that it takes at a time
    warps: int


# By the head's width. Each fits in 99 KiB of shared memory, which is the least that a card has.
_FORWARD_TILES = {64: _Tiles(128, 64, 4), 128: _Tiles(128, 64, 8), 256: _Tiles(64, 16, 4)}
_BACKWARD_TILES = {64: _Tiles(64, 64, 4), 128: _Tiles(64, 32, 4), 256: _Tiles(32, 16, 4)}


@dataclass(frozen=True)
class Attention:
    """Takes queries, keys, values and both tables; then the result, and a float for each query.

    Tensors are (batch, heads, length, width). Results are dense, with the heads side by side.
    """

    batch: int
    heads: tuple[int, int]  # of the queries, and of the keys
    lengths: tuple[int, int]  # the same
    widths: tuple[int, int]  # of the keys, and of the values
    strides: tuple[int, ...]  # the first three of each tensor that it is given; the last is 1
    scale: float
    causal: bool  # whether the spans are known to end at the diagonal
    dtype: torch.dtype

    @property
    def in_triton(self) -> bool:
        """PyTorch's own kernels have the better float32 products."""
        right = self.dtype == torch.float16 or (self.dtype == torch.bfloat16 and not interpreting())
        return right and self.widths[0] == self.widths[1] <= max(_FORWARD_TILES)

    @property
    def reference_workspace(self) -> int:
        return self._slice_bytes(copies=1)

    def _slice_bytes(self, copies: int) -> int:
        """Its mask, and so many copies of its result and of repeated keys and values."""
        rows, size = min(self.lengths[0], _REFERENCE_ROWS), self.dtype.itemsize
        repeated = self.lengths[1] * sum(self.widths) * (self.heads[0] > self.heads[1])
        tensors = copies * self.heads[0] * (repeated + rows * self.widths[1]) * size
        return self.batch * (rows * self.lengths[1] * (2 + size) + tensors)

    def reference(self, *tensors: torch.Tensor) -> None:
        query, key, value, *tables, out, _ = tensors
        for rows, seen in self._slices():
            operands = query[:, :, rows], key[:, :, seen], value[:, :, seen]
            out[:, :, rows] = self._attend(*operands, tables[0][..., rows], tables[1][..., seen])

    def _slices(self) -> Iterator[tuple[slice, slice]]:
        """Some queries, and the keys that they may see."""
        for start in range(0, self.lengths[0], _REFERENCE_ROWS):
            end = start + _REFERENCE_ROWS
            yield slice(start, end), slice(end if self.causal else None)

    def _attend(self, *tensors: torch.Tensor) -> torch.Tensor:
        query, key, value, of_queries, of_keys = tensors
        spans = Spans(*of_queries[:, :, None, :, None].unbind(1))
        steps = torch.arange(key.shape[2], dtype=torch.int32, device=key.device)
        mask = Spans(*of_keys[:, :, None, None].unbind(1)).level >= spans.level
        mask &= steps >= spans.start
        mask &= steps < spans.end
        if (group := self.heads[0] // self.heads[1]) > 1:
            key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
        # cuDNN would build a kernel for each slice, and may not give zeros.
        others = sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
        with others if query.is_cuda else contextlib.nullcontext():
            return functional.scaled_dot_product_attention(
                query, key, value, mask, scale=self.scale
            )

    def launch(self) -> Launch:
        tiles = self._tiles(_FORWARD_TILES)
        programs = self.batch * self.heads[0] * ceil_div(self.lengths[0], tiles.owned)
        dtypes = (*[self.dtype] * 3, torch.int32, torch.int32, self.dtype, torch.float32)
        return Launch(_forward, dtypes, self._scalars(), programs, *self._constants(tiles))

    def _tiles(self, by_width: dict[int, _Tiles]) -> _Tiles:
        return by_width[max(64, power_of_two(self.widths[0]))]

    def _unit(self) -> int:
        return math.gcd(*(factor(stride, 8) for stride in self.strides))

    def _scalars(self) -> tuple[int | float, ...]:
        strides = (stride // self._unit() for stride in self.strides)
        return self.batch, *self.lengths, self.scale, *strides

    def _constants(self, tiles: _Tiles) -> tuple[int, tuple[int, ...]]:
        heads = self.heads[1], self.heads[0] // self.heads[1]
        widths = self.widths[0], max(16, power_of_two(self.widths[0]))
        return tiles.warps, (*heads, *widths, self._unit(), *tiles[:2], interpreting())


class AttentionBackward(Attention):
    """Takes queries, keys, values, the result's gradient, both tables, forward's floats, and each
    query's dot product of result and gradient; then the three gradients."""

    @property
    def reference_workspace(self) -> int:
        gradients = self.batch * self.lengths[1] * sum(self.widths) * self.heads[1]
        sums = 4 * gradients if self.dtype.itemsize < 4 else 0
        return self._slice_bytes(copies=2) + gradients * self.dtype.itemsize + sums

    def reference(self, *tensors: torch.Tensor) -> None:
        query, key, value, slope, of_queries, of_keys, _, _, of_query, *results = tensors
        sums = [each.zero_().to(torch.promote_types(each.dtype, torch.float32)) for each in results]
        for rows, seen in self._slices():
            parts = query[:, :, rows], key[:, :, seen], value[:, :, seen]
            with torch.inference_mode(False):  # turns autograd on, which a plan runs below
                operands = [each.detach().requires_grad_() for each in parts]
                out = self._attend(*operands, of_queries[..., rows], of_keys[..., seen])
            of_query[:, :, rows], *rest = torch.autograd.grad(out, operands, slope[:, :, rows])
            for total in sums:
                total[:, :, seen] += rest.pop(0)
            del out  # before the next slice makes its own
        for result, total in zip(results, sums):
            result.copy_(total)

    def launch(self) -> Launch:
        tiles = self._tiles(_BACKWARD_TILES)
        owners = (heads * ceil_div(n, tiles.owned) for heads, n in zip(self.heads, self.lengths))
        dtypes = (*[self.dtype] * 4, *[torch.int32] * 2, *[torch.float32] * 2, *[self.dtype] * 3)
        programs = self.batch * sum(owners)
        return Launch(_backward, dtypes, self._scalars(), programs, *self._constants(tiles))


# The kernels walk the other side's tiles twice: those on the spans' borders, and then the solid
# ones between. Scores are in base 2. Triton 3.6's interpreter cannot take a tensor for a range.


def _forward(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    of_queries: tl.tensor,
    of_keys: tl.tensor,
    OUT: tl.tensor,
    log_sums: tl.tensor,
    batch: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    q_sample: tl.tensor,
    q_head: tl.tensor,
    q_row: tl.tensor,
    k_sample: tl.tensor,
    k_head: tl.tensor,
    k_row: tl.tensor,
    v_sample: tl.tensor,
    v_head: tl.tensor,
    v_row: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    UNIT: tl.constexpr,
    OWNED: tl.constexpr,
    STEP: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> None:
    program, tiles = tl.program_id(0), tl.cdiv(queries, OWNED)
    member = program % GROUP  # neighbours read the same keys, and the longest spans go first
    rows = (tiles - 1 - program // GROUP % tiles) * OWNED + tl.arange(0, OWNED)
    key_head = (program // GROUP // tiles % KEY_HEADS).to(tl.int64)
    sample = (program // GROUP // tiles // KEY_HEADS).to(tl.int64)
    head = key_head * GROUP + member
    lanes, steps = tl.arange(0, LANES)[None, :], tl.arange(0, STEP)
    real, far_rows = rows < queries, rows.to(tl.int64)[:, None]
    own = real[:, None] & (lanes < WIDTH)

    table = of_queries + sample * 5 * queries + rows
    start, end = tl.load(table, real, keys), tl.load(table + queries, real, 0)
    level = tl.load(table + 4 * queries, real, 0)
    first = tl.min(start, 0) // STEP
    last = tl.maximum(tl.cdiv(tl.max(end, 0), STEP), first)
    solid_first = tl.cdiv(tl.max(tl.load(table + 2 * queries, real, 0), 0), STEP)
    solid = tl.maximum(tl.min(tl.load(table + 3 * queries, real, keys), 0) // STEP - solid_first, 0)

    q = tl.load(Q + (sample * q_sample + head * q_head + far_rows * q_row) * UNIT + lanes, own, 0.0)
    K += (sample * k_sample + key_head * k_head + steps[:, None] * k_row) * UNIT + lanes
    V += (sample * v_sample + key_head * v_head + steps[:, None] * v_row) * UNIT + lanes
    levels = of_keys + (sample * 5 + 4) * keys
    top = tl.full((OWNED,), -3.4028234663852886e38, tl.float32)  # finite, as -inf - -inf is NaN
    total = tl.zeros((OWNED,), tl.float32)
    out = tl.zeros((OWNED, LANES), tl.float32)
    for SOLID in tl.static_range(2):
        count = solid if SOLID else last - first - solid
        for trip in range(count.handle.data.item() if INTERPRETED else count):
            tile = (solid_first if SOLID else first) + trip
            if not SOLID:
                tile += tl.where(tile >= solid_first, solid, 0)
            cols, far = tile * STEP + steps, tile.to(tl.int64) * STEP * UNIT
            there = ((cols < keys) | (SOLID == 1))[:, None] & (lanes < WIDTH)
            k = tl.load(K + far * k_row, there, 0.0)
            scores = tl.dot(q, tl.trans(k)) * (scale * 1.4426950408889634)
            if not SOLID:
                seen = (cols[None, :] >= start[:, None]) & (cols[None, :] < end[:, None])
                seen &= tl.load(levels + cols, cols < keys, 0)[None, :] >= level[:, None]
                scores = tl.where(seen, scores, float("-inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            weights, shrink = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
            total = total * shrink + tl.sum(weights, 1)
            v = tl.load(V + far * v_row, there, 0.0)
            out = tl.dot(weights.to(v.dtype), v, out * shrink[:, None])
            top = new_top

    total = tl.where(total == 0, 1.0, total)
    place = ((sample * queries + far_rows) * (KEY_HEADS * GROUP) + head) * WIDTH + lanes
    tl.store(OUT + place, (out / total[:, None]).to(q.dtype), own)
    log_sums += (sample * (KEY_HEADS * GROUP) + head) * queries
    tl.store(log_sums + rows, top + tl.log2(total), real)


def _backward(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    SLOPE: tl.tensor,
    of_queries: tl.tensor,
    of_keys: tl.tensor,
    log_sums: tl.tensor,
    dots: tl.tensor,
    DQ: tl.tensor,
    DK: tl.tensor,
    DV: tl.tensor,
    batch: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    q_sample: tl.tensor,
    q_head: tl.tensor,
    q_row: tl.tensor,
    k_sample: tl.tensor,
    k_head: tl.tensor,
    k_row: tl.tensor,
    v_sample: tl.tensor,
    v_head: tl.tensor,
    v_row: tl.tensor,
    s_sample: tl.tensor,
    s_head: tl.tensor,
    s_row: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    UNIT: tl.constexpr,
    OWNED: tl.constexpr,
    STEP: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> None:
    # Those that own keys come first, as each works for a whole group of heads.
    key_owners = batch * KEY_HEADS * tl.cdiv(keys, OWNED)
    owns_keys = tl.program_id(0) < key_owners
    program = tl.where(owns_keys, tl.program_id(0), (tl.program_id(0) - key_owners) // GROUP)
    length, other = tl.where(owns_keys, keys, queries), tl.where(owns_keys, queries, keys)
    tiles = tl.cdiv(length, OWNED)
    rows = tl.where(owns_keys, program % tiles, tiles - 1 - program % tiles) * OWNED
    rows += tl.arange(0, OWNED)
    key_head = (program // tiles % KEY_HEADS).to(tl.int64)
    sample = (program // tiles // KEY_HEADS).to(tl.int64)
    lanes, steps = tl.arange(0, LANES)[None, :], tl.arange(0, STEP)
    real, far_rows = rows < length, rows.to(tl.int64)[:, None]
    own = real[:, None] & (lanes < WIDTH)

    of_queries += sample * 5 * queries
    of_keys += sample * 5 * keys
    table = (of_keys if owns_keys else of_queries) + rows
    start, end = tl.load(table, real, other), tl.load(table + length, real, 0)
    level = tl.load(table + 4 * length, real, 0)
    first = tl.min(start, 0) // STEP
    last = tl.maximum(tl.cdiv(tl.max(end, 0), STEP), first)
    solid_first = tl.cdiv(tl.max(tl.load(table + 2 * length, real, 0), 0), STEP)
    solid = tl.maximum(tl.min(tl.load(table + 3 * length, real, other), 0) // STEP - solid_first, 0)

    Q += (sample * q_sample + key_head * GROUP * q_head) * UNIT
    SLOPE += (sample * s_sample + key_head * GROUP * s_head) * UNIT
    K += (sample * k_sample + key_head * k_head) * UNIT
    V += (sample * v_sample + key_head * v_head) * UNIT
    log_sums += (sample * KEY_HEADS + key_head) * GROUP * queries
    dots += (sample * KEY_HEADS + key_head) * GROUP * queries
    if owns_keys:  # so scores are transposed
        k = tl.load(K + far_rows * k_row * UNIT + lanes, own, 0.0)
        v = tl.load(V + far_rows * v_row * UNIT + lanes, own, 0.0)
        dk = tl.zeros((OWNED, LANES), tl.float32)
        dv = tl.zeros((OWNED, LANES), tl.float32)
        for SOLID in tl.static_range(2):
            count = GROUP * (solid if SOLID else last - first - solid)
            for trip in range(count.handle.data.item() if INTERPRETED else count):
                tile = (solid_first if SOLID else first) + trip // GROUP
                if not SOLID:
                    tile += tl.where(tile >= solid_first, solid, 0)
                cols, far = tile * STEP + steps, tile.to(tl.int64) * STEP
                mate = tl.cast(trip % GROUP, tl.int64)
                inside = (cols < queries) | (SOLID == 1)
                there = inside[:, None] & (lanes < WIDTH)
                q_tile = Q + (mate * q_head + far * q_row) * UNIT
                s_tile = SLOPE + (mate * s_head + far * s_row) * UNIT
                qs = tl.load(q_tile + (steps[:, None] * q_row * UNIT + lanes), there, 0.0)
                slopes = tl.load(s_tile + (steps[:, None] * s_row * UNIT + lanes), there, 0.0)
                scores = tl.dot(k, tl.trans(qs)) * (scale * 1.4426950408889634)
                scores -= tl.load(log_sums + mate * queries + cols, inside, 0.0)[None, :]
                if not SOLID:
                    seen = rows[:, None] >= tl.load(of_queries + cols, inside, 0)[None, :]
                    seen &= rows[:, None] < tl.load(of_queries + queries + cols, inside, 0)[None, :]
                    needs = tl.load(of_queries + 4 * queries + cols, inside, 0)
                    scores = tl.where(seen & (level[:, None] >= needs[None, :]), scores, -1e30)
                weights = tl.exp2(scores)
                dv = tl.dot(weights.to(v.dtype), slopes, dv)
                shifts = tl.load(dots + mate * queries + cols, inside, 0.0)[None, :]
                changes = weights * (tl.dot(v, tl.trans(slopes)) - shifts)
                dk = tl.dot(changes.to(k.dtype), qs, dk)
        place = ((sample * keys + far_rows) * KEY_HEADS + key_head) * WIDTH + lanes
        tl.store(DK + place, (dk * scale).to(k.dtype), own)
        tl.store(DV + place, dv.to(v.dtype), own)
    else:
        member = ((tl.program_id(0) - key_owners) % GROUP).to(tl.int64)
        q = tl.load(Q + (member * q_head + far_rows * q_row) * UNIT + lanes, own, 0.0)
        slope = tl.load(SLOPE + (member * s_head + far_rows * s_row) * UNIT + lanes, own, 0.0)
        log_sum = tl.load(log_sums + member * queries + rows, real, 0.0)[:, None]
        shift = tl.load(dots + member * queries + rows, real, 0.0)[:, None]
        dq = tl.zeros((OWNED, LANES), tl.float32)
        for SOLID in tl.static_range(2):
            count = solid if SOLID else last - first - solid
            for trip in range(count.handle.data.item() if INTERPRETED else count):
                tile = (solid_first if SOLID else first) + trip
                if not SOLID:
                    tile += tl.where(tile >= solid_first, solid, 0)
                cols, far = tile * STEP + steps, tile.to(tl.int64) * STEP * UNIT
                there = ((cols < keys) | (SOLID == 1))[:, None] & (lanes < WIDTH)
                ks = tl.load(K + far * k_row + (steps[:, None] * k_row * UNIT + lanes), there, 0.0)
                vs = tl.load(V + far * v_row + (steps[:, None] * v_row * UNIT + lanes), there, 0.0)
                scores = tl.dot(q, tl.trans(ks)) * (scale * 1.4426950408889634) - log_sum
                if not SOLID:
                    seen = (cols[None, :] >= start[:, None]) & (cols[None, :] < end[:, None])
                    levels = tl.load(of_keys + 4 * keys + cols, cols < keys, 0)
                    scores = tl.where(seen & (levels[None, :] >= level[:, None]), scores, -1e30)
                changes = tl.exp2(scores) * (tl.dot(slope, tl.trans(vs)) - shift)
                dq = tl.dot(changes.to(q.dtype), ks, dq)
        head = key_head * GROUP + member
        place = ((sample * queries + far_rows) * (KEY_HEADS * GROUP) + head) * WIDTH + lanes
        tl.store(DQ + place, (dq * scale).to(q.dtype), own)
