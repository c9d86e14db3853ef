"""Replace each stand-in in a joint graph by a copy of its template."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ... import compat
from ...compat import recording
from ...compat.symbolic import NUMBERS
from .stand_in import StandIn
from .template import Trace

# What a node inherits from Dynamo's, as AOTAutograd has it: its name for each, and Dynamo's.
_INHERITED = "nn_module_stack source_fn_stack stack_trace custom recompute ac_graph_id"
_FORWARD_META = {name: name for name in _INHERITED.split()}
_BACKWARD_META = {
    "fwd_nn_module_stack": "nn_module_stack",
    "fwd_source_fn_stack": "source_fn_stack",
    "stack_trace": "stack_trace",
    "custom": "custom",
}


def size(formula: str) -> int:
    """A template's symbolic size. It reads no tensor, so one node serves all blocks."""
    raise NotImplementedError("its value is read from its node's meta")


def splice(exported: compat.aot.Exported, stand_ins: Sequence[StandIn]) -> compat.aot.Exported:
    module, splicer = exported.module, _Splicer(exported.module)
    for stand_in in stand_ins:
        splicer.expand(stand_in)
    end: Any = module.graph.output_node()
    end.args = ([*end.args[0], *splicer.unused],)
    module.graph.eliminate_dead_code()
    module.recompile()

    def final(node: fx.Node) -> fx.Node:
        while node in splicer.replaced:  # a block may hand on the gradient of another
            node = splicer.replaced[node]
        return node

    return exported._replace(
        outputs={index: final(node) for index, node in exported.outputs.items()},
        gradients={index: final(node) for index, node in exported.gradients.items()},
        updates={index: (final(new), t) for index, (new, t) in exported.updates.items()},
    )


class _Splicer:
    def __init__(self, module: fx.GraphModule) -> None:
        self.module, self.graph = module, module.graph
        self.replaced: dict[fx.Node, fx.Node] = {}
        self.unused: list[fx.Node] = []
        self.sizes: dict[Any, fx.Node] = {}
        inputs = self.graph.find_nodes(op="placeholder")
        self.last_input = inputs[-1]
        # A graph without a backward has no tags.
        self.forward_tag = {k: v for k, v in inputs[0].meta.items() if k == "partitioner_tag"}

    def expand(self, stand_in: StandIn) -> None:
        self.stand_in = stand_in
        self.copies: dict[fx.Node, fx.Node] = {}
        for node, trace in stand_in.nodes.items():
            self.backward = trace is not stand_in.template.forward
            self.copies.update(zip(trace.inputs, node.args))  # type: ignore[arg-type]
            with self.graph.inserting_before(node):
                self.replace(node, trace)
            self.graph.erase_node(node)
        self.unused += [self.copies[node] for node in stand_in.template.unused]

    def replace(self, node: fx.Node, trace: Trace) -> None:
        keys = list(trace.results)
        items = {keys[user.args[1]]: user for user in node.users}  # type: ignore[index]
        sums = self.sums_after(node) if self.backward else {}
        for each in trace.nodes:
            if each.op != "placeholder" and not _is_size(each):
                self.copy(each)
            for key in trace.ready.get(each, ()):
                if (total := sums.get(items.get(key))) is not None:
                    node.prepend(total)  # as early as autograd adds it
        for key, item in items.items():
            self.replaced[item] = self.copy(trace.results[key])
            item.replace_all_uses_with(self.replaced[item])
            self.graph.erase_node(item)

    def sums_after(self, node: fx.Node) -> dict[fx.Node | None, fx.Node]:
        """Where autograd adds one of a stand-in's gradients to an earlier one: by that gradient."""
        order = {item: index for index, item in enumerate(node.users)}
        sums: dict[fx.Node | None, fx.Node] = {}
        following, last = node.next, -1
        while following in order or _is_size(following):
            following = following.next
        while following.target is torch.ops.aten.add.Tensor:
            earlier, item = (order.get(each, -1) for each in following.args)  # type: ignore[arg-type]
            if item <= max(earlier, last):
                break
            sums[following.args[1]] = following  # type: ignore[index]
            following, last = following.next, item
        return sums

    def copy(self, node: fx.Node) -> fx.Node:
        if _is_size(node):
            return self.size(node.meta["val"])
        if node not in self.copies:
            args, kwargs = fx.map_arg((node.args, node.kwargs), self.copy)
            target = self.constant(node) if node.op == "get_attr" else node.target
            if target is torch.ops.memopt.arrives.default:
                args = (args[0], self.stand_in.arrivals[args[1]])  # type: ignore[index]
            self.copies[node] = self.graph.create_node(node.op, target, args, kwargs)
            self.copies[node].meta = self.meta(node)
        return self.copies[node]

    def meta(self, node: fx.Node) -> dict[str, Any]:
        meta = {"partitioner_tag": "is_backward"} if self.backward else dict(self.forward_tag)
        if (position := self.stand_in.template.positions[node]) is not None:
            source = self.stand_in.block.nodes[position].meta
            names = _BACKWARD_META if self.backward else _FORWARD_META
            meta |= {ours: source[theirs] for ours, theirs in names.items() if theirs in source}
        if node.target is operator.getitem:
            meta["val"] = self.copies[node.all_input_nodes[0]].meta["val"][node.args[1]]
        elif "val" in node.meta:
            meta["val"] = self.value(node.meta["val"])
        return meta

    def value(self, like: Any) -> Any:
        if isinstance(like, tuple | list):
            return type(like)(map(self.value, like))
        return recording.twin(like, self.stand_in.storages) if compat.fake.is_fake(like) else like

    def size(self, value: Any) -> fx.Node:
        if (key := (type(value), recording.expression(value))) not in self.sizes:
            with self.graph.inserting_after(self.last_input):
                self.sizes[key] = self.graph.call_function(size, (str(value),))
            self.sizes[key].meta = {"val": value, **self.forward_tag}
        return self.sizes[key]

    def constant(self, node: fx.Node) -> str:
        names = (f"_block_constant{number}" for number in itertools.count())
        name = next(each for each in names if not hasattr(self.module, each))
        value = getattr(self.stand_in.template.recorder.constants, str(node.target))
        self.module.register_buffer(name, value)
        return name


def _is_size(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), NUMBERS)
