"""Moves pageable memory through a ring of reused pinned buffers.

The host fills one buffer while the GPU empties another, so a transfer takes as long as the slower
of the two and not their sum.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from .. import streams
from .addresses import layout

SLOT_BYTES = 8 << 20
SLOTS = 3

Send = Callable[..., None]  # (dst, src, *operands): queues a copy to or from pinned memory


class _Slot(NamedTuple):
    memory: torch.Tensor
    fence: streams.Fence  # the GPU's last use of it

    def like(self, piece: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return self.memory.view(dtype)[: piece.numel()].view(piece.shape)


_Ring = collections.deque[_Slot]
_idle: dict[torch.device, list[_Ring]] = collections.defaultdict(list)


@contextlib.contextmanager
def _lease(device: torch.device) -> Iterator[_Ring]:
    """A ring of the caller's own. There are as many as threads have ever needed at once."""
    try:
        ring = _idle[device].pop()
    except IndexError:
        pin = device.type == "cuda"
        with torch.inference_mode(False):  # the ring outlives the caller's mode
            buffers = [
                torch.empty(SLOT_BYTES, dtype=torch.uint8, device="cpu", pin_memory=pin)
                for _ in range(SLOTS)
            ]
        ring = collections.deque(_Slot(buffer, streams.Fence()) for buffer in buffers)
    try:
        yield ring
    finally:
        _idle[device].append(ring)


def _next(ring: _Ring) -> _Slot:
    ring.rotate()
    ring[0].fence.wait()
    return ring[0]


_Group = list[torch.Tensor | None]


def _pieces(
    host: torch.Tensor, others: _Group, limit: int
) -> Iterator[tuple[torch.Tensor, _Group]]:
    """Cut tensors of one shape alike, in the host's address order, to `limit` elements each."""

    def cut(host: torch.Tensor, others: _Group) -> Iterator[tuple[torch.Tensor, _Group]]:
        if host.numel() <= limit:
            yield host, others
            return
        step = limit // (host.numel() // len(host))
        for start in range(0, len(host), step or 1):
            index = slice(start, start + step) if step else start
            yield from cut(host[index], [x if x is None else x[index] for x in others])

    order = layout(host.shape, host.stride()).order
    return cut(host.permute(order), [x if x is None else x.permute(order) for x in others])


def upload(
    dst: torch.Tensor, src: torch.Tensor, operands: _Group, wire: torch.dtype, send: Send
) -> None:
    """Cross the link as `wire`. On return `src` has been read; `dst` is written in stream order."""
    stream = streams.current(dst.device)
    with _lease(dst.device) as ring:
        for piece, (target, *rest) in _pieces(src, [dst, *operands], SLOT_BYTES // wire.itemsize):
            slot = _next(ring)
            send(target, slot.like(piece, wire).copy_(piece), *rest)
            slot.fence.set(stream)


def download(
    dst: torch.Tensor, src: torch.Tensor, operands: _Group, wire: torch.dtype, send: Send
) -> None:
    """Cross the link as `wire`. On return `dst` is complete."""
    stream = streams.current(src.device)
    arriving: collections.deque[tuple[torch.Tensor, _Slot]] = collections.deque()

    def land() -> None:
        piece, slot = arriving.popleft()
        slot.fence.wait()
        piece.copy_(slot.like(piece, wire))

    with _lease(src.device) as ring:
        for piece, sources in _pieces(dst, [src, *operands], SLOT_BYTES // wire.itemsize):
            if len(arriving) == len(ring):
                land()
            slot = _next(ring)
            send(slot.like(piece, wire), *sources)
            slot.fence.set(stream)
            arriving.append((piece, slot))
        while arriving:
            land()
