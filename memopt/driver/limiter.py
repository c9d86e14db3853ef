"""Hold CUDA's allocator to a limit while memopt runs: it then reuses what it has cached."""

import contextlib
import threading
from collections.abc import Iterator

import torch


class Limiter:
    def __init__(self, device: torch.device, nbytes: int) -> None:
        """`nbytes` beyond what is reserved now."""
        self.device, self._depth, self._lock = device, 0, threading.Lock()
        self._share = self._before = 1.0
        if device.type == "cuda":
            torch.cuda.empty_cache()
            total = torch.cuda.get_device_properties(device).total_memory
            self._share = (torch.cuda.memory_reserved(device) + nbytes) / total

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        self._nest(1)
        try:
            yield
        finally:
            self._nest(-1)

    def _nest(self, change: int) -> None:
        if self._share >= 1:
            return
        with self._lock:
            if not self._depth:
                self._before = torch.cuda.get_per_process_memory_fraction(self.device)
            self._depth += change
            share = min(self._before, self._share) if self._depth else self._before
            torch.cuda.set_per_process_memory_fraction(share, self.device)
