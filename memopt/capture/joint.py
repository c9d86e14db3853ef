"""Trace one of Dynamo's graphs, with its backward, down to ATen."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from .. import compat
from ..compat.symbolic import NUMBERS, example
from ..errors import Unsupported
from ..ir import Origin
from .blocks import BlockInterpreter
from .grouped import replace_grouped_products
from .heads import rearrange_heads
from .layouts import follow_eager_layouts
from .marks import mark_gradients
from .masks import simplify_masks
from .results import Results, run_eagerly
from .sizes import OpenSizes, inline_numbers

_RESULTS = (torch.Tensor, type(None), int, float, *NUMBERS)
_AS_STRIDED = {"as_strided": 3, "as_strided_": 3, "as_strided_copy": 3, "as_strided_scatter": 4}


@dataclass(frozen=True)
class Joint:
    module: fx.GraphModule
    inputs: tuple[fx.Node, ...]
    outputs: tuple[fx.Node, ...]
    tangents: Mapping[int, fx.Node]  # by output
    gradients: Mapping[int, fx.Node]  # by input
    results: tuple[Any, ...]  # what Dynamo expects back: Sources, and numbers or None as they are
    updates: Mapping[int, int]  # input: the output to copy into it, with autograd watching
    versioned: tuple[int, ...]  # inputs whose versions eager moves on; a write to `.data` does not
    parameters: frozenset[int]
    buffers: frozenset[int]
    cacheable: frozenset[int]  # inputs whose casts the caller's autocast keeps until it ends
    origins: Mapping[fx.Node, Origin]
    offsets: Mapping[int, int]  # inputs that must start here in their storage
    run_eagerly: Callable[..., list[torch.Tensor]]  # gives the outputs, under PyTorch's autograd

    @functools.cached_property
    def device(self) -> torch.device:
        """The device that most of the work is on."""
        sizes: dict[torch.device, int] = {}
        for node in self.module.graph.nodes:
            if isinstance(value := node.meta.get("val"), torch.Tensor):
                weight = 1 if value.device.type == "cpu" else 1 << 40
                count = math.prod(map(example, value.shape))
                sizes[value.device] = sizes.get(value.device, 0) + count * weight
        return max(sizes, key=lambda device: sizes[device], default=torch.device("cpu"))


class _Tracer(BlockInterpreter):
    """Runs Dynamo's graph, and returns each distinct new tensor among its results just once."""

    def __init__(self, graph: fx.GraphModule, sizes: OpenSizes) -> None:
        super().__init__(graph)
        self.sizes = sizes
        self.extra_traceback = False
        self.unused: list[torch.Tensor] = []

    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        # Dead code is dropped in tracing, but a dead random op still moves the generator on.
        if node.op.startswith("call") and not node.users:
            self.unused += [v for v in compat.tensors.leaves(value) if isinstance(v, torch.Tensor)]
        return value

    def __call__(self, *given: Any) -> tuple[torch.Tensor, ...]:
        """It takes the tensors, and then the numbers."""
        inputs = given[: len(self.sizes.tensor_names)]
        self.unused, versions = [], [compat.tensors.version(tensor) for tensor in inputs]
        with fx.traceback.preserve_node_meta():
            self.results = self.run(*(joined := self.sizes.joined(inputs, given[len(inputs) :])))
        if not all(isinstance(r, _RESULTS) for r in self.results):
            raise Unsupported("the graph returns something other than tensors and numbers")
        if any(map(compat.subclasses.is_wrapper, self.results)):
            raise Unsupported("the graph returns a tensor subclass")
        results = [r if isinstance(r, torch.Tensor) else None for r in self.results]
        nodes: Any = self.graph.output_node().args[0]
        used = [r for r, node in zip(results, nodes) if r is not None and len(node.users) > 1]
        self.versioned = [
            i for i, x in enumerate(inputs) if compat.tensors.version(x) != versions[i]
        ]
        wrappers = filter(compat.subclasses.is_wrapper, joined)
        if any(map(compat.tensors.version, wrappers)) or self.sizes.weight_parts & {
            *self.versioned
        }:
            raise Unsupported("the graph writes to a weight that is a tensor subclass")
        written = [inputs[index] for index in self.versioned]
        self.found = Results(inputs, results, used, written)
        mark_gradients(self.found.outputs)
        # For outputs that it takes for views, AOTAutograd would return their base instead.
        outputs = [
            compat.tensors.alias(each)
            if each.requires_grad and compat.tensors.view_base(each) is not each
            else each
            for each in self.found.outputs
        ]
        return (*outputs, *(value.detach() for value in self.unused))


