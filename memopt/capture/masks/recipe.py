"""Work out some of a graph's tensors without running it, from a call's sizes and integers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ... import compat
from ...compat.symbolic import NUMBERS
from ...ir import Values

_READINGS = (torch.Tensor, torch.Size, *NUMBERS)


class Recipe:
    """`inputs` are the graph's placeholders that it reads, and `examples` its symbols' values."""

    def __init__(self, graph: fx.Graph, needed: set[fx.Node], wanted: Sequence[fx.Node]) -> None:
        nodes = [node for node in graph.nodes if node in needed]
        numbers = [node for node in nodes if isinstance(node.meta["example_value"], NUMBERS)]
        self.inputs = [node for node in nodes if node.op == "placeholder" and node not in numbers]
        piece = fx.Graph()
        copies = {node: piece.placeholder(node.name) for node in (*numbers, *self.inputs)}
        for node in (node for node in nodes if node not in copies):
            copies[node] = piece.node_copy(node, copies.__getitem__)
        piece.output([copies[node] for node in wanted])
        self._make = fx.GraphModule({}, piece)
        sizes = [node.meta["example_value"] for node in numbers]
        self.examples, self._numbers = compat.symbolic.as_function(sizes)

    def __call__(self, values: Values, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        with torch.no_grad():
            return self._make(*self._numbers(values), *inputs)

    def draws_numbers(self, inputs: Sequence[torch.Tensor], device: torch.device) -> bool:
        gpus = [device] * (device.type == "cuda")

        def random_state() -> list[torch.Tensor]:
            return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]

        with torch.random.fork_rng(gpus):
            before = random_state()
            self(tuple(self.examples.values()), inputs)
            return not all(map(torch.equal, before, random_state()))


def recipe_for(graph: fx.Graph, wanted: Sequence[fx.Node]) -> Recipe | None:
    """None if they come from anything else, or if a part of that is ever written to."""
    needed, pending = set(wanted), list(wanted)
    while pending:
        node = pending.pop()
        value: Any = node.meta.get("example_value")
        if isinstance(value, NUMBERS):
            continue
        if not isinstance(value, torch.Tensor) or node.op == "get_attr":
            return None
        if node.op == "placeholder" and (value.is_floating_point() or value.is_complex()):
            return None
        if compat.operators.is_custom_operator(node.target):  # it may keep state
            return None
        pending += [each for each in node.all_input_nodes if each not in needed]
        needed.update(node.all_input_nodes)
    return None if may_be_written(graph, needed) else Recipe(graph, needed, wanted)


def may_be_written(graph: fx.Graph, nodes: set[fx.Node]) -> bool:
    """Through any alias: `.data` has a version of its own, and `_foreach_` calls leave none."""
    values = {node: node.meta.get("example_value") for node in graph.nodes}
    tensors = {node: value for node, value in values.items() if isinstance(value, torch.Tensor)}
    homes = {
        node: v.untyped_storage() for node, v in tensors.items() if compat.tensors.has_storage(v)
    }
    watched = {homes[node] for node in nodes if node in homes}
    return any(
        tensors[node].is_inference()  # those have no version to tell by
        or compat.tensors.version(tensors[node])
        or any(
            not isinstance(values[user], _READINGS) and user.op != "output" for user in node.users
        )
        for node in tensors
        if node in nodes or homes.get(node) in watched
    )
