"""Park a tensor in pinned host memory while nothing needs it.

To the search that is another way to drop a tensor and to make it again. It is nearly free for those
that the link has time for beside the computation, and these are the dearest to recompute.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from ..ir import Op, Origin, Storage
from ..ops import transfers

MARGIN = 1.3  # on a copy's time, since the times of ops are only estimates
_DELAY = 4  # times its own length: a copy that must queue for longer holds its memory too long


class Trip(NamedTuple):
    send: Op
    fetch: Op


@dataclass(frozen=True, eq=False)
class Parking:
    room: int = 0  # bytes of the host's memory
    hidden: frozenset[Storage] = frozenset()  # whose copies the link has time for
    at_any_price: bool = True  # or else it parks only those
    _trips: dict[Storage, Trip] = field(default_factory=dict)

    def allows(self, storage: Storage) -> bool:
        return self.at_any_price or storage in self.hidden

    def trip(self, storage: Storage, origin: Origin) -> Trip:
        if storage not in self._trips:
            host = Storage(f"{storage.name}@host", storage.size, transfers.HOST)
            here, there = (each.flat(torch.uint8) for each in (storage, host))
            out, back = transfers.SEND, transfers.FETCH
            if storage in self.hidden:
                out, back = transfers.HIDDEN_SEND, transfers.HIDDEN_FETCH
            self._trips[storage] = Trip(
                Op("offload", out, (storage,), (host,), origin, False, (here,), {}, (there,)),
                Op("prefetch", back, (host,), (storage,), origin, False, (there,), {}, (here,)),
            )
        return self._trips[storage]


class Wait(NamedTuple):
    """A tensor that is idle between these two steps."""

    storage: Storage
    made: int
    needed: int
    spared: int  # bytes of weights that would be fetched instead, to make it again


def hidden_among(
    waits: Iterable[Wait], spare_down: np.ndarray, spare_up: np.ndarray, room: int
) -> frozenset[Storage]:
    """Take them in turn, for as long as there is room, and time.

    The link can carry so many more bytes during each step.
    """
    hidden, last = set(), len(spare_up) - 1
    down, up = _Lane(spare_down), _Lane(spare_up[::-1])  # a fetch is booked back from its use
    for storage, made, needed, spared in waits:
        if storage.nbytes > room or storage in hidden:
            continue
        more = max(0, storage.nbytes - spared)
        out, back = down.find(made + 1, storage.nbytes), up.find(last - needed + 1, more)
        if out and back and out.stop <= last - back.stop:
            down.book(out, storage.nbytes)
            up.book(back, more)
            hidden.add(storage)
            room -= storage.nbytes
    return frozenset(hidden)


class _Lane:
    """One direction of the link."""

    def __init__(self, spare: np.ndarray) -> None:
        """Where the link falls behind, it catches up in the steps that follow."""
        self.idle = np.maximum.accumulate(np.concatenate([[0], spare.cumsum()]))
        self.spare = np.diff(self.idle)

    def find(self, start: int, nbytes: int) -> range | None:
        """The steps from `start` on that a copy would take."""
        most = max(start + 1, int(np.searchsorted(self.idle, self.idle[start] + _DELAY * nbytes)))
        carried = self.spare[start:most].cumsum()
        enough = np.flatnonzero(carried >= nbytes)
        return range(start, start + int(enough[0]) + 1) if len(enough) else None

    def book(self, steps: range, nbytes: int) -> None:
        spare = self.spare[steps.start : steps.stop]
        spare[:-1], spare[-1] = 0, spare.sum() - nbytes
