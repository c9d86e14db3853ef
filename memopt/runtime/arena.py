"""Lease arenas. One is returned by dropping the last reference to it.

Among ordinary blocks, an idle arena would be split by the next batch or an optimizer's state, and
the next step would reserve a second one. CUDA's caching allocator keeps the blocks of each stream
apart, so arenas are allocated in the name of a stream that nothing else knows. Unlike a MemPool's,
those blocks are still given up by `empty_cache`, and when anyone runs out of memory.

Each stream that runs plans has its own such stream, so an arena is only ever reused by work that is
queued behind its last user.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence

import torch

from .. import compat
from .cuda_driver import new_stream

_SMALL = 16 << 20  # an arena this small does no harm among ordinary blocks


class _Shelf:
    def __init__(self, device: torch.device) -> None:
        self.stream = new_stream(device)
        self.largest, self.usable = 0, True
        self.frees = -1  # how often memory had been given back to the device, when last leased

    def make_room(self, nbytes: int) -> None:
        self.largest = nbytes
        # Expandable segments do not fragment, and unmapping one waits for its own stream alone.
        self.usable = not any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
        torch.cuda.empty_cache()  # smaller arenas would stay reserved


_shelves: dict[tuple[int, int], _Shelf] = {}
_lock = threading.RLock()


def _shelf(device: torch.device) -> _Shelf:
    key = device.index, compat.cuda.raw_stream(device.index)
    return _shelves.get(key) or _shelves.setdefault(key, _Shelf(device))


def lease(nbytes: int, device: torch.device, beside: Sequence[int] = ()) -> torch.Tensor:
    """`beside` are the blocks for the rest of the step to carve up."""
    if (
        device.type != "cuda"
        or nbytes + sum(beside) <= _SMALL
        or torch.version.hip
        or torch.cuda.is_current_stream_capturing()
        or torch.cuda.get_allocator_backend() != "native"
    ):
        return torch.empty(nbytes, dtype=torch.uint8, device=device)
    with _lock:
        shelf = _shelf(device)
        if nbytes > shelf.largest:
            shelf.make_room(nbytes)
        if beside and shelf.usable:
            _reserve(shelf, beside, nbytes, device)
        with torch.cuda.stream(shelf.stream if shelf.usable else None):
            return torch.empty(nbytes, dtype=torch.uint8, device=device)


def _reserve(shelf: _Shelf, blocks: Sequence[int], arena_bytes: int, device: torch.device) -> None:
    """After the cache was emptied, start it with these blocks."""
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    if stats["num_device_free"] != shelf.frees:
        shelf.frees = stats["num_device_free"]
        idle = sum(
            block["size"]
            for segment in torch.cuda.memory_snapshot()
            if segment["device"] == device.index
            and segment["stream"] == compat.cuda.raw_stream(device.index)
            for block in segment["blocks"]
            if block["state"] == "inactive"
        )
        nbytes = sum(blocks)
        if 2 * idle < nbytes and torch.cuda.mem_get_info(device)[0] > nbytes + arena_bytes:
            with contextlib.suppress(torch.OutOfMemoryError):
                held = [torch.empty(size, dtype=torch.uint8, device=device) for size in blocks]
                del held  # only now, or each would be cut from the last


@contextlib.contextmanager
def private_stream(device: torch.device) -> Iterator[None]:
    """Make the current stream's private one current, with no arena leased meanwhile."""
    with _lock, torch.cuda.stream(_shelf(device).stream):
        yield


def release() -> None:
    """Give idle arenas back to the device."""
    with _lock:
        if any(shelf.largest for shelf in _shelves.values()):
            torch.cuda.empty_cache()
        for shelf in _shelves.values():
            shelf.largest = 0
