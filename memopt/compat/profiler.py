"""Measure memory on the CPU."""

import collections
from collections.abc import Callable
from typing import Any

import torch

profiling = torch.autograd._profiler_enabled


def cpu_peak_bytes(function: Callable[[], Any]) -> int:
    """By the legacy profiler, which keeps to this thread and prints nothing."""
    kinds = torch._C._profiler
    flags = (False, True, False, False, False)  # of which the second is memory
    config = kinds.ProfilerConfig(kinds.ProfilerState.CPU, *flags, kinds._ExperimentalConfig())
    torch.autograd._enable_profiler_legacy(config)
    try:
        function()
    finally:
        threads = torch.autograd._disable_profiler_legacy()
    live: collections.Counter[int] = collections.Counter()
    level = peak = 0
    for change in (event.cpu_memory_usage() for events in threads for event in events):
        if change > 0 or live[-change] > 0:  # freeing an older block earns no credit
            live[abs(change)] += 1 if change > 0 else -1
            level += change
            peak = max(peak, level)
    return peak
