"""Copies to and from pinned host memory, beside the computation.

Device memory belongs to the computing stream throughout. A copy starts after all that it has
queued, and the plan keeps the memory from any other use until it has waited for the copy.
"""

import functools
import weakref
from typing import Any

import torch

# One long copy holds the default stream up until it ends: ResNet-50's step took 69 ms on an H100,
# against 46 ms in pieces of this size, and 45 ms with no copies at all.
_PIECE = 8 << 20


@functools.cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _copy_aside(
    host: Any, target: torch.Tensor, source: torch.Tensor, device: torch.device
) -> None:
    main, side = torch.cuda.current_stream(device), side_stream(device)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        for to, piece in zip(target.split(_PIECE), source.split(_PIECE)):
            to.copy_(piece, non_blocking=True)
    # The wait also happens if an exception ends the step early, and so frees the memory.
    host.wait_for_copy = weakref.finalize(host, main.wait_event, side.record_event())


def start_offload(source: torch.Tensor) -> torch.Tensor:
    host = torch.empty(source.shape, dtype=source.dtype, device="cpu", pin_memory=True)
    _copy_aside(host, host, source, source.device)
    return host


def finish_offload(host: Any, source: torch.Tensor) -> None:
    host.wait_for_copy()


def start_prefetch(host: torch.Tensor, *, out: torch.Tensor) -> None:
    _copy_aside(host, out, host, out.device)


def finish_prefetch(host: Any, arriving: torch.Tensor, *, out: torch.Tensor) -> None:
    host.wait_for_copy()


def fetch(host: torch.Tensor, *, out: torch.Tensor) -> None:
    out.copy_(host, non_blocking=True)
