"""The gradients that backward is given, and those that it delivers."""

from collections import defaultdict

from torch import fx

from ..errors import Unsupported
from ..ir import DELIVER, Receiver, Storage, View
from ..ops.base.builder import COPY
from .interface import Interface


class Gradients:
    def __init__(self, interface: Interface) -> None:
        self.interface, self.b, self.joint = interface, interface.b, interface.joint
        self.receivers: list[Receiver] = []
        self.tangents: dict[int, View] = {}
        self.partial_tangents: dict[int, View] = {}
        self.gradient_of: dict[fx.Node, list[int]] = defaultdict(list)
        for index, node in self.joint.gradients.items():
            self.gradient_of[node].append(index)

    def deliver_for(self, node: fx.Node) -> None:
        for index in self.gradient_of.get(node, ()):
            gradient = self.interface.own(self.b.values[node], self.joint.inputs[index])
            self.deliver(Receiver(True, index), gradient, ())

    def deliver(self, receiver: Receiver, gradient: View, then: tuple[Storage, ...]) -> None:
        number = len(self.receivers)
        self.receivers.append(receiver)
        self.b.emit(DELIVER, (gradient,), (), name="deliver", writes=then, receiver=number)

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
            for reads, writes in reversed(list(op.flows())):
                if not sources.isdisjoint(writes):
                    sources.update(reads)
            missing -= sources
        if not missing:
            return gradient
        reads = tuple(dict.fromkeys(view.storage for view in (gradient, *causes)))
        return b.call(COPY, (gradient,), b.like(gradient), reads=reads)
