"""Hold CUDA's allocator to a limit while memopt runs: it then reuses what it has cached."""

import contextlib
import threading
from collections.abc import Iterator

import torch


class Limiter:
    def __init__(self, device: torch.device, nbytes: int) -> None:
        """`nbytes` beyond what is reserved now."""
        self.device, self._depth, self._lock = device, 0, threading.Lock()
        self.extra = 0  # bytes, for tensors that are no part of the job
        self._before, self._nbytes, self._allocated = 1.0, nbytes, 0
        if device.type == "cuda":
            torch.cuda.empty_cache()
            self._nbytes += torch.cuda.memory_reserved(device)
            self._allocated = torch.cuda.memory_allocated(device)

    def allocated_since(self) -> int:
        on_card = self.device.type == "cuda"
        return torch.cuda.memory_allocated(self.device) - self._allocated if on_card else 0

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        self._nest(1)
        try:
            yield
        finally:
            self._nest(-1)

    def _nest(self, change: int) -> None:
        if self.device.type != "cuda":
            return
        total = torch.cuda.get_device_properties(self.device).total_memory
        with self._lock:
            if not self._depth:
                self._before = torch.cuda.get_per_process_memory_fraction(self.device)
            self._depth += change
            share = min(self._before, (self._nbytes + self.extra) / total if self._depth else 1.0)
            torch.cuda.set_per_process_memory_fraction(share, self.device)
