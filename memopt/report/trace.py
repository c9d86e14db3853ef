"""One step as plain data: what runs, and which storages are alive meanwhile.

Eager's step and memopt's have the same form, so every table and chart is made once for both.
Modules are indices into the report's list of them, and lifetimes are half-open.
"""

import functools
import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..ir import live_bytes

SAVED = "saved activations"
GRADIENTS = "gradients"
TEMPORARIES = "temporaries"
OUTPUTS = "outputs"
WORKSPACE = "workspace"
UNUSED = "unused arena"
CATEGORIES = (SAVED, GRADIENTS, TEMPORARIES, OUTPUTS, WORKSPACE, UNUSED)
_VARIANTS = re.compile(r"native_|_legit\w*|_with_indices|_for_cpu|scaled_dot_product_")
_MARKS = re.compile(r"\+(arrives|follows|bypass)\b")  # memopt's own, which compute nothing


def short_name(op: str) -> str:
    """The name without the parts that only tell ATen's variants of an operator apart."""
    return _VARIANTS.sub("", _MARKS.sub("", op)).strip("_")


class Step(NamedTuple):
    op: str
    module: int
    workspace: int = 0
    unused: int = 0  # bytes that the plan holds now, with no tensor in them
    recomputed: bool = False
    reads: tuple[int, ...] = ()  # indices into `Trace.tensors`


class Lifetime(NamedTuple):
    """One life of a storage. Its views are not listed, so no byte is counted twice."""

    module: int
    nbytes: int
    start: int
    stop: int
    category: str
    key: str | None = None  # of its buffer, if it lives in the arena
    offset: int | None = None


@dataclass(frozen=True)
class Trace:
    steps: tuple[Step, ...]
    tensors: tuple[Lifetime, ...]
    boundary: int  # the first step of backward

    @functools.cached_property
    def curves(self) -> dict[str, np.ndarray]:
        """The bytes of each category at each step."""
        curves = {}
        for name in CATEGORIES:
            spans = ((t.start, t.stop, t.nbytes) for t in self.tensors if t.category == name)
            curves[name] = live_bytes(spans, len(self.steps))
        curves[WORKSPACE] = np.array([step.workspace for step in self.steps], dtype=np.int64)
        curves[UNUSED] = np.array([step.unused for step in self.steps], dtype=np.int64)
        return curves

    @functools.cached_property
    def peak_step(self) -> int:
        """Where the most is held and, among equals, the most of it is in use."""
        total = np.sum(list(self.curves.values()), axis=0)
        return int(np.lexsort((self.curves[UNUSED], -total))[0])

    @property
    def categories(self) -> dict[str, int]:
        return {name: int(curve[self.peak_step]) for name, curve in self.curves.items()}

    @property
    def peak(self) -> int:
        return sum(self.categories.values())

    @property
    def at_peak(self) -> list[Lifetime]:
        """What is alive at the peak, largest first."""
        alive = (t for t in self.tensors if t.start <= self.peak_step < t.stop)
        return sorted(alive, key=lambda life: -life.nbytes)
