"""Lease arenas. One is returned by dropping the last reference to it.

Among ordinary blocks, an idle arena would be split by the next batch or an optimizer's state, and
the next step would reserve a second one. CUDA's caching allocator keeps the blocks of each stream
apart, so arenas are allocated in the name of a stream that nothing else knows. Unlike a MemPool's,
those blocks are still given up by `empty_cache`, and when anyone runs out of memory.

Each stream that runs plans has its own such stream, so an arena is only ever reused by work that is
queued behind its last user.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .. import compat
from ..cuda_driver import new_stream
from . import lending, lodgers, whole_blocks

_SMALL = 16 << 20  # an arena this small does no harm among ordinary blocks


class _Shelf:
    def __init__(self, device: torch.device) -> None:
        self.stream = new_stream(device)
        self.largest, self.usable = (0, 0), True  # the arena, and all that is beside it
        self.frees = -1  # how often memory had been given back to the device, when last leased
        self.lenders: set[int] = set()  # the sizes of those that it has had
        self.splits = True  # whether the allocator cuts blocks as it does by default
        self._fence = torch.cuda.Event()

    def fit_closely(self, nbytes: int) -> None:
        """The rest of a larger block would draw a lender's pieces away, which takes time."""
        if nbytes not in self.lenders:
            self.lenders.add(nbytes)
            self.largest = (0, 0)

    def hand_over(self, source: torch.cuda.Stream, target: torch.cuda.Stream) -> None:
        self._fence.record(source)
        self._fence.wait(target)
        torch.cuda.set_stream(target)

    def make_room(self, needs: tuple[int, int], device: torch.device) -> bool:
        """Returns whether the cache has been emptied since the last lease, by anyone."""
        emptied = compat.cuda.blocks_freed(device) != self.frees
        if emptied and any(self.largest):
            self.largest = needs
        elif needs[0] > self.largest[0] or needs[1] > self.largest[1]:
            # Expandable segments do not fragment, and unmapping one waits for its own stream alone.
            self.usable = not any(each["is_expandable"] for each in torch.cuda.memory_snapshot())
            self.splits = self.usable and compat.cuda.splits_blocks_exactly()
            torch.cuda.empty_cache()  # smaller blocks would stay reserved
            # The largest arena is gone too. Were it remembered, all that grow to it would pile up.
            self.largest = needs[0], max(needs[1], self.largest[1])
            emptied = True
        self.frees = compat.cuda.blocks_freed(device) if emptied else self.frees
        return emptied


_shelves: dict[tuple[int, int], _Shelf] = {}
_lenders = weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[_Shelf, lending.Block]]()
_lock = threading.RLock()


def _shelf(device: torch.device) -> _Shelf:
    key = device.index, compat.cuda.raw_stream(device.index)
    return _shelves.get(key) or _shelves.setdefault(key, _Shelf(device))


def lease(
    nbytes: int,
    device: torch.device,
    beside: Sequence[int] = (),
    outside_bytes: int = 0,
    lends: bool = False,
) -> torch.Tensor:
    """The rest of the step holds `outside_bytes`, and `beside` are blocks for it to carve up."""
    if (
        device.type != "cuda"
        or nbytes + outside_bytes <= _SMALL
        or torch.version.hip
        or torch.cuda.is_current_stream_capturing()
        or torch.cuda.get_allocator_backend() != "native"
    ):
        return torch.empty(nbytes, dtype=torch.uint8, device=device)
    with _lock:
        shelf = _shelf(device)
        needed = lending.block_bytes(nbytes) if lends else nbytes
        if lends:
            shelf.fit_closely(needed)
        emptied = shelf.make_room((needed, max(outside_bytes, sum(beside))), device)
        if whole_blocks.are_kept():
            nbytes = shelf.largest[0]  # a smaller arena could not have that block
        elif emptied and beside and shelf.usable:
            _reserve(beside, nbytes, device)
            lodgers.evict_after_first_steps()
        with torch.cuda.stream(shelf.stream if shelf.usable else None):
            if not (lends and shelf.splits) or whole_blocks.are_kept():
                return torch.empty(nbytes, dtype=torch.uint8, device=device)
            block = lending.Block(nbytes, device)
        memory = compat.memory.storage_at(block.address, device, nbytes)
        _lenders[memory] = shelf, block
        return compat.memory.flat(memory)


def lend(
    arena: torch.Tensor,
    holes: Sequence[range],
    targets: lending.Targets,
    run: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> list[Any]:
    """Make a call that allocates in these holes. Returns the results that have no target.

    If the arena cannot lend, the call allocates as usual, and its results are copied.
    """
    call = functools.partial(run, *args, **kwargs)
    shelf, block = _lenders.get(arena.untyped_storage(), (None, None))
    if not (shelf and block and block.lends) or _must_not_lend():
        return lending.put_away(lending.listed(call()), targets, lent=False)
    stream = torch.cuda.current_stream(block.device)
    with _lock:
        shelf.hand_over(stream, shelf.stream)
        try:
            results = lending.borrowing(block, holes, targets, call)
        finally:
            shelf.hand_over(shelf.stream, stream)
        return lending.put_away(results, targets, lent=True)


def _must_not_lend() -> bool:
    return whole_blocks.are_kept() or torch.cuda.is_current_stream_capturing()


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
