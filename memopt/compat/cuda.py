"""CUDA's streams, library flags and allocator pools."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .patching import replaced

_WAIT_FOR_THE_DEVICE = (
    *("_cuda_synchronize", "_accelerator_synchronizeDevice"),
    *("_cuda_emptyCache", "_accelerator_emptyCache"),
)


def raw_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


def cudnn_flags() -> tuple[bool, bool, bool]:
    """benchmark, deterministic and allow_tf32, as `torch.convolution` would pass them."""
    c = torch._C  # the public properties cost ten times as much, on every convolution
    deterministic = c._get_cudnn_deterministic() or c._get_deterministic_algorithms()
    tf32 = c._get_fp32_precision_getter("cuda", "conv") == "tf32"
    return c._get_cudnn_benchmark(), deterministic, tf32


def cublas_flags() -> tuple[Any, ...]:
    c = torch._C
    return (
        c._get_fp32_precision_getter("cuda", "matmul"),
        c._get_cublas_allow_bf16_reduced_precision_reduction(),
        c._get_cublas_allow_fp16_reduced_precision_reduction(),
        c._get_cublas_allow_fp16_accumulation(),
    )


def free_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def allocator_settings() -> str:
    """As `PYTORCH_ALLOC_CONF` gave them, or whoever set them last."""
    return torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"]


def splits_blocks_exactly() -> bool:
    """Whether the allocator cuts any block to the size that is asked for, as it does by default."""
    if torch.cuda.get_allocator_backend() != "native" or torch.version.hip:
        return False
    settings = allocator_settings().replace(" ", "")
    changes = "expandable_segments:True", "max_split_size", "roundup_power2"
    return not any(each in settings for each in changes)


def set_allocator_settings(settings: str) -> None:
    torch._C._accelerator_setAllocatorSettings(settings)


def release_pool(device: int, pool: Any) -> None:
    """Undo one `allocating_from`. The last lets the allocator give the pool's memory back."""
    torch._C._cuda_releasePool(device, pool)


@contextlib.contextmanager
def allocating_from(device: int, pool: Any) -> Iterator[None]:
    """This thread allocates from a private pool, which keeps its memory until it is released."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(device, pool)
    try:
        yield
    finally:
        torch._C._cuda_endAllocateToPool(device, pool)


@contextlib.contextmanager
def device_waits_postponed() -> Iterator[None]:
    """Another thread's `synchronize` or `empty_cache` starts only once this block has ended."""
    ended, owner = threading.Event(), threading.get_ident()

    def later(function: Callable[..., Any], *args: Any) -> Any:
        if threading.get_ident() != owner:
            ended.wait()
        return function(*args)

    with contextlib.ExitStack() as stack:
        stack.callback(ended.set)
        for name in _WAIT_FOR_THE_DEVICE:
            postponed = functools.partial(later, getattr(torch._C, name))
            stack.enter_context(replaced(torch._C, name, postponed))
        yield


def blocks_freed(device: torch.device) -> int:
    """How many the allocator has given back to the device so far."""
    return torch.cuda.memory_stats_as_nested_dict(device)["num_device_free"]
