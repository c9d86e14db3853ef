"""How much of the latest step was planned."""

import threading
from typing import Any, NamedTuple

import torch

from .. import compat

MODEL = ""  # the path of the model itself


class Visit(NamedTuple):
    """One call from outside, of the model or of a submodule."""

    planned_bytes: int  # that eager needs for what was planned
    unplanned_bytes: int
    is_layer: bool = False


class Coverage:
    """A step is one call of the model, or calls of its submodules until one is called again."""

    def __init__(self) -> None:
        self.layers_in_model: int | None = None
        self.layers = 0  # that this step has called directly
        self._visits: dict[str, Visit] = {}  # by path
        self._lock = threading.Lock()

    def add(self, path: str, visit: Visit) -> None:
        with self._lock:
            if path == MODEL or path in self._visits or MODEL in self._visits:
                self._visits, self.layers = {}, 0
            self._visits[path] = visit
            self.layers += visit.is_layer

    def share(self) -> float | None:
        if not (visits := list(self._visits.values())):
            return None
        planned = sum(visit.planned_bytes for visit in visits)
        return planned / max(1, planned + sum(visit.unplanned_bytes for visit in visits))


def bytes_in(value: Any) -> int:
    tensors = compat.tensors.tensor_leaves(value)
    return sum(x.nbytes for x in tensors if x.layout == torch.strided)
