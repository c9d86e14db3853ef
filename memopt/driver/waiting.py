"""Calls whose backward is still to come, as when a loss compares the results of several.

Each call's plan may take all the room that a cap leaves. So what earlier ones have saved goes to
the host while a later one needs its place.
"""

import weakref
from collections.abc import Container, Iterator

import torch

from .. import compat
from ..host import blocks
from ..host.residence import move
from ..runtime import arena
from ..runtime.forward import Forward


class Waiting:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        # Oldest first. For one that is away: which of its tensors outside the arena have moved.
        self._calls = weakref.WeakKeyDictionary[Forward, list[int] | None]()
        self._saved_bytes = weakref.WeakKeyDictionary[Forward, int]()

    def __iter__(self) -> Iterator[Forward]:
        return (each for each in list(self._calls) if each.left)

    def add(self, forward: Forward) -> None:
        executable, self._calls[forward] = forward.executable, None
        sized = executable.fit(forward.values) if executable.fit else executable
        self._saved_bytes[forward] = sized.saved_bytes

    def _is_away(self, forward: Forward) -> bool:
        return self._calls[forward] is not None

    def on_card_bytes(self, but: Container[Forward] = ()) -> int:
        here = (each for each in self if not self._is_away(each) and each not in but)
        return sum(self._saved_bytes[each] for each in here)

    def shrink_to(self, nbytes: int, but: Container[Forward]) -> None:
        for forward in self:
            if self.on_card_bytes(but) <= nbytes:
                return
            if not self._is_away(forward) and forward not in but:
                self._send(forward)

    def _send(self, forward: Forward) -> None:
        left = forward.left
        assert left is not None
        moved = self._calls[forward] = []
        if left.arena is not None:
            home = blocks.lend(len(left.arena), self.device).copy_(left.arena)
            forward.left = left._replace(arena=home)
        for at, each in enumerate(left.outside):
            if self._is_on_card(each) and move([each], to_host=True):
                moved.append(at)

    def _is_on_card(self, saved: torch.Tensor | None) -> bool:
        if saved is None or not compat.tensors.is_plain(saved) or not saved.numel():
            return False
        return saved.device == self.device and not blocks.on_host(saved)

    def bring_back(self, forward: Forward) -> None:
        if (left := forward.left) is None or (moved := self._calls[forward]) is None:
            return
        if left.arena is not None:
            leased = arena.lease(len(left.arena), self.device)
            leased[: len(left.arena)].copy_(left.arena)
            forward.left = left._replace(arena=leased)
        for at in moved:
            move([left.outside[at]], to_host=False)
        self._calls[forward] = None


def peak_bytes_of(forward: Forward) -> int:
    """At its own sizes, which may not be those that its plan was made for."""
    fit = forward.executable.fit
    return fit(forward.values).peak_bytes if fit else forward.executable.plan.peak_bytes
