"""Trace one of Dynamo's graphs, with its backward, down to ATen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from .. import strides as layouts
from .. import torch_internals as internals
from ..errors import Unsupported
from ..ir import Origin
from .marks import mark_gradients
from .masks import simplify_masks

_ENDS_CALL = "memopt_ends_call"


class Source(NamedTuple):
    """How to make one of the graph's results from an input, or from one of the joint's outputs."""

    is_input: bool
    position: int
    view: tuple[tuple[int, ...], tuple[int, ...], int] | None = None  # shape, strides, offset
    detached: bool = False


@dataclass(frozen=True)
class Joint:
    module: fx.GraphModule
    inputs: tuple[fx.Node, ...]
    outputs: tuple[fx.Node, ...]
    tangents: Mapping[int, fx.Node]  # by output
    gradients: Mapping[int, fx.Node]  # by input
    results: tuple[Source | None, ...]  # what Dynamo expects back
    updates: Mapping[int, int]  # input: the output to copy into it, with autograd watching
    parameters: frozenset[int]
    buffers: frozenset[int]
    origins: Mapping[fx.Node, Origin]

    @property
    def device(self) -> torch.device:
        """The device that most of the work is on."""
        sizes: dict[torch.device, int] = {}
        for node in self.module.graph.nodes:
            if isinstance(value := node.meta.get("val"), torch.Tensor):
                weight = 1 if value.device.type == "cpu" else 1 << 40
                sizes[value.device] = sizes.get(value.device, 0) + value.numel() * weight
        return max(sizes, key=lambda device: sizes[device], default=torch.device("cpu"))


class _Tracer(fx.Interpreter):
    """Runs Dynamo's graph, and returns each distinct new tensor among its results just once."""

    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__(graph)
        self.extra_traceback = False
        self.unused: list[torch.Tensor] = []
        self.results: list[Source | None] = []
        self.apart: set[int] = set()
        self.count = 0
        self.ends_call = graph.meta.get(_ENDS_CALL, False)

    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        # Dead code is dropped in tracing, but a dead random op still moves the generator on.
        if node.op.startswith("call") and not node.users:
            self.unused += [v for v in internals.leaves(value) if isinstance(v, torch.Tensor)]
        return value

    def outputs(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        self.unused, self.results = [], []
        with fx.traceback.preserve_node_meta():
            results = self.run(*inputs)
        if any(r is not None and not isinstance(r, torch.Tensor) for r in results):
            raise Unsupported("the graph returns something other than tensors")
        distinct = {id(r): r for r in results if r is not None}.values()
        roots = [id(internals.view_base(result)) for result in distinct]
        known = {id(tensor): Source(True, index) for index, tensor in enumerate(inputs)}
        given = set(known)
        outputs: list[torch.Tensor] = []
        self.apart = set()
        nodes: Any = self.graph.output_node().args[0]
        for result, node in zip(results, nodes):
            if result is None:
                self.results.append(None)
                continue
            # Views of an input, or of what another result views too, are made by the caller,
            # so that autograd knows them to be views.
            base = internals.view_base(result)
            aliased = id(base) in known or roots.count(id(base)) > 1
            # But a view that the graph goes on to use is a feature: the caller may ask for its
            # gradient, and would miss the part that went straight to the base.
            used = self.ends_call and result.requires_grad and len(node.users) > 1
            stays = (used and id(base) not in given) or _has_own_backward(result, base)
            if stays and aliased and base is not result and id(result) not in known:
                self.apart.add(len(outputs))
                base = result
            # A base with gaps, such as a detached slice, may come back in another layout.
            gaps = id(base) not in given and not layouts.is_dense(base.shape, base.stride())
            if id(result) in known or not aliased or gaps or base.dtype != result.dtype:
                base = result
            if id(base) not in known:
                known[id(base)] = Source(False, len(outputs))
                outputs.append(base)
            source = known[id(base)]
            if base is not result:
                offset = int(result.storage_offset() - base.storage_offset())
                geometry = (tuple(result.shape), result.stride(), offset)
                source = source._replace(view=geometry, detached=not result.requires_grad)
            self.results.append(source)
        return outputs

    def __call__(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs = self.outputs(*inputs)
        mark_gradients(outputs)
        self.count = len(outputs)
        for index in self.apart:
            outputs[index] = internals.alias(outputs[index])
        return (*outputs, *(value.detach() for value in self.unused))


def _has_own_backward(view: torch.Tensor, base: torch.Tensor) -> bool:
    """A custom Function, such as gradient reversal, is lost if the view is made anew."""
    node: Any = view.grad_fn
    while node is not None and node is not base.grad_fn:
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            return True
        node = node.next_functions[0][0] if node.next_functions else None
    return False


def run_eagerly(graph: fx.GraphModule, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The joint's outputs, computed by PyTorch under autograd."""
    return _Tracer(graph).outputs(*inputs)


def trace(
    graph: fx.GraphModule, examples: Sequence[Any], paths: Mapping[int, str], ends_call: bool
) -> Joint:
    """`paths` names the model's modules by id. With `ends_call` the user gets the results."""
    for example in examples:
        if type(example) not in (torch.Tensor, torch.nn.Parameter):
            raise Unsupported(f"an input is a {type(example).__name__}, not a plain tensor")
        if example.layout != torch.strided or example.is_quantized or example.is_nested:
            raise Unsupported("an input is sparse, quantized or nested")
        if example.is_conj() or example.is_neg() or example.is_meta:
            raise Unsupported("an input is on the meta device, or lazily conjugated")

    simplify_masks(graph)
    graph.meta[_ENDS_CALL] = ends_call  # a replay must find the same outputs
    tracer = _Tracer(graph)
    exported = internals.export_joint(tracer, examples)
    _tag_random_backward(exported.module.graph)
    outputs = [exported.outputs[index] for index in range(tracer.count)]
    tangents = {i: node for i, node in exported.tangents.items() if i < tracer.count}
    updates = {}
    for index, (value, tangent) in exported.updates.items():
        updates[index] = len(outputs)
        if tangent is not None:
            tangents[len(outputs)] = tangent
        outputs.append(value)
    placeholders = [node for node in graph.graph.nodes if node.op == "placeholder"]
    return Joint(
        exported.module,
        exported.inputs,
        tuple(outputs),
        tangents,
        exported.gradients,
        tuple(tracer.results),
        updates,
        frozenset(i for i, x in enumerate(examples) if isinstance(x, torch.nn.Parameter)),
        frozenset(i for i, node in enumerate(placeholders) if "_buffers_" in node.name),
        _origins(exported.module.graph, paths),
    )


def _tag_random_backward(graph: fx.Graph) -> None:
    """Noise drawn in a custom Function's backward depends on no tangent, and has no tag."""
    marks = graph.find_nodes(op="call_function", target=torch.ops.memopt.arrives.default)
    for node in graph.nodes if marks else ():
        if node > marks[0] and torch.Tag.nondeterministic_seeded in getattr(
            node.target, "tags", ()
        ):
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
