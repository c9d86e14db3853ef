"""Run one of Dynamo's graphs with stand-ins for its repeated blocks."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx

from ... import compat
from ...compat import recording
from ...errors import Unsupported
from .find import Block, repeated_blocks
from .splice import splice
from .stand_in import StandIn
from .template import Inseparable, Template, signature


class BlockInterpreter(fx.Interpreter):
    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__(graph)
        self._blocks = repeated_blocks(graph.graph)
        self._refused: set[Hashable] = set()
        self._forget()

    def _forget(self) -> None:
        self._templates: dict[Hashable, Template] = {}
        self._stand_ins: list[StandIn] = []
        self._ahead: dict[fx.Node, Any] = {}  # the values of the rest of the present block

    def export(
        self, function: Callable[..., Any], examples: Sequence[Any], symbolic: bool
    ) -> compat.aot.Exported:
        """`export_joint`, for a function that runs this interpreter and marks its gradients."""

        def with_stand_ins(*inputs: Any) -> Any:
            self._forget()
            outputs = function(*inputs)
            numbers = {id(output): number for number, output in enumerate(outputs)}
            for stand_in in self._stand_ins:
                if not stand_in.watch.changed():
                    stand_in.take_marks(numbers)
                elif recording.is_recording():
                    raise Inseparable
                else:  # backward may read what was written: leave the block whole in the next run
                    self._blocks[stand_in.block.nodes[0]].remove(stand_in.block)
            return outputs

        try:
            exported = compat.aot.export_joint(with_stand_ins, examples, symbolic)
            return splice(exported, self._stand_ins) if self._stand_ins else exported
        except (Inseparable, Unsupported):
            if not self._stand_ins:
                raise
        finally:
            self._blocks = {}
            self._forget()
        return compat.aot.export_joint(function, examples, symbolic)

    def run_node(self, node: fx.Node) -> Any:
        for block in self._blocks.get(node, ()):
            if node not in self._ahead:
                self._stand_in_for(block)
        return self._ahead.pop(node) if node in self._ahead else super().run_node(node)

    def _stand_in_for(self, block: Block) -> None:
        if recording.is_recording() and torch.is_autocast_cache_enabled():
            return  # blocks could share the cast of a weight
        values, key = [self.env[node] for node in block.inputs], None
        try:
            if (key := (block.kind, signature(values))) in self._refused:
                return
            if key not in self._templates:
                self._templates[key] = Template(block, values)
        except Exception:  # mostly `Inseparable`; if the model is at fault, it will fail again
            self._refused.add(key)
            return
        self._stand_ins.append(stand_in := StandIn(block, self._templates[key], values))
        self._ahead = dict.fromkeys(block.nodes) | dict(zip(block.outputs, stand_in.outputs))
