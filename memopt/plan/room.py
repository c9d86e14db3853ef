"""The memory that a schedule leaves unused, for changes that must not raise its peak."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..ir import Form, live_bytes
from .timeline import Life, Timeline


class Longer(NamedTuple):
    """A stretch of slots in which a tensor would now be alive too."""

    life: Life
    start: int
    stop: int


class Room:
    """The bytes by which each slot is below the peak.

    The arena and what is beside it peak at different times, and both count. So each has a row of
    its own, after that of their sum.
    """

    def __init__(self, timeline: Timeline, saved_outside: bool) -> None:
        self.timeline, self.saved_outside = timeline, saved_outside
        spans = ((t.start, t.stop, t.size) for t in timeline.lives if not self._is_outside(t))
        inside = live_bytes(spans, len(timeline.slots))
        used = np.stack([timeline.memory, inside, timeline.memory - inside])
        self.spare = used.max(1, keepdims=True) - used
        self.writes: list[list[Life]] = [[] for _ in timeline.slots]
        self.reads: list[list[Life]] = [[] for _ in timeline.slots]
        for life in timeline.lives:
            self.writes[life.start].append(life)
            for now in life.uses[1:]:
                self.reads[now].append(life)

    def _is_outside(self, life: Life) -> bool:
        allocated = self.timeline.slots[life.start].op.form is Form.ALLOCATES
        saved = life.start < self.timeline.boundary < life.stop
        return allocated or bool(life.role) or (saved and self.saved_outside)

    def take(self, needs: Sequence[Longer]) -> bool:
        """All of it, or none."""
        self._add(needs, -1)
        if all(self.spare[:, start:stop].min(initial=0) >= 0 for _, start, stop in needs):
            return True
        self._add(needs, 1)
        return False

    def _add(self, needs: Sequence[Longer], sign: int) -> None:
        for life, start, stop in needs:
            for row in (0, 1 + self._is_outside(life)):
                self.spare[row, start:stop] += sign * life.size
