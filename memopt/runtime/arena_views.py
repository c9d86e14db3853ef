"""The views of the arena that a plan passes to library calls, made once for each address.

They own no memory, so an arena is still returned when its call drops it. Only calls that keep none
of their arguments get them.
"""

import functools
from typing import NamedTuple

import torch

from .. import compat

_ADDRESSES = 4  # that are remembered


class _Geometry(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class ArenaViews:
    def __init__(self, device: torch.device) -> None:
        self._numbers: dict[_Geometry, int] = {}
        make = functools.partial(_views, self._numbers, device)
        self._at = functools.lru_cache(_ADDRESSES)(make)

    def add(
        self, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...], offset: int
    ) -> int:
        """Its place among the views."""
        return self._numbers.setdefault(
            _Geometry(dtype, shape, strides, offset), len(self._numbers)
        )

    def __call__(self, arena: torch.Tensor) -> list[torch.Tensor]:
        return self._at(arena.data_ptr(), arena.nbytes)


def _views(
    geometries: dict[_Geometry, int], device: torch.device, address: int, nbytes: int
) -> list[torch.Tensor]:
    with torch.inference_mode(False), compat.autograd.without_autograd():
        memory = compat.memory.flat(compat.memory.storage_at(address, device, nbytes))
        typed = functools.cache(memory.view)
        return [typed(g.dtype).as_strided(g.shape, g.strides, g.offset) for g in geometries]
