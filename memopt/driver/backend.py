"""memopt as a backend of the user's own `torch.compile`."""

import copy
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import fx

from .call import user_line
from .fallbacks import reason_not_to_plan
from .frames import LIMIT_REACHED, VARIANT_LIMIT
from .graph import Graph
from .manager import Manager
from .options import Options


class CompiledGraph:
    """Dynamo's graph may have symbolic shapes, so it is traced anew for each that arrives."""

    def __init__(self, module: fx.GraphModule, options: Options) -> None:
        self.module, self.manager = module, Manager(options)
        self.graphs: dict[Hashable, Graph] = {}

    def run(self, *inputs: Any) -> Any:
        key, reason = tuple(map(_geometry, inputs)), reason_not_to_plan()
        if key not in self.graphs and len(self.graphs) >= VARIANT_LIMIT:
            reason = LIMIT_REACHED
        if reason:
            self.manager.ledger.count_eager(reason, user_line())
            return self.module(*inputs)
        tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
        if key not in self.graphs:
            module = self.module if len(tensors) == len(inputs) else _bound(self.module, inputs)
            self.graphs[key] = Graph(module, tensors, {}, True, user_line())
        call = self.manager.begin(None, inputs)
        results = self.manager.run(self.graphs[key], tensors, call)
        self.manager.settle(call)
        return results


def _geometry(value: Any) -> Hashable:
    if not isinstance(value, torch.Tensor):
        return value if isinstance(value, int | float) else id(value)
    return (value.shape, value.stride()) if value.layout == torch.strided else None


def _bound(module: fx.GraphModule, inputs: Sequence[Any]) -> fx.GraphModule:
    """The graph with these values for its sizes, so that it takes only tensors."""
    graph = copy.deepcopy(module.graph)
    pairs = zip(graph.find_nodes(op="placeholder"), inputs)
    sizes = {node: value for node, value in pairs if not isinstance(value, torch.Tensor)}
    for node in graph.nodes:
        node.meta.pop("example_value", None)  # those are symbolic
        node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), lambda n: sizes.get(n, n))
    for node in sizes:
        graph.erase_node(node)
    return fx.GraphModule(module, graph)
