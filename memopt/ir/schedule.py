"""A program's ops in the order that they run, recomputations included."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from .op import Op, Origin
from .program import Program
from .storage import Storage


@dataclass(frozen=True, eq=False)
class Lifetime:
    """From one write of a storage to its last use, in instructions. Recomputing starts another."""

    storage: Storage
    size: int  # bytes on the device being planned, as its allocator rounds them
    start: int
    stop: int
    origin: Origin
    role: str  # "activation", "gradient", "output", "tangent", or "result" for what is delivered
    placeable: bool  # whether it can be written straight into an arena
    overwrites: Lifetime | None = None

    def __repr__(self) -> str:
        return f"{self.origin.path or 'model'}:{self.storage.name}[{self.start}:{self.stop}]"


@dataclass(frozen=True, eq=False)
class Instruction:
    op: Op
    reads: Mapping[Storage, Lifetime]  # what is given is not listed
    writes: Mapping[Storage, Lifetime]
    workspace: int
    recomputed: bool
    in_triton: bool
    trips: int  # how often it runs, at the hints


@dataclass(frozen=True, eq=False)
class Schedule:
    """Forward's instructions, then number `boundary`, which returns, then backward's."""

    program: Program
    instructions: tuple[Instruction, ...]
    boundary: int
    lifetimes: tuple[Lifetime, ...]
    seconds: float
    given: frozenset[Storage]  # held by someone else, and never overwritten
    kept: frozenset[Storage]  # saved in case other outputs get gradients
    fetches: tuple[Op, ...] = ()  # that bring back what is parked on the host
    waiting_seconds: float = 0.0  # of `seconds`: for copies to and from the host

    @property
    def parked_bytes(self) -> int:
        return sum(op.writes[0].nbytes for op in self.fetches)

    @property
    def saved(self) -> list[Lifetime]:
        """What is alive when forward returns."""
        return [each for each in self.lifetimes if each.start < self.boundary < each.stop]


@dataclass(frozen=True, eq=False)
class Buffer:
    """A range of the arena, and what lives there in turn."""

    key: str
    nbytes: int
    offset: int
    tenants: tuple[Lifetime, ...]


def live_bytes(spans: Iterable[tuple[int, int, int]], length: int) -> np.ndarray:
    """At each of `length` moments, the bytes alive. A span is a start, a stop and a size."""
    changes = [0] * (length + 1)
    for start, stop, size in spans:
        changes[start] += size
        changes[stop] -= size
    return np.cumsum(changes[:-1], dtype=np.int64)
