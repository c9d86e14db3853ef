"""How much of the latest step was planned."""

import threading
from typing import Any, NamedTuple

import torch

from .. import compat

MODEL = ""  # the path of the model itself
_REST = "."  # the path of no part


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
        self.nodes_made = 0  # autograd's count when the latest part returned
        self._visits: dict[str, Visit] = {}  # by path
        self._lock = threading.Lock()

    def add(self, path: str, visit: Visit) -> None:
        with self._lock:
            if path == MODEL or path in self._visits or MODEL in self._visits:
                self._visits, self.layers = {}, 0
            self._visits[path] = visit
            self.layers += visit.is_layer

    def add_the_rest(self, result: Any) -> None:
        """What a replaced `forward` does after the last part that it calls, such as a head."""
        if self._visits and MODEL not in self._visits:
            self.add(_REST, Visit(0, bytes_after(result, self.nodes_made)))

    def share(self) -> float | None:
        if not (visits := list(self._visits.values())):
            return None
        planned = sum(visit.planned_bytes for visit in visits)
        return planned / max(1, planned + sum(visit.unplanned_bytes for visit in visits))


def bytes_after(result: Any, first_node: int) -> int:
    """What the autograd nodes from that one on save, and the weights' gradients that they make."""
    pending = [each.grad_fn for each in compat.tensors.tensors_in(result)]
    seen, held = set(), {}
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        if (weight := getattr(node, "variable", None)) is not None:
            held[id(weight)] = weight
        elif compat.autograd.node_number(node) >= first_node:
            saved = map(compat.tensors.view_base, compat.autograd.saved_by(node))
            held |= {id(x): x for x in saved if not isinstance(x, torch.nn.Parameter)}
            pending += [source for source, _ in node.next_functions]
    return bytes_in(list(held.values()))


def bytes_in(value: Any) -> int:
    tensors = compat.tensors.tensor_leaves(value)
    return sum(x.nbytes for x in tensors if x.layout == torch.strided)
