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
from ..cuda_driver import new_stream
from . import lodgers, whole_blocks

_SMALL = 16 << 20  # an arena this small does no harm among ordinary blocks


class _Shelf:
    def __init__(self, device: torch.device) -> None:
        self.stream = new_stream(device)
        self.largest, self.usable = (0, 0), True  # the arena, and all that is beside it
        self.frees = -1  # how often memory had been given back to the device, when last leased

    def make_room(self, needs: tuple[int, int], device: torch.device) -> bool:
        """Returns whether the cache has been emptied since the last lease, by anyone."""
        emptied = _frees(device) != self.frees
        if emptied and any(self.largest):
            self.largest = needs
        elif needs[0] > self.largest[0] or needs[1] > self.largest[1]:
            # Expandable segments do not fragment, and unmapping one waits for its own stream alone.
            self.usable = not any(each["is_expandable"] for each in torch.cuda.memory_snapshot())
            torch.cuda.empty_cache()  # smaller blocks would stay reserved
            self.largest = max(needs[0], self.largest[0]), max(needs[1], self.largest[1])
            emptied = True
        self.frees = _frees(device) if emptied else self.frees
        return emptied


def _frees(device: torch.device) -> int:
    return torch.cuda.memory_stats_as_nested_dict(device)["num_device_free"]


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
        emptied = shelf.make_room((nbytes, sum(beside)), device)
        if whole_blocks.are_kept():
            nbytes = shelf.largest[0]  # a smaller arena could not have that block
        elif emptied and beside and shelf.usable:
            _reserve(beside, nbytes, device)
            lodgers.evict_after_first_steps()
        with torch.cuda.stream(shelf.stream if shelf.usable else None):
            return torch.empty(nbytes, dtype=torch.uint8, device=device)


def _reserve(blocks: Sequence[int], arena_bytes: int, device: torch.device) -> None:
    """After the cache was emptied, start it with these blocks."""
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
        if any(any(shelf.largest) for shelf in _shelves.values()):
            torch.cuda.empty_cache()
        for shelf in _shelves.values():
            shelf.largest = (0, 0)
