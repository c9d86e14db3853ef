"""The sizes that a graph leaves open, and where a call's values for them are read."""

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from .. import compat
from ..compat.symbolic import NUMBERS, Translator
from ..ir import Symbols, Values
from .packed import PackedWeights


class Given(NamedTuple):
    tensors: Sequence[torch.Tensor]
    values: Values


class OpenSizes:
    """A call's values are the graph's number inputs, then any other symbols in its tensors."""

    def __init__(self, graph: fx.GraphModule, examples: Sequence[Any]) -> None:
        nodes = graph.graph.find_nodes(op="placeholder")
        traced: Sequence[Any] = [n.meta.get("example_value", x) for n, x in zip(nodes, examples)]
        self._weights = weights = PackedWeights(examples, traced)
        examples, traced = weights.unpacked(examples), weights.unpacked(traced)
        self._numbers = [at for at, x in enumerate(examples) if isinstance(x, (int, torch.SymInt))]
        self._tensors = [at for at in range(len(examples)) if at not in self._numbers]
        self.weight_parts = {i for i, at in enumerate(self._tensors) if at in weights.parts}
        self.tensor_names = [nodes[weights.owners[at]].name for at in self._tensors]
        self.names: list[str] = []
        for at in self._numbers:
            name = compat.symbolic.symbol_name(traced[at])
            self.names.append(name if name and name not in self.names else f"unused{at}")
        self._dimensions: list[tuple[int, int]] = []  # a tensor, and a place in its geometry
        for index, at in enumerate(self._tensors):
            for place, size in enumerate(_geometry(traced[at])):
                if (name := compat.symbolic.symbol_name(size)) and name not in self.names:
                    self.names.append(name)
                    self._dimensions.append((index, place))

    def split(self, inputs: Sequence[Any]) -> Given:
        """Dynamo's inputs, taken apart."""
        inputs = self._weights.unpacked(inputs)
        if not self.names:
            return Given(inputs, ())
        tensors = [inputs[at] for at in self._tensors]
        others = (_geometry(tensors[index])[place] for index, place in self._dimensions)
        return Given(tensors, (*(inputs[at] for at in self._numbers), *others))

    def numbers(self, values: Sequence[Any]) -> Sequence[Any]:
        return values[: len(self._numbers)]

    def joined(self, tensors: Sequence[Any], values: Sequence[Any]) -> list[Any]:
        """Dynamo's inputs again."""
        placed = dict(zip([*self._tensors, *self._numbers], [*tensors, *values]))
        return self._weights.packed([placed[at] for at in range(len(placed))])

    def translator(
        self, values: Values, earlier: Sequence[Values] = (), changed: Collection[str] = ()
    ) -> Translator:
        """For a program that is planned at these values.

        A symbol stays open if it has `changed` or had another value `earlier`. Symbols that have
        always been equal, such as the lengths of tokens and of their labels, become one.
        """
        symbols = Symbols(dict(zip(self.names, values)))
        courses = dict(zip(self.names, zip(values, *earlier)))
        first: dict[Values, str] = {}

        @functools.cache
        def symbol(name: str) -> int:
            course = courses[name]
            if name not in changed and len(set(course)) == 1:
                symbols.guards[f"{name} == {course[0]}"] = None
                return course[0]
            if (twin := first.setdefault(course, name)) != name:
                symbols.guards[f"{name} == {twin}"] = None
            return symbols.atom(twin, course[0])

        return Translator(symbols, symbol)


def _geometry(tensor: Any) -> tuple[Any, ...]:
    plain = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
    return (*tensor.shape, *tensor.stride()) if plain and not tensor.is_nested else ()


def inline_numbers(graph: fx.Graph) -> None:
    """Put each symbolic number in the arguments that use it, so that all nodes are of tensors."""
    numbers = {
        node: node.meta["val"]
        for node in graph.nodes
        if isinstance(node.meta.get("val"), (*NUMBERS, int, float))
        and (node.op == "placeholder" or _computes_with_sizes(node))
    }
    for user in {user for node in numbers for user in node.users}:
        arguments = fx.map_arg((user.args, user.kwargs), lambda node: numbers.get(node, node))
        user.args, user.kwargs = arguments
    for node in numbers:
        graph.erase_node(node)


def _computes_with_sizes(node: fx.Node) -> bool:
    reads_tensor = any(
        not isinstance(n.meta.get("val"), (*NUMBERS, int, float)) for n in node.all_input_nodes
    )
    return not reads_tensor or str(node.target).startswith("aten.sym_")
