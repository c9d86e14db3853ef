"""For predictions: have Dynamo trace one of many like layers, and copy its nodes for the others.

Dynamo reads the Python of every layer, which takes most of the time of a large model's capture.
The copies rest on what the layers did in one eager call, so they are never run.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn

from ..compat.checkpoints import region_of
from ..compat.dynamo import graph_break
from ..compat.prediction import put_in_region, trace_like

Likes = Mapping[nn.Module, nn.Module]  # for each layer that is not traced, the one that is
_END = -1


class Unlike(Exception):
    """The captured graph does not bear the likeness out."""


def _mark(number: int, *tensors: torch.Tensor) -> torch.Tensor:
    return tensors[0].clone()


def _tensors(values: Sequence[Any]) -> list[torch.Tensor]:
    """Of arguments that are simple, in Python that Dynamo traces quickly."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list)):
            found += _tensors(value)
    return found


def is_simple(value: Any) -> bool:
    """Whether an argument is one through which a layer cannot hand anything on, as to a cache."""
    if type(value) is tuple:
        return all(map(is_simple, value))
    return value is None or isinstance(value, torch.Tensor | bool | int | float | str)


def _traced(number: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _mark(number, *_tensors([*args, *kwargs.values()]))
    return _mark(_END, forward(*args, **kwargs))


def _skipped(number: int, /, *args: Any, **kwargs: Any) -> Any:
    return _mark(number, *_tensors([*args, *kwargs.values()]))


class Copier:
    """Each layer must return one tensor, of the form of the first that it is given."""

    def __init__(self, likes: Likes) -> None:
        torch.compiler.allow_in_graph(_mark)
        self.likes, self.layers = likes, list(dict.fromkeys([*likes.values(), *likes]))
        self._own_forwards = [vars(layer).get("forward") for layer in self.layers]
        for number, layer in enumerate(self.layers):
            traced = functools.partial(_traced, number, layer.forward)
            vars(layer)["forward"] = (
                functools.partial(_skipped, number) if layer in likes else traced
            )

    def undo(self) -> None:
        for layer, forward in zip(self.layers, self._own_forwards):
            del vars(layer)["forward"]
            vars(layer).update({"forward": forward} if forward else {})

    def expanded(
        self, module: fx.GraphModule, examples: Sequence[Any]
    ) -> tuple[fx.GraphModule, list[torch.Tensor]]:
        """The graph with all layers in it, and the weights that it takes after the examples."""
        marks = module.graph.find_nodes(op="call_function", target=_mark)
        # Marks are missing where a layer ran in a subgraph, as of a selective checkpoint.
        if graph_break(module) is not None or len({m.args[0] for m in marks}) <= len(self.layers):
            raise Unlike
        expansion = _Expansion(module.graph, examples)
        nodes = (node for node in module.graph.nodes if node.op != "placeholder")
        traces: dict[nn.Module, list[fx.Node]] = {}  # each from its first mark to its second
        for node in nodes:
            if node.target is not _mark:
                expansion.keep(node)
                continue
            layer = self.layers[node.args[0]]
            if layer in self.likes:
                expansion.copy(traces.get(self.likes[layer], []), self.likes[layer], node, layer)
            else:
                traces[layer] = [node, *_through_its_end(nodes)]
                expansion.keep_layer(traces[layer])
        whole = fx.GraphModule(module, expansion.graph)
        whole.compile_subgraph_reason = module.compile_subgraph_reason
        return whole, expansion.weights


def _through_its_end(nodes: Iterator[fx.Node]) -> Iterator[fx.Node]:
    for node in nodes:
        yield node
        if node.target is _mark:
            return
    raise Unlike


def _form(node: Any) -> Any:
    value = node.meta["example_value"]
    return value.dtype, value.requires_grad, str(value.shape), str(value.stride())


def _weights_of(layer: nn.Module) -> list[torch.Tensor]:
    return [*layer.parameters(), *layer.buffers()]


class _Expansion:
    def __init__(self, source: fx.Graph, examples: Sequence[Any]) -> None:
        self.graph, self.weights = fx.Graph(), list[torch.Tensor]()
        self.new: dict[fx.Node, fx.Node] = {}
        self.new_regions = itertools.count(1 + max(map(region_of, source.nodes)))
        inputs = source.find_nodes(op="placeholder")
        self.last_input = [self.keep(node) for node in inputs][-1]
        self.inputs = {id(example): node for example, node in zip(examples, inputs)}
        self.taken = {key: self.new[node] for key, node in self.inputs.items()}

    def keep(self, node: fx.Node) -> fx.Node:
        self.new[node] = self.graph.node_copy(node, self.new.__getitem__)
        return self.new[node]

    def keep_layer(self, trace: Sequence[fx.Node]) -> None:
        _, *body, end = trace
        inside = {*body, end}
        for node in body:
            self.keep(node)
            is_tensor = isinstance(node.meta.get("example_value"), torch.Tensor)
            if is_tensor and not inside.issuperset(node.users):  # by a hook, or an attribute
                raise Unlike
        self.new[end] = self.new[end.all_input_nodes[0]]

    def copy(
        self, trace: Sequence[fx.Node], traced: nn.Module, mark: fx.Node, layer: nn.Module
    ) -> None:
        given: Any = mark.args[1:]
        if not trace or list(map(_form, given)) != list(map(_form, trace[0].args[1:])):
            raise Unlike
        start, *body, end = trace
        regions = defaultdict(self.new_regions.__next__, {region_of(start): region_of(mark)})
        own: dict[Any, fx.Node] = {}
        for old, new in zip(start.args[1:], given):
            if own.setdefault(old, self.new[new]) is not self.new[new]:
                raise Unlike
        for old_weight, weight in zip(_weights_of(traced), _weights_of(layer), strict=True):
            if (node := self.inputs.get(id(old_weight))) is not None:
                trace_like(weight, old_weight)
                own[node] = self._input(weight, node)
        ids = {str(id(a)): str(id(b)) for a, b in zip(traced.modules(), layer.modules())}
        for node in body:
            made = own[node] = self.graph.node_copy(node, lambda n: own.get(n) or self.new[n])
            put_in_region(made, regions[region_of(node)])
            if stack := node.meta.get("nn_module_stack"):
                made.meta["nn_module_stack"] = {_moved(key, ids): at for key, at in stack.items()}
        result = end.all_input_nodes[0]
        self.new[mark] = own.get(result) or self.new[result]

    def _input(self, weight: torch.Tensor, like: fx.Node) -> fx.Node:
        if id(weight) not in self.taken:
            with self.graph.inserting_after(self.last_input):
                self.last_input = self.graph.placeholder(f"{like.name}_{len(self.weights)}")
            self.last_input.meta = dict(like.meta)
            self.taken[id(weight)] = self.last_input
            self.weights.append(weight)
        return self.taken[id(weight)]


def _moved(key: str, ids: Mapping[str, str]) -> str:
    """A module's call is known by the module's id, with a suffix from its second on."""
    identity, at, turn = key.partition("@")
    return ids.get(identity, identity) + at + turn
