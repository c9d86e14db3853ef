"""Gathers a model's results in one host array."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .addresses import addressable, check_writable, overlap
from .foreign import borrow
from .host_copy import single_call_copy


class ResultRows:
    """Fills `out`, or else an array of its own, which grows if `total` is unknown."""

    def __init__(self, out: Any, data: Any, total: int | None) -> None:
        self.count = 0
        self._out = out
        self._total = total
        self._as_numpy = not isinstance(data, torch.Tensor)
        self._rows = None if out is None else _borrow_out(out, data, total)

    def expect(self, shape: torch.Size, dtype: torch.dtype) -> None:
        """Learn what one sample's result is like."""
        widened = torch.float32 if dtype == torch.bfloat16 else dtype  # NumPy has no bfloat16
        if self._rows is None:
            kept = widened if self._as_numpy else dtype
            self._rows = torch.empty(self._total or 0, *shape, dtype=kept, device="cpu")
        elif self._rows.shape[1:] != shape:
            raise ValueError(
                f"out has shape {tuple(self._rows.shape)}, but the model gives shape "
                f"{tuple(shape)} for each sample."
            )
        elif self._rows.dtype not in (dtype, widened):
            raise TypeError(f"out has dtype {self._rows.dtype}, but the model gives {dtype}.")

    def claim(self, results: torch.Tensor) -> Callable[[], object]:
        """Return a function that writes the next rows. It must end before the next claim."""
        assert self._rows is not None
        end = self.count + len(results)
        if end > len(self._rows):
            if self._out is not None:
                raise ValueError(f"out has {len(self._rows)} rows, but the data has more samples.")
            # Pages that are never written take no memory.
            grown = self._rows.new_empty(2 * end, *self._rows.shape[1:])
            grown[: self.count] = self._rows[: self.count]
            self._rows = grown
        start, self.count = self.count, end
        return single_call_copy(self._rows[start:end], results)

    def result(self) -> Any:
        if self._out is not None:
            return self._out if len(self._out) == self.count else self._out[: self.count]
        if self._rows is None:
            return np.empty(0, np.float32)
        rows = self._rows[: self.count]
        return rows.numpy() if self._as_numpy else rows


def _borrow_out(out: Any, data: Any, total: int | None) -> torch.Tensor:
    rows = borrow(out)
    if not rows.is_cpu:
        raise ValueError(f"out must be a host array, but is on device {rows.device}.")
    check_writable(rows, "out")
    if rows.dim() == 0 or total not in (None, len(rows)):
        raise ValueError(
            f"out has shape {tuple(rows.shape)}, but needs a row for each of {total} samples."
        )
    if isinstance(data, np.ndarray) and isinstance(out, np.ndarray):
        shared = np.shares_memory(data, out)  # also for strides that cannot be borrowed
    else:
        shared = isinstance(data, torch.Tensor) and addressable(data) and overlap(rows, data)
    if shared:
        raise ValueError("out and data overlap in memory. Pass separate arrays.")
    return rows
