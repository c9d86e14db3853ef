"""Copies within host memory.

PyTorch's own use OpenMP. On an idle machine that is up to three times as fast as threads of ours,
which have to be woken. But it waits for a thread on every core, and if one core is busy, as with a
data loader, each copy takes a scheduler's tick: 8 ms on an H100 machine, against 0.3 for 8 MiB.
"""

import ctypes
import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

SHARES = 4
_SMALLEST_SHARE = 1 << 20
_TRIAL_COPIES = 2  # the first wakes the threads, and only the last counts
_TRIAL_SHARE = 0.04  # of the time
# The latest copy counts for little, and as at most this much slower, lest one hiccup unseat a way.
_WEIGHT, _WORST = 0.1, 4

_Way = Callable[[torch.Tensor, torch.Tensor], object]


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


@functools.cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(SHARES - 1, "memopt-copy")


def _copy_in_shares(dst: torch.Tensor, src: torch.Tensor) -> None:
    to, at, nbytes = dst.data_ptr(), src.data_ptr(), dst.nbytes
    size = max(_SMALLEST_SHARE, -(-nbytes // min(SHARES, torch.get_num_threads())))
    first, *rest = [(to + n, at + n, min(size, nbytes - n)) for n in range(0, nbytes, size)]
    shares = [_helpers().submit(ctypes.memmove, *share) for share in rest]
    try:
        ctypes.memmove(*first)
    finally:
        for share in shares:  # the memory must outlive them
            share.result()


class Race:
    """Copies by whichever way has lately been the faster, and now and then tries the other."""

    def __init__(self, *ways: _Way) -> None:
        self.paces = dict.fromkeys(ways, 0.0)  # seconds a byte
        self.trials = [way for way in ways for _ in range(_TRIAL_COPIES)]
        self.since_trial = 0.0  # the winner's paces, summed
        self.lock = threading.Lock()

    def __call__(self, dst: torch.Tensor, src: torch.Tensor) -> None:
        with self.lock:
            winner, *_, loser = sorted(self.paces, key=self.paces.__getitem__)
            if self.since_trial * _TRIAL_SHARE > _TRIAL_COPIES * self.paces[loser]:
                self.trials, self.since_trial = [loser] * _TRIAL_COPIES, 0.0
            on_trial = bool(self.trials)
            way = self.trials.pop() if on_trial else winner
        started = time.perf_counter()
        way(dst, src)
        pace = (time.perf_counter() - started) / dst.nbytes
        usual = self.paces[way]
        self.paces[way] = (
            pace if on_trial else usual + _WEIGHT * (min(pace, _WORST * usual) - usual)
        )
        self.since_trial += 0 if on_trial else pace


@functools.cache
def _race(magnitude: int) -> Race:
    return Race(torch.Tensor.copy_, _copy_in_shares)


def copy_in_parallel(dst: torch.Tensor, src: torch.Tensor) -> torch.Tensor:
    """Copy between tensors of one shape, not empty. Only PyTorch converts or gathers fast."""
    if dst.dtype != src.dtype or not (dst.is_contiguous() and src.is_contiguous()):
        return dst.copy_(src)
    _race(dst.nbytes.bit_length())(dst, src)
    return dst
