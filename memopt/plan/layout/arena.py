"""Decide which tensors live in the arena, and where.

The arena is held for the whole step, so the peak is its height plus the most that is ever outside
it: gradients, outputs, workspaces, and results of calls with no real `out=`. Where those two peak
at different times, large calls borrow room in the arena instead, and some tensors are better left
outside, to take turns with the rest.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...ir import Buffer, Schedule, live_bytes
from ..step import Policy
from . import loans, sharing
from .packing import Block, pack
from .sharing import Chain

_TOLERATED_WASTE = 1.01
_SETTLING_FOR = (1.02, 1.04, 1.07, 1.1, 1.15, 1.25)  # where little may be outside
_EFFORT = 0.25


class Layout(NamedTuple):
    buffers: tuple[Buffer, ...]
    arena_bytes: int
    outside: np.ndarray  # bytes at each instruction
    loans: Mapping[int, tuple[range, ...]]


def arrange(
    schedule: Schedule,
    policy: Policy,
    saved_outside: bool,
    spill: float,
    least_loan: float = math.inf,
) -> Layout:
    """With `saved_outside`, the arena is free for other graphs between forward and backward.

    Spilling may raise the most that is outside by `spill` bytes. Calls that allocate `least_loan`
    bytes or more do so in the arena.
    """
    chains = sharing.chains_of(schedule)
    holes = loans.find_loans(schedule, chains, least_loan) if policy.sharing != "none" else {}
    lent, borrowers = list(holes.values()), {chain.start for chain in holes}
    chains = [chain for chain in chains if chain not in holes] + lent
    steps = enumerate(schedule.instructions)
    total = _curve(chains, schedule) + [s.workspace * (now not in borrowers) for now, s in steps]
    inside = [
        c for c in chains[: len(chains) - len(lent)] if c.placeable and policy.sharing != "none"
    ]
    if saved_outside:
        inside = [chain for chain in inside if not chain.start <= schedule.boundary < chain.stop]
    if spill:
        inside = _after_spilling(inside, _curve(lent, schedule), total, spill)
    inside = sorted(inside + lent, key=lambda chain: chain.start)

    if policy.sharing == "module_type":
        groups = sharing.by_module_type(inside, schedule, policy.share_keys)
    else:
        groups = sharing.packed(inside)
    blocks = [Block(g.size, tuple((c.start, c.stop) for c in g.chains)) for g in groups]
    live = _curve(inside, schedule)
    offsets = pack(blocks, effort=_EFFORT, good_enough=int(live.max() * _TOLERATED_WASTE))
    buffers = tuple(
        Buffer(group.key, block.nbytes, offset, tuple(t for c in group.chains for t in c.lifetimes))
        for group, block, offset in zip(groups, blocks, offsets)
    )
    height = max((buffer.offset + buffer.nbytes for buffer in buffers), default=0)
    return Layout(buffers, height, total - live, loans.placed(lent, buffers))


def _curve(chains: Sequence[Chain], schedule: Schedule) -> np.ndarray:
    return live_bytes(((c.start, c.stop, c.size) for c in chains), len(schedule.instructions))


def _after_spilling(
    chains: list[Chain], lent: np.ndarray, total: np.ndarray, most: float
) -> list[Chain]:
    """Move as little as possible out of the arena, for a peak near the most that is alive."""
    starts, stops, sizes = (
        np.array([getattr(c, n) for c in chains]) for n in ("start", "stop", "size")
    )
    tiny = sizes < total.max() * _TOLERATED_WASTE / 2000
    all_inside = lent + live_bytes(zip(starts, stops, sizes), len(total))
    least = float((total - all_inside).max())

    def staying(target: float, room: float, lengths: np.ndarray) -> np.ndarray | None:
        """For a peak of `target`, of which `room` is outside. The least `lengths` leave first."""
        inside, stays = all_inside.copy(), np.ones(len(chains), dtype=bool)
        tried = tiny.copy()
        while (excess := inside.max() - (target - room)) > 0:
            now = inside.argmax()
            alive = np.flatnonzero(~tried & (starts <= now) & (now < stops))
            for index in alive[np.lexsort((lengths[alive], sizes[alive] < excess / 16))]:
                span, tried[index] = slice(starts[index], stops[index]), True
                if (total[span] - inside[span]).max() + sizes[index] <= room:
                    inside[span] -= sizes[index]
                    stays[index] = False
                    excess -= sizes[index]
                    if excess <= 0:
                        break
            if excess > 0:
                return None
        return stays

    # The allocator can reuse the memory of short lives for workspaces. Where those are lent, long
    # ones make room for the gradients one by one.
    unlimited = math.isinf(most)
    orders = [stops - starts] if unlimited else [starts - stops, stops - starts]
    for share in (_TOLERATED_WASTE, *(() if unlimited else _SETTLING_FOR)):
        target, room = share * total.max(), least
        while room < target and room <= least + most:
            for lengths in orders:
                if (stays := staying(target, room, lengths)) is not None:
                    return [chain for chain, stay in zip(chains, stays) if stay]
            room += max(0.1 * room, 0.02 * target)
    return [chain for chain, stay in zip(chains, tiny) if stay] if unlimited else chains
