"""Glue is the bookkeeping between a model's real graphs, such as matching boxes to anchors.

It has no weights and no gradients, and its tensors are small beside the step's. Its sizes often
depend on the data, so planning it would take longer than all the rest, and save nothing.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from types import CodeType

import torch
from torch import fx, nn

from .. import compat
from ..compat.symbolic import example

NEGLIGIBLE = 16  # times smaller than the step


def weight_of(graph: fx.GraphModule) -> float:
    """The bytes of all that a graph makes. Infinite if it is no glue, whatever its size."""
    given, made = set(), {}
    for node in graph.graph.nodes:
        for x in compat.tensors.tensors_in(node.meta.get("example_value")):
            if x.requires_grad or isinstance(x, nn.Parameter) or not compat.tensors.has_storage(x):
                return math.inf
            if node.op == "placeholder":
                given.add(x.untyped_storage())
            elif (home := x.untyped_storage()) not in given:
                made[home] = example(home.nbytes()) or 0  # it has none if it depends on data
    return sum(made.values())


class Glue:
    """What one model's calls have shown, for each mode."""

    def __init__(self) -> None:
        self._peaks: Counter[Hashable] = Counter()
        self._weights: dict[tuple[CodeType, Hashable], float] = defaultdict(float)
        self._with_resumes: dict[tuple[CodeType, Hashable], float] = defaultdict(float)

    def saw_step(self, mode: Hashable, peak_bytes: int) -> None:
        self._peaks[mode] = max(self._peaks[mode], peak_bytes)

    def saw_graph(self, code: CodeType, mode: Hashable, weight: float) -> None:
        whole = compat.dynamo.resumed_code(code)
        for table, key in ((self._weights, (code, mode)), (self._with_resumes, (whole, mode))):
            table[key] = max(table[key], weight)

    def is_light(self, weight: float, mode: Hashable, model: nn.Module | None) -> bool:
        """Until a step has been planned, the model's weights stand in for its peak."""
        if math.isinf(weight) or model is None:
            return False
        peak = self._peaks[mode] or 2 * sum(map(_nbytes, model.parameters()))
        return weight * NEGLIGIBLE < peak

    def of_frame(self, code: CodeType, mode: Hashable) -> tuple[float, float]:
        """The heaviest graph of a frame, and of all the parts that breaks cut its function into."""
        return self._weights[code, mode], self._with_resumes[compat.dynamo.resumed_code(code), mode]


def _nbytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()
