"""Read a joint fx graph, once, into a Program."""

import dataclasses
import operator
from collections import Counter, defaultdict
from typing import Any

import torch
from torch import fx

from .. import compat
from .. import strides as layouts
from ..capture.joint import Joint
from ..errors import Unsupported
from ..ir import Form, Program, Receiver, Storage, View
from . import library, views
from .builder import Builder, copy_into
from .prune import flows
from .rules import RULES

aten = torch.ops.aten
_SMALLEST_TABLE = 64 << 20
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default)
_REINTERPRETATIONS = (
    aten.view.dtype,
    aten.view_as_real.default,
    aten.view_as_complex.default,
    aten._conj.default,
    aten._neg_view.default,
)


def lower(joint: Joint, rewrite: bool = True) -> Program:
    """Without `rewrite` the program is eager's own sequence of operators."""
    with compat.autograd.without_autocast():
        return _Lowering(joint, rewrite).program()


def _root(node: fx.Node) -> fx.Node:
    """The node whose memory this one views."""
    while compat.operators.is_view(node.target) or (
        node.target is operator.getitem and compat.operators.is_view(node.all_input_nodes[0].target)
    ):
        node = node.all_input_nodes[0]
    return node


def count_up(*counters: torch.Tensor) -> None:
    compat.tensors.add_to_all(counters, 1)


