"""Copies within host memory that do not go through OpenMP.

PyTorch's own wait for a thread on every core. If one core is busy, as with a data loader, each copy
then takes a scheduler's tick: 8 ms on an H100 machine, against 0.3 for 8 MiB.
"""

import ctypes
import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

SHARES = 4
_SMALLEST_SHARE = 1 << 20


def numpy_has(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point or dtype in (torch.float16, torch.float32, torch.float64)


def copy_alone(dst: torch.Tensor, src: torch.Tensor) -> None:
    """On this thread and without the GIL, wherever NumPy is as quick and as exact as PyTorch."""
    plain = src.is_cpu and not (src.is_conj() or src.is_neg()) and numpy_has(src.dtype)
    if plain and dst.dtype in (src.dtype, torch.float32) and not src.is_complex():
        np.copyto(dst.numpy(), src.detach().numpy(), "unsafe")
    else:
        dst.copy_(src)


@functools.cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(SHARES - 1, "memopt-copy")


def copy_in_shares(dst: torch.Tensor, src: torch.Tensor) -> torch.Tensor:
    """Both have one shape, and are not empty. Only PyTorch converts or gathers fast enough."""
    if dst.dtype != src.dtype or not (dst.is_contiguous() and src.is_contiguous()):
        return dst.copy_(src)
    to, at, nbytes = dst.data_ptr(), src.data_ptr(), dst.nbytes
    size = max(_SMALLEST_SHARE, -(-nbytes // min(SHARES, torch.get_num_threads())))
    first, *rest = [(to + n, at + n, min(size, nbytes - n)) for n in range(0, nbytes, size)]
    shares = [_helpers().submit(ctypes.memmove, *share) for share in rest]
    try:
        ctypes.memmove(*first)
    finally:
        for share in shares:  # the memory must outlive them
            share.result()
    return dst
