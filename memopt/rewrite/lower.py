"""Read a joint fx graph, once, into a Program."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from .. import compat
from ..capture.joint import Joint
from ..compat.checkpoints import region_of
from ..compat.symbolic import Translator
from ..errors import Unsupported
from ..ir import Form, OpKind, Program, Storage, View
from ..ir import strides as layouts
from ..ops import matmul, views
from ..ops.base import library
from ..ops.base.builder import Builder
from ..ops.base.registry import RULES
from .gradients import Gradients
from .interface import Interface
from .phases import Phases, root

_SMALLEST_TABLE = 64 << 20
_CONVERSIONS = ("to", "type", "type_as", "half", "bfloat16", "double", "cpu", "cuda")


def lower(joint: Joint, numbers: Translator, rewrite: bool = True) -> Program:
    """Without `rewrite` the program is eager's own sequence of operators."""
    with compat.autograd.without_autocast():
        return _Lowering(joint, numbers, rewrite).program()


class _Lowering:
    def __init__(self, joint: Joint, numbers: Translator, rewrite: bool) -> None:
        self.joint, self.rewrite, self.phases = joint, rewrite, Phases(joint)
        self.b = Builder(joint.device, numbers)
        self.symbols = numbers.symbols
        self.b.trains = bool(joint.tangents)
        self.b.returned = set(map(root, joint.outputs))
        self.b.affords_cublas = matmul.affords_cublas(self.phases.forward + self.phases.backward)
        self.interface = Interface(self.b, joint, self.phases, rewrite)
        self.gradients = Gradients(self.interface)

    def program(self) -> Program:
        b, joint = self.b, self.joint
        inputs, outputs = self.forward()
        self.backward(outputs)
        pairs = zip((*joint.inputs, *joint.outputs), (*inputs, *outputs))
        saves = {view.storage for node, view in pairs if root(node) in self.phases.read_in_backward}
        table = max(sum(storage.nbytes for op in b.ops for storage in op.writes), _SMALLEST_TABLE)
        return Program(
            b.device,
            tuple(inputs),
            tuple(outputs),
            self.gradients.tangents,
            self.gradients.partial_tangents,
            tuple(self.gradients.receivers),
            tuple(b.ops),
            parameters=frozenset(inputs[index].storage for index in joint.parameters),
            resident=frozenset(inputs[index].storage for index in joint.parameters | joint.buffers),
            eager_saves=frozenset(saves),
            tables=frozenset(view.storage for view in inputs if view.storage.nbytes > table),
            cached_casts=frozenset(() if self.rewrite else self.cached_casts()),
            symbols=self.symbols,
        )

    def cached_casts(self) -> Iterator[Storage]:
        if torch.is_inference_mode_enabled():  # which Dynamo hides while the graph is traced
            return
        weights = {self.joint.inputs[index] for index in self.joint.cacheable}
        for node in self.phases.forward:
            is_cast = node.target is torch.ops.aten._to_copy.default and node.args[0] in weights
            if is_cast and library.written_as(node) not in _CONVERSIONS:
                yield self.b.values[node].storage

    def forward(self) -> tuple[list[View], list[View]]:
        b = self.b
        b.name = "input"
        inputs = [self.placeholder(node) for node in self.joint.inputs]
        b.inputs = {view.storage for view in inputs}
        self.interface.protect_mutated_inputs()
        for node in self.phases.forward:
            self.lower(node)
        b.name, b.checkpointed = "output", 0
        outputs = self.interface.outputs()
        self.interface.mutate()
        return inputs, outputs

    def backward(self, outputs: list[View]) -> None:
        b, gradients = self.b, self.gradients
        b.backward, b.name = True, "tangent"
        self.interface.claimed.update(storage for op in b.ops for storage in op.writes)
        for index, node in self.joint.tangents.items():
            gradients.tangents[index] = self.placeholder(node, outputs[index].strides)
        b.inputs |= {view.storage for view in gradients.tangents.values()}
        for node in gradients.gradient_of:
            if node in b.values:
                gradients.deliver_for(node)
        for node in self.phases.backward:
            self.lower(node)
            gradients.deliver_for(node)

    def placeholder(self, node: fx.Node, strides: tuple[int, ...] | None = None) -> View:
        value = self.b.traced(node)
        if strides is None:
            strides = value.strides
        elif not layouts.is_dense(value.shape, strides):
            # The output may overlap itself, as `unfold`'s does; its gradient must not.
            strides = layouts.dense_like(value.shape, value.strides)
        self.b.values[node] = self.b.new(value.shape, value.dtype, strides, value.device)
        return self.b.values[node]

    def lower(self, node: fx.Node) -> None:
        b, op = self.b, node.target
        b.origin = self.joint.origins[node]
        maker = node.all_input_nodes[0].target if op is operator.getitem else op
        b.name = getattr(maker, "__name__", "constant").partition(".")[0].strip("_")
        b.adds = getattr(op, "overloadpacket", None) is torch.ops.aten.add
        b.checkpointed = region_of(node)
        args, kwargs = fx.node.map_aggregate(
            (node.args, node.kwargs), lambda x: b.values[x] if type(x) is fx.Node else b.number(x)
        )
        self.b.values[node] = self.evaluate(node, args, kwargs)

    def evaluate(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        b, op = self.b, node.target
        if node.op == "get_attr":
            return self.constant(node)
        if op is operator.getitem:
            return args[0][args[1]]
        if op is torch.ops.memopt.arrives.default:
            return self.gradients.arrives(node, *args)
        if op is torch.ops.memopt.follows.default:
            return self.gradients.follows(*args)
        if compat.operators.is_view(op):
            return views.view(b, node, *args, **kwargs)
        for rule in RULES.get(op, ()) if self.rewrite else ():
            if (result := rule(b, node, *args, **kwargs)) is not None:
                return result
        if (
            op is torch.ops.aten.clone.default
            and not self.rewrite
            and not kwargs
            and not b.backward
        ):
            return args[0]  # tracing adds clones that eager does not make
        return library.call(b, node)

    def constant(self, node: fx.Node) -> View:
        value = operator.attrgetter(str(node.target))(self.joint.module)
        if type(value) is not torch.Tensor:
            raise Unsupported("the graph has control flow, or a higher-order operator")
        out = self.b.like(self.b.new(value.shape, value.dtype, value.stride(), value.device))
        return self.b.call(OpKind(Form.ALLOCATES, value.clone), (), out)
