"""Group tensors into buffers. The packer then gives each buffer an offset.

Tensors that overwrite one another form a chain, which is never separated.
"""

import bisect
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...ir import Lifetime, Schedule


class Chain(NamedTuple):
    lifetimes: tuple[Lifetime, ...]
    size: int

    @property
    def start(self) -> int:
        return self.lifetimes[0].start

    @property
    def stop(self) -> int:
        return self.lifetimes[-1].stop

    @property
    def placeable(self) -> bool:
        return all(life.placeable for life in self.lifetimes)


class Group(NamedTuple):
    key: str
    chains: list[Chain]  # in order of time

    @property
    def size(self) -> int:
        return max(chain.size for chain in self.chains)


def chains_of(schedule: Schedule) -> list[Chain]:
    members: dict[Lifetime, list[Lifetime]] = {}
    for life in schedule.lifetimes:
        members[life] = members[life.overwrites] if life.overwrites else []
        members[life].append(life)
    return [Chain(tuple(c), t.size) for t, c in members.items() if t.overwrites is None]


def packed(chains: Sequence[Chain]) -> list[Group]:
    """A buffer for each chain. All sharing comes from the offsets."""
    return [Group(chain.lifetimes[0].storage.name, [chain]) for chain in chains]


def by_module_type(
    chains: Sequence[Chain], schedule: Schedule, share_keys: Mapping[str, str]
) -> list[Group]:
    """Buffers keyed by the class of the module that makes the tensor, gradients apart.

    Gradients that are summed at a fork have the key "branch", and alternate between two buffers,
    since each is made while the one before is read. Any key gets one more buffer wherever two of
    its tensors are alive together, which is what makes this safe on every graph.
    """
    keyed: dict[str, list[Chain]] = {}
    for chain in chains:
        first = chain.lifetimes[0]
        kind = first.origin.kind or "model"
        if first.origin.path in share_keys:
            kind += f"[{share_keys[first.origin.path]}]"
        elif any(_sums_branches(schedule, life) for life in chain.lifetimes):
            kind = "branch"
        keyed.setdefault(f"{kind}:{first.role}", []).append(chain)

    groups = []
    for key, members in keyed.items():
        buffers: list[Group] = []
        # Largest first, so that a small tenant never makes a buffer grow.
        turns = {chain: turn for turn, chain in enumerate(members)}
        for chain in sorted(members, key=lambda chain: -chain.size):
            choices = buffers
            if key.startswith("branch:"):
                buffers += [Group(key, []) for _ in range(2 - len(buffers))]
                choices = [buffers[turns[chain] % 2], *buffers[2:]]
            # A tensor that lives long would block a much larger buffer for all that time.
            fitting = (g for g in choices if _is_free(g, chain) and _suits(g, chain, schedule))
            if (group := next(fitting, None)) is None:
                buffers.append(group := Group(key, []))
            bisect.insort(group.chains, chain, key=lambda each: each.start)
        groups += [group for group in buffers if group.chains]
    return groups


def _sums_branches(schedule: Schedule, life: Lifetime) -> bool:
    op = schedule.instructions[life.start].op
    largest = life.storage.nbytes == max(storage.nbytes for storage in op.writes)
    return op.adds and largest and life.role == "gradient"


def _is_free(group: Group, chain: Chain) -> bool:
    after = bisect.bisect(group.chains, chain.start, key=lambda each: each.start)
    clear_before = after == 0 or group.chains[after - 1].stop <= chain.start
    return clear_before and (after == len(group.chains) or chain.stop <= group.chains[after].start)


def _suits(group: Group, chain: Chain, schedule: Schedule) -> bool:
    saved = chain.start < schedule.boundary < chain.stop
    return not (saved and group.chains and group.size > chain.size)
