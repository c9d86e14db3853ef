"""Trace the model's own `checkpoint` regions as plain calls, whose nodes are marked.

As a higher-order operator, a region may have no side effect, such as a hook that collects outputs.
And its frozen inputs are often given `requires_grad_()`, just so that the region gets gradients.
Either would break the graph. Where a plain call could be told from the real thing, the frame is
traced again, as Dynamo would.
"""

import contextlib
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from .patching import replaced
from .tensors import leaves

_REGION = "memopt_checkpoint"
_ONCE = "memopt_once"  # a norm's own step, in case regions are nested
_DETACHING = ("detach", "_get_data_attr")


def region_of(node: fx.Node) -> int:
    """Which region a node of a joint graph is in; 0 for none. Dynamo tags those that it traced."""
    if "RECOMPUTE" in str(node.meta.get("recompute")):
        return -1 - node.meta.get("ac_graph_id", 0)
    return node.meta.get("custom", {}).get(_REGION, 0)


def _needs_gradient(node: fx.Node) -> bool:
    return any(getattr(x, "requires_grad", False) for x in leaves(node.meta.get("example_value")))


def _is_real(node: fx.Node) -> bool:
    values = leaves(node.meta.get("example_value"))
    return any(isinstance(x, torch.Tensor) and x.is_floating_point() for x in values)


def _nodes_in(variable: Any) -> list[fx.Node]:
    """Of a tensor, or of the tensors that a tuple holds."""
    items = variable.items if isinstance(getattr(variable, "items", None), list) else [variable]
    return [each.as_proxy().node for each in items if each.is_tensor()]


def _count_again(region: list[fx.Node], reentrant: bool) -> None:
    """Eager's backward runs the region again, and so puts the batch in the statistics once more.

    Unless it is reentrant, that run stops after the last operator of its own that has a gradient.
    """
    counted = (reentrant or not region_of(node) for node in region)
    trained = [at for at, own in enumerate(counted) if own and _needs_gradient(region[at])]
    for node in region[: len(region) if reentrant else trained[-1] + 1] if trained else ():
        if node.target in (functional.batch_norm, functional.instance_norm):
            given = inspect.signature(node.target).bind(*node.args, **node.kwargs)  # type: ignore[arg-type]
            given.apply_defaults()
            momentum = given.arguments["momentum"]
            if isinstance(momentum, float):
                once = node.meta.setdefault(_ONCE, momentum)
                given.arguments["momentum"] = momentum + once * (1 - momentum)
                node.args, node.kwargs = given.args, given.kwargs
        elif node.target == "add_" and "num_batches_tracked" in str(node.args[0]):
            node.update_arg(1, node.args[1] + node.meta.setdefault(_ONCE, node.args[1]))  # type: ignore[operator]


class _Trace:
    """What has been done differently in the graph that is being traced."""

    def __init__(self) -> None:
        self.as_usual, self.numbers = False, itertools.count(1)
        self.recording = torch.is_grad_enabled()  # when the frame starts
        self.pretended: set[fx.Node] = set()  # leaves that were not made to require gradients
        self.sealed: list[tuple[set[fx.Node], list[fx.Node]]] = []  # reentrant regions, and results

    def unaware(self, graph: fx.Graph) -> set[fx.Node]:
        """The tensors that would require gradients, and in this trace do not."""
        found, recording = set[fx.Node](), self.recording
        for node in graph.nodes if self.pretended else ():
            if node.target is torch._C._set_grad_enabled:
                recording = bool(node.args[0])
            follows = recording and not found.isdisjoint(node.all_input_nodes)
            name = getattr(node.target, "__name__", node.target)
            follows = follows and name not in _DETACHING and _is_real(node)
            if node in self.pretended or (follows and not _needs_gradient(node)):
                found.add(node)
        return found

    def shows(self, graph: fx.Graph) -> bool:
        """A reentrant region's tensors have no history, except those that it returns."""
        for inside, results in self.sealed:
            kept = (n for n in inside.difference(results) if not inside.issuperset(n.users))
            if any(node.graph is graph and _needs_gradient(node) for node in kept):
                return True
        users = (user for node in self.unaware(graph) for user in node.users)
        return any(user.op == "output" or user.target is torch.autograd.grad for user in users)


@contextlib.contextmanager
def checkpoints_as_calls() -> Iterator[None]:
    from torch._dynamo.output_graph import OutputGraph
    from torch._dynamo.variables import ConstantVariable, TensorVariable
    from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable as Checkpoint
    from torch._higher_order_ops.wrap import TagActivationCheckpoint

    def region(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        settings, keywords = TagActivationCheckpoint.divide_kwargs(kwargs)
        graph, flag = tx.output.graph, settings.get("use_reentrant")
        reentrant = flag is None or flag.as_python_constant() is not False
        if trace.as_usual or "context_fn" in settings or not tx.output.is_root_tracer():
            return stock_region(self, tx, args, kwargs)
        if reentrant and torch.is_grad_enabled():
            given = [each.as_proxy().node for each in args[1:] if each.is_tensor()]
            if not any(map(_needs_gradient, given)) and trace.unaware(graph).isdisjoint(given):
                says = "a reentrant checkpoint whose inputs need no gradient gives none"
                torch._dynamo.exc.unimplemented(gb_type=says, context="", explanation="", hints=[])
        before = set(graph.nodes)
        result, number = args[0].call_function(tx, list(args[1:]), keywords), next(trace.numbers)
        inside = [node for node in graph.nodes if node not in before and node.op != "placeholder"]
        _count_again(inside, reentrant)
        for node in inside:
            node.meta["custom"] = node.meta.get("custom", {}) | {_REGION: number}
        if reentrant:
            trace.sealed.append((set(inside), _nodes_in(result)))
        return result

    def method(tensor: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name == "requires_grad_" and not (trace.as_usual or tensor.source or kwargs):
            node, wanted = tensor.as_proxy().node, all(each.as_python_constant() for each in args)
            if wanted and _is_real(node) and not _needs_gradient(node):
                trace.pretended.add(node)
                return tensor
        return stock_method(tensor, tx, name, args, kwargs)

    def requires_grad(tensor: Any, tx: Any) -> Any:
        if (node := tensor.as_proxy().node) in trace.unaware(node.graph):
            return ConstantVariable.create(True)
        return stock_requires_grad(tensor, tx)

    def compile_graph(output: Any, module: fx.GraphModule, examples: Any) -> Any:
        if not trace.as_usual and trace.shows(module.graph):
            trace.as_usual = True
            output.root_tx.speculation_log.clear()
            raise torch._dynamo.exc.RestartAnalysis(restart_reason="a checkpoint is no plain call")
        return stock_compile(output, module, examples)

    trace = _Trace()
    stock_region, stock_method = Checkpoint._call_function, TensorVariable.call_method
    stock_requires_grad = TensorVariable.method_attr_requires_grad
    stock_compile = OutputGraph.call_user_compiler
    with (
        replaced(Checkpoint, "_call_function", region),
        replaced(TensorVariable, "call_method", method),
        replaced(TensorVariable, "method_attr_requires_grad", requires_grad),
        replaced(OutputGraph, "call_user_compiler", compile_graph),
    ):
        yield
