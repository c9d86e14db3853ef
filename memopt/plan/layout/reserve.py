"""Choose the blocks that CUDA's caching allocator should start a step with.

Left alone, it reserves a block for each request that is larger than the last. One large block
avoids that, but gradients stay for the rest of the step wherever they land in it, and may leave
no hole for a later large tensor. Small blocks draw them away, at the price of not taking turns.
A model of the allocator decides which wastes least.
"""

import bisect
import itertools
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

from ...ir import Lifetime, Schedule
from .sharing import Chain, chains_of

# The allocator's own constants.
_TINY = 1 << 20  # requests up to this have a pool to themselves, and no smaller rest is split off
_SMALL = 10 << 20  # a request below this that finds no hole gets a whole `_SEGMENT`
_SEGMENT = 20 << 20
_ROUNDING = 2 << 20

_GROWTHS = (1.0, 1.1, 1.2, 1.35, 1.5)
_MARGIN = 32 << 20  # for the loss, and whatever else the plan does not see


class Event(NamedTuple):
    owner: Hashable
    nbytes: int  # negative when it is freed


class Reservation(NamedTuple):
    blocks: tuple[int, ...]
    waste: int  # reserved, beyond the most that is allocated


def reservation(
    schedule: Schedule,
    housed: set[Lifetime],
    stretches: Sequence[range],
    lent: Collection[int],
    room: int,
) -> Reservation:
    """For all that is beside the arena and the CUDA graphs' pool.

    Blocks of more than `room` bytes together would raise the plan's peak.
    """
    idle = {t: now for t, now in idle_outputs(schedule).items() if t.storage.nbytes > _MARGIN}
    replayed = set(itertools.chain(*stretches))
    chains = [
        c for c in chains_of(schedule) if c.lifetimes[0] not in housed and c.start not in replayed
    ]
    instructions = enumerate(schedule.instructions)
    elsewhere = replayed.union(lent)
    workspaces = {now: each.workspace for now, each in instructions if now not in elsewhere}
    # The caller may keep large outputs or drop them, and libraries may ask for their workspace
    # before or after their results.
    cases = [
        [_events(chains, workspaces, stops, workspace_first) for workspace_first in (False, True)]
        for stops in ([{}, idle] if idle else [{}])
    ]
    return best_blocks(cases, room)


def tolerated_waste(peak_bytes: int) -> int:
    """A budget allows 10% and 256 MiB. The rest of that is for what the model does not see."""
    return (128 << 20) + peak_bytes // 12


def best_blocks(cases: Sequence[Sequence[Sequence[Event]]], room: int) -> Reservation:
    """Those that waste least in the worst case, and what they waste in the first.

    Each case is given in several orders.
    """
    choices = dict.fromkeys([(), *(blocks for orders in cases for blocks in _choices(orders[0]))])
    peaks = [_peak(orders[0]) for orders in cases]

    def wastes_below(limit: float, blocks: Sequence[int]) -> list[int] | None:
        """In each case. Acting them out is slow, so it ends once one must reach the limit."""
        if max(0, sum(blocks) - min(peaks)) >= limit:
            return None
        wastes = [0] * len(cases)
        for case, orders in enumerate(cases):
            for events in orders:
                wastes[case] = max(wastes[case], reserved(events, blocks) - peaks[case])
                if wastes[case] >= limit:
                    return None
        return wastes

    best, lowest = Reservation((), 0), math.inf
    for blocks in choices:
        beyond_room = max(0, sum(blocks) - room)
        if wastes := wastes_below(lowest - beyond_room, blocks):
            best, lowest = Reservation(blocks, wastes[0]), max(wastes) + beyond_room
    return best


def _choices(events: Sequence[Event]) -> list[tuple[int, ...]]:
    small = _peak([event for event in events if abs(event.nbytes) < _SMALL])
    large = _peak([event for event in events if abs(event.nbytes) >= _SMALL])
    segments = (_SEGMENT,) * -(-small * 9 // 8 // _SEGMENT)
    return [
        (*first, int(peak * growth) + _MARGIN)
        for first, peak in (((), _peak(events)), (segments, large))
        for growth in _GROWTHS
    ]


def idle_outputs(schedule: Schedule) -> dict[Lifetime, int]:
    """For each output, the step from which only the caller can be holding it."""
    return {
        life: now + 1
        for now, step in enumerate(schedule.instructions)
        for life in step.reads.values()
        if life.role == "output"
    }


def _peak(events: Sequence[Event]) -> int:
    return max(itertools.accumulate((event.nbytes for event in events), initial=0))


def _events(
    chains: Sequence[Chain],
    workspaces: Mapping[int, int],
    stops: Mapping[Lifetime, int],
    workspace_first: bool,
) -> list[Event]:
    lives = [
        (each.start, 1, stops.get(each.lifetimes[-1], each.stop), each.size) for each in chains
    ]
    turn = 0 if workspace_first else 2
    lives += [(now, turn, now + 1, nbytes) for now, nbytes in workspaces.items()]
    timed = []
    for owner, (start, turn, stop, nbytes) in enumerate(lives):
        if nbytes > _TINY:
            timed += [((start, turn), Event(owner, nbytes)), ((stop, -1), Event(owner, -nbytes))]
    return [event for _, event in sorted(timed)]


def reserved(events: Sequence[Event], blocks: Sequence[int]) -> int:
    """The bytes that the allocator holds after two such steps, if it starts with these blocks."""
    allocator = _Allocator()
    for nbytes in blocks:
        allocator.grow(nbytes)
    for owner, nbytes in (*events, *events):
        if nbytes > 0:
            allocator.take(owner, nbytes)
        else:
            allocator.give_back(owner)
    return allocator.reserved


class _Allocator:
    """Best fit, cut from the front of the hole. Holes join within a block, never across."""

    def __init__(self) -> None:
        self.reserved = self.top = 0
        self.holes: list[tuple[int, int]] = []  # size and address, in order
        self.starting: dict[int, int] = {}  # the sizes of holes, by address
        self.ending: dict[int, int] = {}
        self.taken: dict[Hashable, tuple[int, int]] = {}

    def grow(self, nbytes: int) -> None:
        nbytes = _SEGMENT if nbytes < _SMALL else nbytes + -nbytes % _ROUNDING
        self._open(nbytes, self.top)
        self.reserved, self.top = self.reserved + nbytes, self.top + nbytes + 1

    def take(self, owner: Hashable, nbytes: int) -> None:
        if not self.holes or self.holes[-1][0] < nbytes:
            self.grow(nbytes)
        size, address = self.holes[bisect.bisect_left(self.holes, (nbytes, 0))]
        self._close(size, address)
        if size - nbytes > _TINY:
            self._open(size - nbytes, address + nbytes)
            size = nbytes
        self.taken[owner] = size, address

    def give_back(self, owner: Hashable) -> None:
        size, address = self.taken.pop(owner)
        if after := self.starting.get(address + size):
            self._close(after, address + size)
            size += after
        if before := self.ending.get(address):
            self._close(before, address - before)
            size, address = size + before, address - before
        self._open(size, address)

    def _open(self, size: int, address: int) -> None:
        bisect.insort(self.holes, (size, address))
        self.starting[address] = self.ending[address + size] = size

    def _close(self, size: int, address: int) -> None:
        self.holes.remove((size, address))
        del self.starting[address], self.ending[address + size]
