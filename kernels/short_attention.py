"""softmax(q k^T) v with no mask, on a few hundred positions at most, as in a vision transformer.

The libraries' kernels are made for long sequences. Here each tensor crosses memory once, in any
layout, and there are no atomics and no workspace. Forward saves one float a query and head.
"""

import math
from dataclasses import dataclass

import torch

from . import short_attention_triton
from .launch import Launch, define
from .short_attention_triton import UNIT, WARPS, Scheme
from .tiling import is_wide

_LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class ShortAttention:
    """Takes queries, keys, values and the result; then, for a backward, a float for each query.

    Tensors are (batch, heads, length, width). The floats are dense, with their rows `padded`.
    """

    shape: tuple[int, ...]  # of the queries
    keys: int
    strides: tuple[tuple[int, ...], ...]  # the first three of each tensor; the last is 1
    scale: float
    dtype: torch.dtype
    keeps_sums: bool = True

    @property
    def reference_workspace(self) -> int:
        """Four float32 copies of the scores, and of each tensor one."""
        batch, heads, queries, width = self.shape
        tensors = len(self.strides) * max(queries, self.keys) * width
        return 4 * batch * heads * (4 * queries * self.keys + tensors)

    def _scores(self, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return (query.float() @ key.float().mT).mul_(self.scale)

    def reference(self, *tensors: torch.Tensor) -> None:
        query, key, value, out, *floats = tensors
        scores = self._scores(query, key)
        out.copy_(scores.softmax(-1) @ value.float())
        for log_sums in floats:
            log_sums[..., : self.shape[2]] = scores.logsumexp(-1) * _LOG2_E

    @property
    def _scheme(self) -> Scheme:
        _, _, queries, width = self.shape
        wide = is_wide(*(max(queries, self.keys) * row for _, _, row in self.strides))
        return Scheme(queries, self.keys, width, wide)

    def _launch(self, source: str, floats: int) -> Launch:
        batch, heads, *_ = self.shape
        dtypes = (self.dtype,) * len(self.strides) + (torch.float32,) * floats
        strides = (stride // UNIT for each in self.strides for stride in each)
        return Launch(define(source), dtypes, (heads, self.scale, *strides), batch * heads, WARPS)

    def launch(self) -> Launch:
        source = short_attention_triton.forward(self._scheme, self.keeps_sums)
        return self._launch(source, self.keeps_sums)


class ShortAttentionBackward(ShortAttention):
    """Takes forward's four tensors, the result's gradient and the three others' gradients; then
    forward's floats, and as many for its own use."""

    def reference(self, *tensors: torch.Tensor) -> None:
        query, key, value, out, slope, of_query, of_key, of_value, _, _ = tensors
        weights, slope = self._scores(query, key).softmax(-1), slope.float()
        of_value.copy_(weights.mT @ slope)
        changes = (slope @ value.float().mT).sub_((out * slope).sum(-1, keepdim=True))
        changes.mul_(weights).mul_(self.scale)
        of_query.copy_(changes @ key.float())
        of_key.copy_(changes.mT @ query.float())

    def launch(self) -> Launch:
        return self._launch(short_attention_triton.backward(self._scheme), 2)
