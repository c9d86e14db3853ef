"""Have a library call allocate inside the arena, in holes that the plan has left for it.

The arena is one block of the caching allocator, on a private stream, and a *cover* keeps it
allocated. For a loan the cover is traded for pieces that leave only the holes free, and the call
runs on that stream. Then the cover returns, and the results' bytes stay where they are. An *anchor*
behind the cover is never freed, so that the allocator cannot give the block back meanwhile.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .. import compat
from ..plan.layout.loans import SMALL_REQUEST

_MARGIN = 2 << 20  # before the arena, and the anchor's size: no piece may be a small request
_MOST_STRAYS = 256

Targets = Sequence[torch.Tensor | None]


def block_bytes(arena_bytes: int) -> int:
    return arena_bytes + -arena_bytes % _MARGIN + 2 * _MARGIN


def _allocate(nbytes: int, device: torch.device) -> torch.UntypedStorage:
    return torch.UntypedStorage(nbytes, device=device)  # `empty` may fill its memory


def _take(address: int, nbytes: int, room: int, device: torch.device) -> torch.UntypedStorage:
    """From the start of a free range of `room` bytes. Others that fit better are filled first."""
    strays: list[torch.UntypedStorage] = []
    size = nbytes
    while len(strays) < _MOST_STRAYS and sum(map(len, strays)) <= 2 * room:
        piece = _allocate(size, device)
        if piece.data_ptr() != address:
            strays.append(piece)
            size = min(2 * size, room)
        elif size == nbytes:
            return piece
        else:
            size = nbytes
        del piece
    raise torch.OutOfMemoryError(
        "memopt lent a library call part of its arena, and cannot get it back from the allocator. "
        'With sharing="none" it lends nothing.'
    )


class Block:
    """An arena that can lend. It is made, and lends, with its private stream current."""

    def __init__(self, arena_bytes: int, device: torch.device) -> None:
        self.device, self.nbytes = device, block_bytes(arena_bytes) - _MARGIN
        _allocate(self.nbytes + _MARGIN, device)  # so that the cache has room for both
        self._pieces = [_allocate(self.nbytes, device)]
        self._start = self._pieces[0].data_ptr()
        self.address = self._start + _MARGIN
        self._anchor = None
        with contextlib.suppress(torch.OutOfMemoryError):
            self._anchor = _take(self._start + self.nbytes, _MARGIN, _MARGIN, device)
        self.lends = self._anchor is not None

    @contextlib.contextmanager
    def opened(self, holes: Sequence[range]) -> Iterator[None]:
        """What is allocated in here must be freed in here. After an error the arena is lost."""
        self._pieces.clear()
        try:
            self._carve(holes)
        except torch.OutOfMemoryError:  # then the call allocates elsewhere
            self._cover()
        yield
        try:
            self._cover()
        except torch.OutOfMemoryError:
            # A convolution that cuDNN refuses goes to cuBLAS, which keeps a workspace.
            compat.cuda.free_cublas_workspaces()
            self._cover()

    def _carve(self, holes: Sequence[range]) -> None:
        inner = (_MARGIN + edge for hole in holes for edge in (hole.start, hole.stop))
        for start, stop in itertools.pairwise([0, *inner, self.nbytes]):
            room = self.nbytes - start
            self._pieces.append(_take(self._start + start, stop - start, room, self.device))
        del self._pieces[1::2]

    def _cover(self) -> None:
        self._pieces.clear()
        self._pieces.append(_take(self._start, self.nbytes, self.nbytes, self.device))

    def holds(self, tensor: torch.Tensor) -> bool:
        return self._start <= tensor.data_ptr() < self._start + self.nbytes

    def alias(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same bytes, without owning them."""
        memory = compat.memory.storage_at(
            tensor.data_ptr(), self.device, self._start + self.nbytes - tensor.data_ptr()
        )
        unowned = torch.empty(0, dtype=tensor.dtype, device=self.device)
        return unowned.set_(memory, 0, tensor.shape, tensor.stride())


def borrowing(
    block: Block, holes: Sequence[range], targets: Targets, call: Callable[[], Any]
) -> list[Any]:
    """The call's results, of which those in the arena own no memory. None if one is its target."""

    def unowned(result: Any, target: torch.Tensor | None) -> Any:
        if not isinstance(result, torch.Tensor) or not block.holds(result):
            return result
        return None if target is not None and _is_at(result, target) else block.alias(result)

    with block.opened(holes):
        return list(map(unowned, listed(call()), targets))


def listed(results: Any) -> Sequence[Any]:
    return results if isinstance(results, tuple | list) else [results]


def _is_at(result: torch.Tensor, target: torch.Tensor) -> bool:
    if (result.data_ptr(), result.dtype) != (target.data_ptr(), target.dtype):
        return False
    steps = zip(target.shape, result.stride(), target.stride())
    return result.shape == target.shape and all(n == 1 or a == b for n, a, b in steps)


def put_away(results: Sequence[Any], targets: Targets, lent: bool) -> list[Any]:
    """Copy each result that has a target there. The others are returned, in memory of their own."""
    homes = [range(t.data_ptr(), t.data_ptr() + t.nbytes) for t in targets if t is not None]

    def safe(result: Any, target: torch.Tensor | None) -> Any:
        if not lent or not isinstance(result, torch.Tensor):
            return result
        in_the_way = any(result.data_ptr() in home for home in homes)
        leaves = target is None and result.untyped_storage().nbytes() > SMALL_REQUEST
        return result.clone() if in_the_way or leaves else result

    results = list(map(safe, results, targets))
    for result, target in zip(results, targets):
        if result is not None and target is not None:
            target.copy_(result)
    return [result if target is None else None for result, target in zip(results, targets)]
