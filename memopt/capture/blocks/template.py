"""The one trace of a block that all its calls share."""

import bisect
import contextlib
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from ... import compat
from ...compat import recording
from ...compat.symbolic import NUMBERS
from ..marks import arrives, mark_gradients
from .find import Block, subgraph


class Inseparable(Exception):
    """A block is tied to its surroundings by more than the values of its inputs and outputs."""


class Trace(NamedTuple):
    """A block's forward or backward, as nodes of its template's graph."""

    inputs: list[fx.Node]
    nodes: list[fx.Node]
    results: dict[int, fx.Node]  # forward's by output, backward's by edge
    ready: dict[fx.Node, list[int]]  # backward's results, by the node after which autograd has them


class Edge(NamedTuple):
    """One of the gradients that autograd adds up for an input."""

    node: Any  # autograd's, which sends it
    slot: int
    input: int


def signature(values: Sequence[Any]) -> Hashable:
    """All that a trace can depend on in its arguments, of which the tensors are functional."""
    identities: dict[int, int] = {}
    homes: dict[torch.UntypedStorage, int] = {}

    def describe(value: Any) -> Any:
        if value is None or isinstance(value, (int, float, *NUMBERS)):
            return type(value), repr(value) if type(value) is float else recording.expression(value)
        if (fake := recording.unwrapped(value)) is None:
            raise Inseparable
        sizes = map(recording.expression, (*fake.shape, *fake.stride(), fake.storage_offset()))
        identity = identities.setdefault(id(value), len(identities))
        home = homes.setdefault(fake.untyped_storage(), len(homes))
        return identity, home, fake.dtype, fake.device, value.requires_grad, *sizes

    return tuple(map(describe, values))


def distinct_tensors(values: Sequence[Any]) -> list[torch.Tensor]:
    return list({id(each): each for each in values if isinstance(each, torch.Tensor)}.values())


