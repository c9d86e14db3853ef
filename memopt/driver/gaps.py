"""Notice the work that a call with graph breaks did between its graphs."""

import itertools
from collections.abc import Hashable
from typing import Any

import torch

from .. import compat
from ..compat.dynamo import Obstacle
from ..compat.tensors import tensors_in
from .call import Call, user_line
from .glue import NEGLIGIBLE

_REMEMBERED = 256
_UNKNOWN = Obstacle("it is in code that Dynamo skips")


class Gaps:
    """With gradients, a gap is whatever saves tensors. Without, it is whatever Dynamo skips."""

    def __init__(self) -> None:
        self._saved: dict[Hashable, int] = {}
        self._harmless: set[Obstacle] = set()  # seen to save nothing, as a loop over blocks does

    def measure(self, call: Call, result: Any, first_node: int) -> bool:
        """Set the call's `saved_between`. Returns whether it has made any autograd node."""
        nodes = compat.autograd.nodes_made() - first_node
        if nodes > sum(map(len, call.own_nodes)):
            key = tuple(call.sites), nodes, call.signature
            if key not in self._saved:
                if len(self._saved) >= _REMEMBERED:
                    self._saved.clear()
                self._saved[key] = _saved_bytes(call, result, first_node)
            call.saved_between = self._saved[key]
        return nodes > 0

    def note(self, call: Call, made_nodes: bool, step_bytes: int) -> None:
        """Add any gap that matters, beside a step of this size, to the call's eager reasons."""
        disabled = [each for each in call.breaks if "disable" in each.reason]
        obstacles = call.obstacles + disabled
        slight = not call.ran_layers and call.saved_between * NEGLIGIBLE < step_bytes
        saved = call.saved_between > 0 and not slight
        if made_nodes and not saved and call.sites:
            self._harmless.update(obstacles)
        harmful = [each for each in obstacles if each not in self._harmless]
        if not call.eager and (saved or harmful or not call.sites):
            reason, where = next(iter(harmful + obstacles + call.breaks), _UNKNOWN)
            part = "part of the call" if call.sites else "the call"
            call.eager[f"{part} was not captured: {reason}"] = where or user_line()


def _saved_bytes(call: Call, result: Any, first_node: int) -> int:
    """What the autograd nodes made in this call hold, beyond the weights and the inputs."""
    pending = [*call.last_nodes, *(tensor.grad_fn for tensor in tensors_in(result))]
    seen, own = set(), set(itertools.chain(*call.own_nodes))
    saved: list[torch.Tensor] = []
    while pending:
        node = pending.pop()
        if (
            node is not None
            and node not in seen
            and compat.autograd.node_number(node) >= first_node
        ):
            seen.add(node)
            if compat.autograd.node_number(node) not in own:
                saved += compat.autograd.saved_by(node)
            pending += [source for source, _ in node.next_functions]
    given = list(tensors_in(call.arguments))
    if call.module is not None:
        given += [*call.module.parameters(), *call.module.buffers()]
    return sum(storage.nbytes() for storage in _storages(saved) - _storages(given))


def _storages(tensors: list[torch.Tensor]) -> set[torch.UntypedStorage]:
    strided = (each for each in tensors if each.layout == torch.strided)
    return {each.untyped_storage() for each in strided if compat.tensors.has_storage(each)}
