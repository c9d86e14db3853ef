"""Copies within host memory that helper threads make."""

import functools
from collections.abc import Callable

import numpy as np
import torch


def numpy_has(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point or dtype in (torch.float16, torch.float32, torch.float64)


def single_call_copy(dst: torch.Tensor, src: torch.Tensor) -> Callable[[], object]:
    """Return a function that copies, through NumPy wherever that is as quick and as exact.

    Every call of PyTorch's lets go of the GIL. A helper thread that makes several has to be woken
    for each, at the cost of the thread that holds the GIL.
    """
    plain = src.is_cpu and not (src.is_conj() or src.is_neg()) and numpy_has(src.dtype)
    if plain and dst.dtype in (src.dtype, torch.float32) and not src.is_complex():
        return functools.partial(np.copyto, dst.numpy(), src.detach().numpy(), "unsafe")
    return functools.partial(dst.copy_, src)
