"""What the whole graph's trace has in place of a block: a node in forward, and one in backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ...compat import recording
from .find import Block
from .template import Inseparable, Template, Trace, Watch, distinct_tensors


@fx.node.has_side_effect  # the block may draw random numbers
def block(*inputs: torch.Tensor) -> list[torch.Tensor]:
    raise NotImplementedError("it is replaced before anything runs")


class StandIn:
    """One call of a block."""

    def __init__(self, block: Block, template: Template, values: Sequence[Any]) -> None:
        self.block, self.template = block, template
        self.nodes: dict[fx.Node, Trace] = {}  # in the whole graph, and what is to replace each
        self.storages: recording.Storages = {}  # ours, for the template's
        self.arrivals: dict[int, int] = {}  # our outputs that are the graph's, and their numbers
        self._causes = False
        self._inputs = distinct_tensors(values)
        senders = [self._inputs[index] for index in template.receivers]
        self.outputs = _Function.apply(self, *senders) if senders else self.forward()
        self.watch = Watch([*self._inputs, *self.outputs])
        self._autograd_node = next((x.grad_fn for x in self.outputs if x.requires_grad), None)

    def forward(self) -> tuple[torch.Tensor, ...]:
        return tuple(self._record(self.template.forward, self._inputs).values())

    def take_marks(self, numbers: dict[int, int]) -> None:
        """They belong inside the block. `numbers` has those of the graph's outputs, by id."""
        if self._autograd_node is not None:
            self._causes = recording.take_node_hooks(self._autograd_node) > 0
        for index, output in enumerate(self.outputs):
            if output.requires_grad and id(output) in numbers:
                self.arrivals[index] = numbers[id(output)]
            if recording.take_tensor_hooks(output) != (index in self.arrivals):
                raise Inseparable  # the user's hook would miss what the block itself sends back

    def backward(self, gradients: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        given, edges = distinct_tensors(gradients), range(len(self.template.receivers))
        if not given or self.watch.changed():
            raise Inseparable
        trace = self.template.backward(gradients, list(self.arrivals), self._causes)
        if len(trace.results) < len(edges):
            raise Inseparable  # a custom Function further back would take None for zeros
        results = self._record(trace, given)
        return [results[edge] for edge in edges]

    def _record(self, trace: Trace, inputs: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
        fakes = [recording.unwrapped(each) for each in inputs]
        for node, fake in zip(trace.inputs, fakes):
            self.storages[node.meta["val"].untyped_storage()] = fake.untyped_storage()
        with recording.not_recording():
            results = [recording.twin(n.meta["val"], self.storages) for n in trace.results.values()]
        if recording.is_recording():
            self.nodes[recording.record(block, fakes, results)] = trace
        return dict(zip(trace.results, map(recording.wrapped, results)))


class _Function(torch.autograd.Function):
    """It takes an input once for each gradient that it gets, so these add up in eager's order."""

    @staticmethod
    def forward(context: Any, stand_in: StandIn, *senders: torch.Tensor) -> Any:
        context.stand_in, outputs = stand_in, stand_in.forward()
        pairs = zip(outputs, stand_in.template.outputs)
        context.mark_non_differentiable(*(ours for ours, like in pairs if not like.requires_grad))
        context.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> Any:
        return None, *context.stand_in.backward(gradients)