class Watch:
    """Tells whether tensors have been written to, even behind autograd's back."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.tensors, self.fakes = tensors, [recording.unwrapped(each) for each in tensors]
        self._flags = self._present_flags()

    def _present_flags(self) -> list[tuple[int, bool]]:
        return [(compat.tensors.version(each), each.requires_grad) for each in self.tensors]

    def changed(self) -> bool:
        same = (recording.unwrapped(x) is fake for x, fake in zip(self.tensors, self.fakes))
        return not all(same) or self._present_flags() != self._flags


class Template:
    """Forward is traced at a block's first call, and backward when its gradients arrive.

    So each is traced in the state that it runs in, and backward for its gradients' true strides.
    """

    def __init__(self, block: Block, values: Sequence[Any]) -> None:
        self.recorder = recording.Recorder()
        self.positions: dict[fx.Node, int | None] = {}  # of the block's node that each comes from
        self.unused: list[fx.Node] = []
        self._backwards: dict[Hashable, Trace] = {}
        self._numbers: list[int] = []  # of the first autograd node after each of the block's nodes
        self._causes_marked = False
        with self.recorder.active():
            inputs, values = self._own(values)
            self._inputs = distinct_tensors(values)
            watch = Watch(self._inputs)
            self.outputs = self._run(block, values)
            fakes = [recording.unwrapped(each) for each in self.outputs]
            if watch.changed() or not self._are_new(fakes):
                raise Inseparable
            results = dict(enumerate(map(recording.node_of, fakes)))
        self._claim(len(block.nodes) - 1)
        self.forward = Trace(inputs, list(self.positions), results, {})
        self._steps, self._edges = self._autograd_graph()
        self.receivers = [edge.input for edge in self._edges]

    def _own(self, values: Sequence[Any]) -> tuple[list[fx.Node], list[Any]]:
        """Placeholders for the distinct tensors, and the values with new leaves in their place."""
        nodes, leaves = [], {}
        for value in values:
            if isinstance(value, NUMBERS):
                self.recorder.placeholder(value)
        storages: recording.Storages = {}
        for tensor in distinct_tensors(values):
            with recording.not_recording():
                fake = recording.twin(recording.unwrapped(tensor), storages)
            nodes.append(self.recorder.placeholder(fake))
            leaves[id(tensor)] = recording.wrapped(fake).requires_grad_(tensor.requires_grad)
        return nodes, [leaves.get(id(value), value) for value in values]

    def _run(self, block: Block, values: Sequence[Any]) -> list[Any]:
        known = dict(zip(block.inputs, values))
        for position, node in enumerate(block.nodes):
            args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)
            function: Any = node.target
            if node.op == "call_method":
                function, args = getattr(args[0], function), args[1:]
            known[node] = subgraph(node) if node.op == "get_attr" else function(*args, **kwargs)
            self._claim(position)
            self._numbers.append(compat.autograd.nodes_made())
        # A dead random op still moves the generator on.
        dead = compat.tensors.leaves([known[node] for node in block.nodes if not node.users])
        for tensor in distinct_tensors(dead):
            self.unused.append(recording.node_of(recording.unwrapped(tensor.detach())))
        return [known[node] for node in block.outputs]

    def _claim(self, position: int | None) -> None:
        """Put the newest nodes down to this one of the block's."""
        new = []
        for node in reversed(self.recorder.graph.nodes):
            if node in self.positions:
                break
            new.append(node)
        self.positions.update(dict.fromkeys(reversed(new), position))

    def _are_new(self, fakes: Sequence[Any]) -> bool:
        """Whether the outputs are plain tensors, no views, and share memory with nothing."""
        if any(fake is None for fake in fakes):
            return False
        given = {recording.unwrapped(each).untyped_storage() for each in self._inputs}
        apart = len({fake.untyped_storage() for fake in fakes} - given) == len(fakes)
        return apart and all(compat.tensors.view_base(each) is each for each in self.outputs)

    def _autograd_graph(self) -> tuple[list[Any], list[Edge]]:
        """Its nodes, and its edges to the inputs, both in the order that backward takes them."""
        leaves = {id(tensor): index for index, tensor in enumerate(self._inputs)}
        pending: list[Any] = [each.grad_fn for each in self.outputs if each.requires_grad]
        seen, edges = set(), []
        while pending:
            if (node := pending.pop()) is None:
                raise Inseparable  # an output is a new leaf
            if node in seen:
                continue
            seen.add(node)
            for slot, (source, _) in enumerate(node.next_functions):
                if hasattr(source, "variable"):
                    if id(source.variable) not in leaves:
                        raise Inseparable
                    edges.append(Edge(node, slot, leaves[id(source.variable)]))
                elif source is not None:
                    pending.append(source)
        if any(map(compat.aot.has_unseen_backward, seen)):
            raise Inseparable  # its backward may do anything
        number = compat.autograd.node_number
        edges.sort(key=lambda edge: (-number(edge.node), edge.slot))
        return sorted(seen, key=number, reverse=True), edges

    def backward(self, gradients: Sequence[Any], arrivals: Sequence[int], causes: bool) -> Trace:
        """`arrivals` are the outputs to mark, and `causes` says whether to mark those too."""
        key = signature(gradients), tuple(arrivals)
        if causes and not self._causes_marked:  # which holds for a whole graph, or not at all
            self._causes_marked = True
            mark_gradients(self.outputs * 2)
            for output in self.outputs:
                recording.take_tensor_hooks(output)
        if key not in self._backwards:
            with self.recorder.active():
                self._backwards[key] = self._trace_backward(gradients, arrivals)
        return self._backwards[key]

    def _trace_backward(self, gradients: Sequence[Any], arrivals: Sequence[int]) -> Trace:
        inputs, gradients = self._own(gradients)
        self._claim(None)
        start, trace = len(self.positions), Trace(inputs, [], {}, {})
        pairs = [pair for pair in zip(self.outputs, gradients) if pair[1] is not None]
        outputs, tangents = zip(*pairs)
        watch = Watch([*self._inputs, *self.outputs, *tangents])
        with self._hooked(trace, arrivals):
            leaves = [each for each in self._inputs if each.requires_grad]
            torch.autograd.grad(outputs, leaves, tangents, retain_graph=True, allow_unused=True)
        if watch.changed():  # by a custom Function
            raise Inseparable
        self._claim(None)
        trace.nodes.extend(list(self.positions)[start - 1 :])  # a result may be ready at once
        return trace

    @contextlib.contextmanager
    def _hooked(self, trace: Trace, arrivals: Sequence[int]) -> Iterator[None]:
        def after(node: Any, made: Sequence[Any], given: Sequence[Any]) -> tuple[Any, ...]:
            """Take out what goes to the inputs: the whole graph's autograd adds that up."""
            rest, ready = list(made), []
            for index, edge in enumerate(self._edges):
                if edge.node is node and made[edge.slot] is not None:
                    if (fake := recording.unwrapped(made[edge.slot])) is None:
                        raise Inseparable
                    trace.results[index], rest[edge.slot] = recording.node_of(fake), None
                    ready.append(index)
            self._claim(bisect.bisect(self._numbers, compat.autograd.node_number(node)))
            trace.ready.setdefault(next(reversed(self.positions)), []).extend(ready)
            return tuple(rest)

        with contextlib.ExitStack() as stack:
            for at in arrivals:
                mark = functools.partial(arrives, output=at)
                stack.enter_context(self.outputs[at].register_hook(mark))
            for node in self._steps:
                stack.enter_context(node.register_prehook(lambda _: self._claim(None)))
                stack.enter_context(node.register_hook(functools.partial(after, node)))
            yield
