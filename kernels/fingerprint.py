"""One integer for each of many tensors, which changes if any of its bits do.

Each tensor is read once, all in one launch. Its words are mixed with their positions and summed.
Integer sums do not depend on their order, so the atomic additions give the same result every time.
The PyTorch body gives other numbers than the kernel; each is only ever compared with itself.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch

from ..ir.strides import is_dense
from .language import tl
from .launch import Launch

_BLOCK = 8192  # words of four bytes, for one program
_WARPS = 8
_DIRECT = 1024  # words that the PyTorch body weighs one by one
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_SLICES = 16


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(1 << 62, (_DIRECT,), generator=generator, device="cpu") | 1).to(device)


def reference(tensor: torch.Tensor) -> torch.Tensor:
    sizes = [size if stride else 1 for size, stride in zip(tensor.shape, tensor.stride())]
    if is_dense(sizes, tensor.stride()):
        return _of_vector(tensor.as_strided((math.prod(sizes),), (1,)))
    parts = tensor.as_strided(sizes, tensor.stride()).chunk(_SLICES)  # each is copied
    return _of_vector(torch.stack([_of_vector(part.contiguous().view(-1)) for part in parts]))


def _of_vector(vector: torch.Tensor) -> torch.Tensor:
    """A long one is folded into a matrix, and known by the sums of its rows and columns."""
    start = int(vector.storage_offset()) * vector.itemsize
    words = vector.view(_WORDS[math.gcd(4, vector.nbytes, start)])
    while (count := len(words)) > _DIRECT:
        width = math.isqrt(count) | 1  # odd, or flipping every sign would cancel out in each row
        matrix = words[: count - count % width].view(-1, width)
        sums = (matrix.sum(dim, dtype=words.dtype) for dim in (0, 1))
        words = torch.cat([*sums, words[matrix.numel() :]])
    return (words * _weights(vector.device)[: len(words)]).sum()


def blocks(sizes: Sequence[int]) -> torch.Tensor:
    """For tensors of so many bytes, a row a program: its tensor, first word and words left."""
    words = np.array(sizes) // 4
    counts = -(-words // _BLOCK)
    owners = np.repeat(np.arange(len(sizes)), counts)
    starts = (np.arange(len(owners)) - (counts.cumsum() - counts)[owners]) * _BLOCK
    return torch.from_numpy(np.stack([owners, starts, words[owners] - starts], 1))


def table(addresses: Sequence[int]) -> torch.Tensor:
    """A zero for each tensor's result, and then their addresses."""
    return torch.from_numpy(np.array([*[0] * len(addresses), *addresses]))


def launch(count: int, programs: int) -> Launch:
    """Takes `table` and `blocks`. The tensors are dense, and aligned to four bytes at both ends."""
    return Launch(_kernel, (torch.int64, torch.int64), (count,), programs, _WARPS, (_BLOCK,))


def _kernel(table: tl.tensor, blocks: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    row = blocks + 3 * tl.program_id(0).to(tl.int64)
    owner, start, length = tl.load(row), tl.load(row + 1), tl.load(row + 2)
    words = tl.load(table + count + owner).to(tl.pointer_type(tl.uint32)) + start
    lanes = tl.arange(0, BLOCK)
    x = tl.load(words + lanes, lanes < length, 0)
    weights = (start + lanes).to(tl.uint32) * 0x1E3779B1
    weights = (weights ^ (weights >> 15)) * 0x2C1B3C6D | 1
    total = tl.sum(x.to(tl.uint64) * weights.to(tl.uint64), 0)
    tl.atomic_add(table + owner, total.to(tl.int64, bitcast=True), sem="relaxed")
