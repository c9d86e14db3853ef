"""Measure the memory and the time of a function that runs one step."""

import gc
import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from .. import host_memory
from ..compat.profiler import cpu_peak_bytes


class Usage(NamedTuple):
    allocated: int
    reserved: int | None  # the CPU's allocator keeps no cache

    def above(self, base: "Usage") -> "Usage":
        reserved = None if self.reserved is None else self.reserved - (base.reserved or 0)
        return Usage(self.allocated - base.allocated, reserved)


def at_rest(device: torch.device) -> Usage:
    """What stays once garbage and cached blocks are gone: the base for `peak`."""
    gc.collect()
    if device.type != "cuda":
        return Usage(0, None)
    torch.cuda.empty_cache()
    return Usage(torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device))


def peak(step: Callable[[], object], device: torch.device) -> Usage:
    """The most that the device's allocator held during the step. Warm the step up first."""
    if device.type != "cuda":
        return Usage(cpu_peak_bytes(step), None)
    at_rest(device)  # else older garbage would be in the peak, and not in the base
    torch.cuda.reset_peak_memory_stats(device)
    step()
    step()  # the second meets the blocks that the first left in the cache
    return Usage(torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device))


def room(device: torch.device) -> float:
    """The most that is safe to ask for. A GPU refuses what it lacks; Linux kills the process."""
    return host_memory.available() if device.type == "cpu" else math.inf


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocator refused. The CPU's raises a plain RuntimeError."""
    refused = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return refused or "DefaultCPUAllocator" in str(error)


def seconds(step: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    """The mean time of a step, over steps that are queued one behind the other."""
    wait = torch.cuda.synchronize if device.type == "cuda" else torch.cpu.synchronize
    wait(device)
    started = time.perf_counter()
    for _ in range(repeats):
        step()
    wait(device)
    return (time.perf_counter() - started) / repeats


def median_seconds(step: Callable[[], object], device: torch.device) -> float:
    repeats = 3 if device.type == "cuda" else 1
    return statistics.median(seconds(step, device, repeats) for _ in range(3))


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
