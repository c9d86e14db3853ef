"""memopt as a backend of the user's own `torch.compile`."""

from collections.abc import Sequence
from typing import Any

from torch import fx

from .call import user_line
from .fallbacks import reason_not_to_plan
from .graph import Graph
from .manager import Manager
from .options import Options


class CompiledGraph:
    def __init__(self, module: fx.GraphModule, examples: Sequence[Any], options: Options) -> None:
        self.manager = Manager(options)
        self.graph = Graph(module, examples, {}, True, user_line())

    def run(self, *inputs: Any) -> Any:
        if reason := reason_not_to_plan():
            self.manager.ledger.count_eager(reason, user_line())
            return self.graph.plainly(*inputs)
        call = self.manager.begin(None, inputs)
        results = self.manager.run(self.graph, inputs, call)
        self.manager.settle(call)
        return results
