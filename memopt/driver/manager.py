"""One optimized model: its options, its graphs and their plans, and what happens in each call."""

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn

from .. import compat
from ..errors import BudgetError
from ..plan.budget import Budget
from . import share_keys
from .call import Call, Line, Planned, current, making, user_line
from .division import Division
from .frames import Frames
from .gaps import Gaps
from .ledger import Ledger, Status
from .options import Options
from .planned import PlannedGraph
from .segment import Segment


def _enter(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _backend(graph: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    call, code, broken = current(), compat.dynamo.traced_code(), compat.dynamo.graph_break(graph)
    assert call.module is not None
    paths = {id(module): path for path, module in call.module.named_modules()}
    call.manager.forwards.update({type(each): type(each).forward for each in call.module.modules()})
    call.whole = code is call.manager.frames.entry and broken is None
    foreign = code.co_filename.startswith(compat.callers.LIBRARIES)
    where = user_line() if foreign else (code.co_filename, code.co_firstlineno)
    segment = Segment(graph, examples, paths, call.whole, where)

    def run(*inputs: torch.Tensor) -> Any:
        call = current()
        if broken is not None:
            call.breaks.append(broken)
        return call.manager.run(segment, inputs, call)

    return run


class Manager:
    def __init__(self, options: Options, measure: bool = True) -> None:
        self.options, self.measure = options, measure
        self.budget = Budget.parse(options.budget)
        self.ledger, self.gaps, self.division = Ledger(), Gaps(), Division(self.budget)
        self.frames = Frames(_enter.__code__.replace())  # Dynamo caches by code object
        weakref.finalize(self, compat.dynamo.forget_variants, self.frames.entry).atexit = False
        self.graphs: dict[Segment, PlannedGraph] = {}
        self.forwards: dict[type[nn.Module], Callable[..., Any]] = {}  # as they were traced
        self._keys: dict[str, str] = {}
        self._keys_seen = -1
        self._called = False

    @functools.cached_property
    def compiled(self) -> Callable[..., Any]:
        scope = {"__name__": __name__, "__builtins__": __builtins__}
        entry = types.FunctionType(self.frames.entry, scope)
        return compat.dynamo.compile_scoped(entry, _backend, lambda: current().manager.frames)

    def status(self) -> Status:
        plans = [plan for graph in list(self.graphs.values()) for plan in graph.plans]
        return Status(self.ledger.planned_calls, dict(self.ledger.eager_calls), plans)

    def call(self, module: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        reason = reason_not_to_plan() or _reason_in(kwargs)
        if not self._called:
            reason = reason or ("lazy modules get their shapes" if is_lazy(module) else None)
            self._called = True
        if reason:
            self.ledger.count_eager(reason, user_line())
            return function(*args, **kwargs)
        call = Call(self, module, (args, kwargs))
        result = self._make(call, function, args, kwargs)
        self.settle(call)
        return result

    def rehearse(
        self, module: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> Call:
        """Capture and plan a call. It runs, saving nothing, only as far as graph breaks require."""
        call = Call(self, module, (args, kwargs), rehearsal=True)
        try:
            with contextlib.suppress(Planned):
                self._make(call, function, args, kwargs)
        finally:
            with torch.no_grad():
                while call.undo:
                    tensor, before = call.undo.pop()
                    tensor.copy_(before)
                for weight, before in call.weights or ():
                    if not weight.cpu().equal(before):
                        weight.copy_(before)
        return call

    def _make(self, call: Call, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._follow_share_keys(call.module)
        self._follow_patches()
        compiled, first_node = self.compiled, compat.autograd.nodes_made()
        with making(call):
            result = compiled(function, *args, **kwargs)
        if not call.whole:
            unplanned = self.gaps.note(call, result, first_node)
            call.last_nodes.clear()
            if call.graphs:
                self.division.peaks(call.graphs, unplanned, call.handed_on)
        return result

    def _follow_share_keys(self, module: nn.Module | None) -> None:
        if self._keys_seen != share_keys.changes:
            self._keys_seen, keys = share_keys.changes, share_keys.by_path(module)
            if keys != self._keys and self.options.sharing == "module_type":
                self.graphs, self.division = {}, Division(self.budget)
            self._keys = keys

    def _follow_patches(self) -> None:
        """Dynamo's guards do not notice that a class has been given another `forward`."""
        if any(kind.forward is not traced for kind, traced in list(self.forwards.items())):
            for code in {self.frames.entry, *(code for code, _ in self.frames.calls_traced)}:
                compat.dynamo.forget_variants(code)
            self.frames, self.forwards, self.graphs = Frames(self.frames.entry), {}, {}

    def settle(self, call: Call) -> None:
        """Count a finished call, and warn of what went less well than asked."""
        if call.graphs:
            self.ledger.count_planned()
            if (error := self.shortfall(call.graphs)) is not None:
                self.ledger.warn_once("budget", f"{error} This call used that plan.", user_line())
        for reason, where in call.eager.items():
            self.ledger.count_eager(reason, where)

    def planned(self, segment: Segment) -> PlannedGraph | None:
        if segment not in self.graphs and (program := segment.program) is not None:
            report = functools.partial(_count_if_alive, weakref.proxy(self.ledger), segment.where)
            graph = PlannedGraph(segment, program, self.options, self._keys, report, self.measure)
            self.graphs.setdefault(segment, graph)
        return self.graphs.get(segment)

    def run(self, segment: Segment, inputs: Sequence[torch.Tensor], call: Call) -> Any:
        call.whole = segment.whole
        if call.rehearsal and not segment.whole:
            for each in filter(compat.tensors.is_plain, inputs):
                each.data_ptr()  # a hollow example raises here, and not in the middle of a plan
        reason = None if segment.whole else reason_not_to_plan()
        reason = reason or segment.reason_in(inputs)
        graph = None if reason else self.planned(segment)
        if graph is None:
            if segment.fault:
                self.ledger.warn_eager(str(segment.obstacle), segment.where, segment.fault)
            call.eager[reason or str(segment.obstacle)] = segment.where
            if call.rehearsal and segment.whole:
                raise Planned
            return segment.graph(*inputs)
        call.graphs.append(graph)
        if segment.whole:
            if call.rehearsal:
                raise Planned
            return segment.results(inputs, graph(inputs))
        if call.rehearsal:
            changed = [inputs[i] for i in (*graph.executable.mutated, *segment.joint.updates)]
            call.undo += [(x, x.clone()) for x in changed if x.grad_fn is None]
        call.last_nodes += [x.grad_fn for x in inputs if x.grad_fn is not None]
        call.handed_on = max(call.handed_on, sum(each.nbytes() for each in call.results))
        nodes = compat.autograd.nodes_made()
        outputs = graph(inputs, save=not call.rehearsal)
        results = segment.results(inputs, outputs)
        call.own_nodes += compat.autograd.nodes_made() - nodes
        if not graph.program.tangents:  # else its plan counts them as saved
            call.results.update(output.untyped_storage() for output in outputs)
        return results

    def peaks(self, graphs: Sequence[PlannedGraph]) -> tuple[int, int]:
        """The planned and the eager peak of a call that runs these graphs. Divides the budget."""
        return self.division.peaks(graphs)

    def shortfall(self, graphs: Sequence[PlannedGraph]) -> BudgetError | None:
        peak, eager = self.peaks(graphs)
        if (limit := self.budget.limit(eager)) is None or peak <= limit:
            return None
        largest = max((graph.plan for graph in graphs), key=lambda plan: plan.peak_bytes)
        return BudgetError(limit, peak, largest.culprit)


def is_lazy(module: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers())))


def reason_not_to_plan() -> str | None:
    """What in the caller's context rules a plan out, if anything."""
    if torch.is_grad_enabled() and compat.autograd.saved_tensor_hooks_active():
        return "saved-tensor hooks (an outer checkpoint or save_on_cpu) manage this call's memory"
    return compat.callers.reason_not_to_trace()


def _reason_in(kwargs: Mapping[str, Any]) -> str | None:
    """Hugging Face's caches come under several keywords, so they are known by a method."""
    if not torch.is_grad_enabled() and any(hasattr(x, "get_seq_length") for x in kwargs.values()):
        return "decoding with a key-value cache has new shapes at every token"
    return None


def _count_if_alive(ledger: Ledger, where: Line, reason: str) -> None:
    with contextlib.suppress(ReferenceError):
        ledger.count_eager(reason, where)
