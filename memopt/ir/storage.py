"""Memory, and the ways to look at it.

A Storage is written once, by one op. Views are not ops: an op's argument says which part of which
storage it reads.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx.node import map_aggregate

from .symbolic import hint


class Window(NamedTuple):
    """The part of a storage that one tile works on. Each trip of a loop moves it by `stride`."""

    whole: Storage
    start: int  # bytes
    stride: int


@dataclass(frozen=True, eq=False)
class Storage:
    name: str
    size: int  # bytes
    device: torch.device
    replaces: Storage | None = None  # the input that this is written over, as running means are
    window: Window | None = None  # then it has no memory of its own
    nbytes: int = field(init=False)  # the hint of its size, which is all that the planner sees

    def __post_init__(self) -> None:
        object.__setattr__(self, "nbytes", hint(self.size))

    def __repr__(self) -> str:
        return self.name

    @property
    def whole(self) -> Storage:
        """The one behind it if it is a window, and otherwise itself."""
        return self.window.whole if self.window else self

    def flat(self, dtype: torch.dtype) -> View:
        return View(self, dtype, (self.size // dtype.itemsize,), (1,))


@dataclass(frozen=True)
class View:
    storage: Storage
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def device(self) -> torch.device:
        return self.storage.device


def map_views(value: Any, change: Callable[[View], Any]) -> Any:
    return map_aggregate(value, lambda item: change(item) if isinstance(item, View) else item)


def views_in(value: Any) -> list[View]:
    found: list[View] = []
    map_views(value, found.append)
    return found