class _Lowering:
    def __init__(self, joint: Joint, rewrite: bool) -> None:
        self.joint, self.rewrite = joint, rewrite
        self.b = Builder(joint.device)
        self.values: dict[fx.Node, Any] = {}
        self.claimed: set[Storage] = set()
        self.stands_for: dict[Storage, torch.UntypedStorage] = {}  # of outputs, in eager
        self.receivers: list[Receiver] = []
        self.tangents: dict[int, View] = {}
        self.partial_tangents: dict[int, View] = {}
        self.gradient_of: dict[fx.Node, list[int]] = defaultdict(list)
        for index, node in joint.gradients.items():
            self.gradient_of[node].append(index)

        nodes = [n for n in joint.module.graph.nodes if n.op in ("call_function", "get_attr")]
        self.b.affords_cublas = library.affords_cublas(nodes)
        tags = {node: node.meta.get("partitioner_tag", "") for node in nodes}
        self.mutations = [node for node in nodes if node.target is aten.copy_.default]
        if joint.tangents and any("backward" in tags[node] for node in self.mutations):
            raise Unsupported("the graph changes an input during backward")
        nodes = [node for node in nodes if node.target is not aten.copy_.default]
        # The tags miss the backward of a custom Function, so also follow the tangents.
        in_backward = set(joint.tangents.values())
        for node in nodes if joint.tangents else ():
            if "backward" in tags[node] or in_backward.intersection(node.all_input_nodes):
                in_backward.add(node)
        self.backward = [node for node in nodes if node in in_backward]
        self.forward = [node for node in nodes if node not in in_backward]
        self.read_in_backward = {
            _root(source) for node in self.backward for source in node.all_input_nodes
        }

    def program(self) -> Program:
        b, joint = self.b, self.joint
        b.name = "input"
        inputs = [self.placeholder(node) for node in joint.inputs]
        b.inputs = {view.storage for view in inputs}
        self.protect_mutated_inputs()
        for node in self.forward:
            self.lower(node)
        b.name, b.checkpointed = "output", 0
        outputs = self.outputs()
        self.mutate(inputs)

        b.backward, b.name = True, "tangent"
        self.claimed.update(storage for op in b.ops for storage in op.writes)
        for index, node in joint.tangents.items():
            self.tangents[index] = self.placeholder(node, outputs[index].strides)
        b.inputs |= {view.storage for view in self.tangents.values()}
        for node in self.gradient_of:
            if node in self.values:
                self.deliver_gradients(node)
        for node in self.backward:
            self.lower(node)
            self.deliver_gradients(node)

        saves = {v.storage for n, v in zip(joint.inputs, inputs) if n in self.read_in_backward}
        saves |= {
            v.storage for n, v in zip(joint.outputs, outputs) if _root(n) in self.read_in_backward
        }
        written = sum(storage.nbytes for op in b.ops for storage in op.writes)
        return Program(
            b.device,
            tuple(inputs),
            tuple(outputs),
            self.tangents,
            self.partial_tangents,
            tuple(self.receivers),
            tuple(b.ops),
            frozenset(inputs[index].storage for index in joint.parameters),
            frozenset(inputs[index].storage for index in joint.parameters | joint.buffers),
            frozenset(saves),
            frozenset(
                v.storage for v in inputs if v.storage.nbytes > max(written, _SMALLEST_TABLE)
            ),
        )

    def placeholder(self, node: fx.Node, strides: tuple[int, ...] | None = None) -> View:
        value = node.meta["val"]
        if strides is None:
            strides = value.stride()
        elif not layouts.is_dense(value.shape, strides):
            # The output may overlap itself, as `unfold`'s does; its gradient must not.
            strides = layouts.dense_like(value.shape, value.stride())
        self.values[node] = self.b.new(value.shape, value.dtype, strides, value.device)
        return self.values[node]

    def protect_mutated_inputs(self) -> None:
        """Copy the old value of an input that is needed after the new one is written."""
        late = self.read_in_backward | {_root(node) for node in self.joint.outputs}
        late |= {_root(node.all_input_nodes[-1]) for node in self.mutations}
        mutated = [_root(node.all_input_nodes[0]) for node in self.mutations]
        self.before_mutation = {node: self.values[node] for node in mutated}
        for node in mutated + [self.joint.inputs[index] for index in self.joint.updates]:
            if node in late:
                view = self.values[node]
                self.values[node] = self.b.like(view)
                self.b.call(torch.clone, (view,), self.values[node], once=True)

    def mutate(self, inputs: list[View]) -> None:
        b, counters = self.b, []
        b.name = "update"
        for node in self.mutations:
            target, source = node.all_input_nodes[0], node.all_input_nodes[-1]
            if target not in self.before_mutation:
                raise Unsupported("the graph writes to part of an input")
            old = self.before_mutation[target]
            storage = Storage(f"new_{old.storage.name}", 0, old.device, replaces=old.storage)
            new = dataclasses.replace(old, storage=storage)
            b.origin = self.joint.origins[source]
            counts = source.target is aten.add.Tensor and source.args == (target, 1)
            if counts and not source.kwargs and not old.dtype.is_floating_point:
                counters.append((old, new))
            else:
                b.copy(self.values[source], new)
        if counters:  # batch norm's, all in one launch
            writes = tuple(new.storage for _, new in counters)
            olds = [old for old, _ in counters]
            b.emit(Form.ALLOCATES, count_up, olds, (), writes=writes, once=True, effect=True)

    def outputs(self) -> list[View]:
        """Those that share memory in eager are views of one tensor, in eager's layout."""
        sharers = Counter(map(_root, (*self.joint.outputs, *self.joint.inputs)))
        homes: dict[fx.Node, View] = {}
        outputs = []
        for node in self.joint.outputs:
            root, traced = _root(node), node.meta["val"]
            if sharers[root] == 1 or not self.rewrite:
                outputs.append(self.own(self.values[node], traced, share=True))
                continue
            whole = root.meta["val"]
            if root not in homes:
                homes[root] = self.own(self.values[root], whole, share=True)
            moved = not layouts.same_layout(whole.shape, homes[root].strides, whole.stride())
            if moved or traced.dtype != whole.dtype or traced.is_conj() or traced.is_neg():
                raise Unsupported("the graph returns a tensor that reinterprets another's memory")
            shift = traced.storage_offset() - whole.storage_offset()
            outputs.append(views.restride(homes[root], traced.shape, traced.stride(), shift))
        return outputs

    def own(self, view: View, traced: torch.Tensor, share: bool = False) -> View:
        """A tensor for the caller to keep: in eager's layout, and in memory of its own."""
        b, strides = self.b, traced.stride()
        if not self.rewrite:
            return view
        # Rules drop copies, but results that eager keeps apart must not share memory.
        home = traced.untyped_storage()
        if share and self.stands_for.setdefault(view.storage, home) is not home:
            view = b.copy(view, b.like(view))
        as_traced = share and layouts.same_layout(view.shape, view.strides, strides)
        if as_traced and (view.storage not in b.inputs or _aliases_input(traced, self.joint)):
            return views.restride(view, view.shape, strides)
        strides = layouts.dense_like(view.shape, strides)
        whole = view.nbytes == view.storage.nbytes
        free = view.storage not in self.claimed and view.storage not in b.inputs
        if not (whole and free and layouts.same_layout(view.shape, view.strides, strides)):
            view = b.copy(view, b.new(view.shape, view.dtype, strides, view.device))
        self.claimed.add(view.storage)
        return views.restride(view, view.shape, strides)

    def deliver_gradients(self, node: fx.Node) -> None:
        for index in self.gradient_of.get(node, ()):
            gradient = self.own(self.values[node], self.joint.inputs[index].meta["val"])
            self.deliver(Receiver(True, index), gradient, ())

    def deliver(self, receiver: Receiver, gradient: View, then: tuple[Storage, ...]) -> None:
        number = len(self.receivers)
        self.receivers.append(receiver)
        fields = {"name": "deliver", "writes": then, "once": True, "effect": True}
        self.b.emit(Form.DELIVERS, number, (gradient,), (), **fields)

    def arrives(self, node: fx.Node, gradient: View, output: int) -> View:
        """An output that other outputs depend on gets its gradient from both us and the caller.

        Autograd adds the two, so that hooks and `autograd.grad` see the sum. So what was traced as
        the caller's part is absent from `gradient`, and the tangent is what autograd hands back.
        """
        traced = self.joint.tangents.get(output)
        if traced is None or node.args[0] is traced:
            return gradient
        b, callers = self.b, self.tangents[output]
        if callers.device != b.device:
            raise Unsupported("an output that others depend on is on another device")
        self.partial_tangents[output], self.tangents[output] = callers, b.like(callers)
        b.inputs.add(self.tangents[output].storage)
        ours = b.copy(gradient, b.like(callers))
        self.deliver(Receiver(False, output), ours, (self.tangents[output].storage,))
        return self.tangents[output]

    def follows(self, gradient: View, causes: list[View]) -> View:
        """Pruning goes by what ops read, so a gradient that ignores its causes is made to."""
        b, sources = self.b, {gradient.storage}
        missing = {cause.storage for cause in causes} - sources
        for op in reversed(b.ops):
            if not (missing and op.backward):
                break
            for reads, writes in reversed(list(flows(op))):
                if not sources.isdisjoint(writes):
                    sources.update(reads)
            missing -= sources
        if not missing:
            return gradient
        reads = tuple(dict.fromkeys(view.storage for view in (gradient, *causes)))
        return b.fill(copy_into, (gradient,), b.like(gradient), reads=reads)

    def lower(self, node: fx.Node) -> None:
        b, op = self.b, node.target
        b.origin = self.joint.origins[node]
        maker = node.all_input_nodes[0].target if op is operator.getitem else op
        b.name = getattr(maker, "__name__", "constant").partition(".")[0].strip("_")
        recompute = "RECOMPUTE" in str(node.meta.get("recompute"))
        b.checkpointed = recompute * (1 + node.meta.get("ac_graph_id", 0))
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.values.__getitem__)
        self.values[node] = self.evaluate(node, args, kwargs)

    def evaluate(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        b, op = self.b, node.target
        if node.op == "get_attr":
            return self.constant(node)
        if op is operator.getitem:
            return args[0][args[1]]
        if op is torch.ops.memopt.arrives.default:
            return self.arrives(node, *args)
        if op is torch.ops.memopt.follows.default:
            return self.follows(*args)
        if op in _REINTERPRETATIONS:
            return library.call(b, node, args, kwargs, _copy_of(op))
        if compat.operators.is_view(op):
            return self.view(node, args, kwargs)
        for rule in RULES.get(op, ()) if self.rewrite else ():
            if (result := rule(b, node, *args, **kwargs)) is not None:
                return result
        if op is aten.clone.default and not self.rewrite and not kwargs and not b.backward:
            return args[0]  # tracing adds clones that eager does not make
        return library.call(b, node, args, kwargs)

    def constant(self, node: fx.Node) -> View:
        value = operator.attrgetter(str(node.target))(self.joint.module)
        if type(value) is not torch.Tensor:
            raise Unsupported("the graph has control flow, or a higher-order operator")
        out = self.b.like(self.b.new(value.shape, value.dtype, value.stride(), value.device))
        return self.b.call(value.clone, (), out)

    def view(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        b, op, source = self.b, node.target, args[0]
        traced, result = node.all_input_nodes[0].meta["val"], node.meta["val"]
        if op is aten.as_strided.default:
            geometry = result.shape, result.stride(), result.storage_offset()
            return views.strided(library.as_traced(b, source, traced), traced, *geometry)
        if op in _RESHAPES:
            view = b.reshape(source, tuple(result.shape))
        else:
            view = views.through(op, *args, **kwargs)
        if op is aten.slice.Tensor and len(args) > 1 and view.strides == source.strides:
            b.facts["slice of", view] = (source, args[1] % len(source.shape))
        return b.uncopied(view) if isinstance(view, View) else view


def _copy_of(op: Any) -> Any:
    return lambda x, *args: op(x.clone(memory_format=torch.contiguous_format), *args).clone()


def _aliases_input(traced: torch.Tensor, joint: Joint) -> bool:
    storage = traced.untyped_storage()
    return any(node.meta["val"].untyped_storage() is storage for node in joint.inputs)
