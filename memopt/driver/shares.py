"""How a cap on a job's memory is divided up, before any plan."""

from collections.abc import Sequence
from typing import NamedTuple

from ..ir import SNAPSHOT_BYTES

_SEGMENT = 20 << 20  # what the allocator reserves for a tensor of a few MiB


class Shares(NamedTuple):
    cap: int

    @property
    def limit(self) -> int:
        """For the allocator while memopt runs. The rest is for the code in between."""
        return self.cap - min(self.cap // 16, _SEGMENT + self.cap // 256)

    @property
    def usable(self) -> int:
        """The rest is for the batch, and for the gaps between tensors."""
        return self.limit - self.cap // 32 - min(self.cap // 8, 2 * _SEGMENT)

    @property
    def lookahead(self) -> int:
        """For weights on their way to the card, and again for gradients on their way from it."""
        return min(self.cap // 14, 1 << 30)

    @property
    def stepping(self) -> int:
        """For the optimizer's copies and temporaries, when weights stream."""
        return self.cap // 4

    def staying(self, sizes: Sequence[int], costs: Sequence[int]) -> set[int]:
        """Which weights are too small to be worth a trip: norms, biases and adapters."""
        room, chosen = self.cap // 8, set()
        for index in sorted(range(len(sizes)), key=sizes.__getitem__):
            fits = sizes[index] <= self.cap // 2048 and costs[index] <= room
            if fits or sizes[index] <= SNAPSHOT_BYTES:
                room -= costs[index]
                chosen.add(index)
        return chosen


class Outside(NamedTuple):
    """What a step's code needs beside its plans, such as a trainer's own head."""

    runs: bool = False
    known_bytes: int = 0  # beyond a share of the cap for what cannot be known
    held_bytes: int = 0  # while the plans run too

    def passing(self, shares: Shares) -> int:
        return self.runs * shares.cap // 8 + self.known_bytes

    def total(self, shares: Shares) -> int:
        return self.passing(shares) + self.held_bytes
