"""Copies to and from pinned host memory, beside the computation.

Device memory belongs to the computing stream throughout. A copy starts after all that it has
queued, and the plan keeps the memory from any other use until it has waited for the copy.
"""

import dataclasses
import functools
import weakref
from typing import Any

import torch

from .. import streams
from ..ir import Form, OpKind

# One long copy holds the default stream up until it ends: ResNet-50's step took 69 ms on an H100,
# against 46 ms in pieces of this size, and 45 ms with no copies at all.
_PIECE = 8 << 20

side_stream = functools.cache(streams.side)


def _copy_aside(
    host: Any, target: torch.Tensor, source: torch.Tensor, device: torch.device
) -> None:
    main, side = streams.current(device), side_stream(device)
    queued, copied = streams.Fence(), streams.Fence()
    queued.set(main)
    queued.hold(side)
    with streams.using(side):
        for to, piece in zip(target.split(_PIECE), source.split(_PIECE)):
            to.copy_(piece, non_blocking=True)
    copied.set(side)
    # The wait also happens if an exception ends the step early, and so frees the memory.
    host.wait_for_copy = weakref.finalize(host, copied.hold, main)


def _start_offload(source: torch.Tensor) -> torch.Tensor:
    host = torch.empty(source.shape, dtype=source.dtype, device="cpu", pin_memory=source.is_cuda)
    _copy_aside(host, host, source, source.device)
    return host


def _start_prefetch(host: torch.Tensor, *, out: torch.Tensor) -> None:
    _copy_aside(host, out, host, out.device)


def _finish(host: Any, on_device: torch.Tensor, *, out: torch.Tensor | None = None) -> None:
    host.wait_for_copy()


def _fetch(host: torch.Tensor, *, out: torch.Tensor) -> None:
    out.copy_(host, non_blocking=True)


def _overlapping(form: Form, run: Any) -> OpKind:
    return OpKind(form, run, recomputable=False, effect=True, link_bytes=lambda op: 0)


def stalling(kind: OpKind) -> OpKind:
    """The same, where no work is left to hide the copy behind."""
    return dataclasses.replace(kind, link_bytes=lambda op: op.reads[0].nbytes)


START_OFFLOAD = _overlapping(Form.ALLOCATES, _start_offload)
FINISH_OFFLOAD = _overlapping(Form.ALLOCATES, _finish)
START_PREFETCH = _overlapping(Form.FILLS, _start_prefetch)
FINISH_PREFETCH = _overlapping(Form.FILLS, _finish)
FETCH = stalling(OpKind(Form.FILLS, _fetch))
