"""Find the calls of modules that one of Dynamo's graphs repeats."""

import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from ... import compat
from ...compat.recording import CHECKS, expression
from ...compat.symbolic import NUMBERS
from ...ops.base.library import is_described

_FEWEST_NODES = 8  # a stand-in costs about as much to trace as a few operators
# Any other function may do something else at each call.
_LIBRARIES = ("torch", "_operator", "math", "builtins", "memopt")
_CONSTANTS = (
    *(type(None), type(...), bool, int, float, complex, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


class Block(NamedTuple):
    """Consecutive nodes. Blocks of one `kind` do the same to their inputs."""

    kind: int
    nodes: tuple[fx.Node, ...]
    inputs: tuple[fx.Node, ...]
    outputs: tuple[fx.Node, ...]


class _Opaque(Exception):
    """A node cannot be compared with another."""


def repeated_blocks(graph: fx.Graph) -> dict[fx.Node, list[Block]]:
    """The blocks that start at each node, outermost first."""
    if graph.find_nodes(op="call_function", target=torch.autograd.grad):
        return {}  # it would follow a tensor's history across blocks
    kinds: dict[Hashable, int] = {}
    blocks = []
    for era, nodes in enumerate(_eras(graph)):
        for run in dict.fromkeys(_module_calls(nodes)):
            try:
                form, inputs, outputs = _describe(run)
            except _Opaque:
                continue
            if _looks_separable(inputs, outputs):
                kind = kinds.setdefault((era, form, *map(_looks, inputs)), len(kinds))
                blocks.append(Block(kind, run, inputs, outputs))
    counts, starts = Counter(block.kind for block in blocks), defaultdict(list)
    for block in blocks:
        if counts[block.kind] > 1:
            starts[block.nodes[0]].append(block)
    return dict(starts)


def _eras(graph: fx.Graph) -> Iterator[list[fx.Node]]:
    """Stretches under one grad mode, autocast, choice of attention kernel and whatever else."""
    nodes = (node for node in graph.nodes if node.op not in ("placeholder", "output"))
    return (list(era) for changes, era in itertools.groupby(nodes, _may_set_state) if not changes)


def _may_set_state(node: fx.Node) -> bool:
    """A call that gives neither tensors nor sizes is there for its effect."""
    if node.op == "get_attr" or node.target in (operator.setitem, operator.getitem, *CHECKS):
        return False
    value = node.meta.get("example_value")
    values = value if isinstance(value, tuple | list) else (value,)
    sizes = (int, *NUMBERS) if node.op == "call_method" else NUMBERS  # a level of vmap is an int
    return not any(isinstance(each, (torch.Tensor, *sizes)) for each in values)


def _module_calls(nodes: Sequence[fx.Node], depth: int = 0) -> Iterator[tuple[fx.Node, ...]]:
    def call(node: fx.Node) -> str | None:
        return next(itertools.islice(node.meta.get("nn_module_stack", ()), depth, None), None)

    for name, group in itertools.groupby(nodes, call):
        if name is not None and len(run := tuple(group)) >= _FEWEST_NODES:
            yield run
            yield from _module_calls(run, depth + 1)


def _describe(run: Sequence[fx.Node]) -> tuple[Hashable, tuple[fx.Node, ...], tuple[fx.Node, ...]]:
    """All that the nodes do, in a form without names; their inputs; their outputs."""
    inside = {node: position for position, node in enumerate(run)}
    inputs: dict[fx.Node, int] = {}

    def form(value: Any) -> Any:
        if isinstance(value, fx.Node):
            return inside[value] if value in inside else ~inputs.setdefault(value, len(inputs))
        if isinstance(value, slice):
            return slice, form((value.start, value.stop, value.step))
        if isinstance(value, dict):
            return dict, form(tuple(value.items()))
        if isinstance(value, tuple | list):
            return type(value), *map(form, value)
        if type(value) not in _CONSTANTS:
            raise _Opaque
        return type(value), repr(value)  # 1 is not 1.0, nor 0.0 -0.0

    calls = tuple((_callee(node), form(node.args), form(node.kwargs)) for node in run)
    outputs = tuple(node for node in run if any(user not in inside for user in node.users))
    return (calls, form(outputs)), tuple(inputs), outputs


def _callee(node: fx.Node) -> Hashable:
    """What it calls. A custom Function's forward or backward is known by all that it does."""
    if node.op == "get_attr" and node.users and all(map(compat.aot.applies_function, node.users)):
        return _describe(list(subgraph(node).graph.nodes))[0]
    if node.op in ("placeholder", "output"):  # of one of those
        return node.op
    if not _is_stock(node):
        raise _Opaque
    return node.target


def subgraph(node: fx.Node) -> fx.GraphModule:
    return getattr(node.graph.owning_module, str(node.target))


def _looks(node: fx.Node) -> Hashable:
    """Enough of an input to save making a template that just one block could use."""
    value = node.meta.get("example_value")
    if not isinstance(value, torch.Tensor) or value.is_nested:
        return None
    return value.requires_grad, *map(expression, value.shape)


def _looks_separable(inputs: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> bool:
    """Saves trying the blocks that update statistics or give views. A template checks properly."""
    given = (node.meta.get("example_value") for node in inputs if node.op == "placeholder")
    if any(isinstance(x, torch.Tensor) and compat.tensors.version(x) for x in given):
        return False
    made = (node.meta.get("example_value") for node in outputs)
    return all(isinstance(x, torch.Tensor) and compat.tensors.view_base(x) is x for x in made)


def _is_stock(node: fx.Node) -> bool:
    """Whether it calls one of PyTorch's or Python's functions, for a result of known size."""
    if node.op not in ("call_function", "call_method") or node.meta.get("unbacked_bindings"):
        return False
    library = (getattr(node.target, "__module__", None) or "").partition(".")[0]
    if compat.operators.is_custom_operator(node.target):
        return is_described(node.target)
    return node.op == "call_method" or library in _LIBRARIES