def trace(
    graph: fx.GraphModule, given: Sequence[Any], sizes: OpenSizes, paths: Mapping[int, str]
) -> Joint:
    """`paths` names the model's modules by id."""
    examples, values = sizes.split(given)
    for x in examples:
        if not compat.subclasses.acts_plainly(x):
            raise Unsupported(f"an input is a {type(x).__name__}, not a plain tensor")
        if x.layout != torch.strided or x.is_quantized or x.is_nested:
            raise Unsupported("an input is sparse, quantized or nested")
        if x.is_conj() or x.is_neg() or x.is_meta:
            raise Unsupported("an input is on the meta device, or lazily conjugated")

    simplify_masks(graph)
    rearrange_heads(graph)
    follow_eager_layouts(graph)
    replace_grouped_products(graph)
    compat.aot.differentiate_custom_backwards(graph)
    tracer = _Tracer(graph, sizes)
    exported = tracer.export(tracer, [*examples, *sizes.numbers(values)], bool(values))
    exported = exported._replace(inputs=exported.inputs[: len(examples)])
    inline_numbers(exported.module.graph)
    _tag_backward(exported)
    sources, count = tuple(tracer.found.sources), len(tracer.found.outputs)
    outputs = [exported.outputs[index] for index in range(count)]
    tangents = {i: node for i, node in exported.tangents.items() if i < count}
    updates = {}
    for index, (value, tangent) in exported.updates.items():
        updates[index] = len(outputs)
        if tangent is not None:
            tangents[len(outputs)] = tangent
        outputs.append(value)
    parameters = {i for i, x in enumerate(examples) if isinstance(x, torch.nn.Parameter)}
    return Joint(
        exported.module,
        exported.inputs,
        tuple(outputs),
        tangents,
        exported.gradients,
        tuple(source or result for source, result in zip(sources, tracer.results)),
        updates,
        tuple(tracer.versioned),
        frozenset(parameters | sizes.weight_parts),
        frozenset(i for i, name in enumerate(sizes.tensor_names) if "_buffers_" in name),
        frozenset(i for i in parameters if _autocast_caches(examples[i])),
        _origins(exported.module.graph, paths),
        _fixed_offsets(exported, sources) if _names_an_offset(graph) else {},
        functools.partial(run_eagerly, graph, sizes, tracer.found.picks),
    )


def _autocast_caches(weight: torch.Tensor) -> bool:
    on = torch.is_autocast_enabled(weight.device.type) and torch.is_autocast_cache_enabled()
    return on and weight.requires_grad and weight.dtype == torch.float32


def _names_an_offset(graph: fx.GraphModule) -> bool:
    """Whether it gives `as_strided` an offset, which counts from the start of the storage."""
    modules = (module for module in graph.modules() if isinstance(module, fx.GraphModule))
    for node in (node for module in modules for node in module.graph.nodes):
        name = str(getattr(node.target, "__name__", node.target)).partition(".")[0]
        if name in _AS_STRIDED:
            given = (*node.args[_AS_STRIDED[name] :], node.kwargs.get("storage_offset"))
            if given[0] is not None:
                return True
    return False


def _fixed_offsets(exported: compat.aot.Exported, results: Sequence[Any]) -> dict[int, int]:
    """Of the inputs that are returned as views, or that `as_strided` may reach into."""
    nodes = (node for node in exported.module.graph.nodes if "as_strided" in str(node.target))
    reached = {node.all_input_nodes[0].meta["val"].untyped_storage() for node in nodes}
    viewed = {each.position for each in results if each and each.is_input and each.view}
    values = (node.meta["val"] for node in exported.inputs)
    return {
        index: int(value.storage_offset())
        for index, value in enumerate(values)
        if index in viewed or value.untyped_storage() in reached
    }


def _tag_backward(exported: compat.aot.Exported) -> None:
    """A custom Function's backward has no tags, and parts of it may depend on no tangent.

    It may draw noise, or dequantise a weight. In forward, such a result would be saved.
    """
    graph = exported.module.graph
    marks = graph.find_nodes(op="call_function", target=torch.ops.memopt.arrives.default)
    # Forward's results may be recorded late, as views and writes are brought up to date.
    forward = {*exported.outputs.values(), *(value for value, _ in exported.updates.values())}
    forward.update(graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default))
    for node in reversed(graph.nodes) if marks else ():
        if node is marks[0]:
            break
        if node in forward:
            forward.update(node.all_input_nodes)
        else:
            node.meta["partitioner_tag"] = "is_backward"


def _origins(graph: fx.Graph, paths: Mapping[int, str]) -> dict[fx.Node, Origin]:
    origins, previous = {}, Origin()
    for node in graph.nodes:
        stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
        if stack:
            key, (path, kind) = next(reversed(stack.items()))
            identity = key.partition("@")[0]
            path = paths.get(int(identity), path) if identity.isdigit() else path
            previous = Origin(path, getattr(kind, "__name__", str(kind)), tuple(stack))
        origins[node] = previous if stack else previous._replace(calls=())  # as its neighbour
    return origins
