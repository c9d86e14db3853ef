"""One optimized model: its options, and what happens in each of its calls."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from .. import compat
from ..capture.sizes import Given
from ..ir import Values
from ..plan.budget import Budget
from ..plan.machine import Machine
from ..plan.step import Policy
from ..runtime.probe import machine_in_hand
from . import fallbacks, share_keys
from .call import Call, EndOfRehearsal, Line, making, user_line
from .coverage import MODEL, Visit, bytes_in
from .gaps import Gaps
from .glue import Glue
from .graph import Graph, Programs
from .ledger import Ledger, Status
from .options import Options
from .planned import Site, Steps
from .runner import Runner
from .tracer import Tracer
from .variants import Variants


class Manager:
    def __init__(self, options: Options, may_run: bool = True) -> None:
        """Unless planning `may_run` library calls, their workspaces are estimated."""
        self.options, self.may_run = options, may_run
        self.ledger, self.gaps, self.glue, self.tracer = Ledger(), Gaps(), Glue(), Tracer()
        self.path = MODEL
        self._parts: dict[str, Manager] = {}
        self._machines: dict[torch.device, Machine] = {}
        self._keys: dict[str, str] = {}
        self._keys_seen = -1
        self._called, self._numbers = False, itertools.count()
        self._forget_plans()

    def _forget_plans(self) -> None:
        self.variants: dict[Graph, Variants] = {}
        self.steps = Steps(Budget.parse(self.options.budget))

    def status(self) -> Status:
        ledger, managers = self.ledger, (self, *self._parts.values())
        plans = [plan for manager in managers for plan in manager.steps.plans()]
        return Status(
            ledger.planned_calls, dict(ledger.eager_calls), plans, ledger.coverage.share()
        )

    def of_part(self, path: str) -> "Manager":
        """For a submodule that is called by itself. It has its own plans, and is counted here."""
        if path not in self._parts:
            part = Manager(self.options, self.may_run)
            part.path, part.ledger, part._machines = path, self.ledger, self._machines
            self._parts.setdefault(path, part)
        return self._parts[path]

    def call(self, module: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        reason = fallbacks.reason_not_to_plan() or fallbacks.reason_in(kwargs)
        if not self._called:
            self._called, lazy = True, fallbacks.is_lazy(module)
            reason = reason or ("lazy modules get their shapes" if lazy else None)
        if reason:
            self.ledger.count_eager(reason, user_line())
            with making(None):
                result = function(*args, **kwargs)
            if reason != fallbacks.DECODING:  # the prompt sets the peak
                self.ledger.coverage.add(self.path, Visit(0, bytes_in(result)))
            return result
        call = self.begin(module, (args, kwargs))
        result = self.make(call, function, args, kwargs)
        self.settle(call)
        return result

    def begin(self, module: nn.Module | None, arguments: Any) -> Call:
        """A new call, after forgetting what no longer holds."""
        if self._keys_seen != share_keys.changes:
            self._keys_seen, keys = share_keys.changes, share_keys.by_path(module)
            if keys != self._keys and self.options.sharing == "module_type":
                self._forget_plans()
            self._keys = keys
        if self.tracer.forget_if_patched():
            self._forget_plans()
        return Call(self.run, self.tracer.frames, self.glue, next(self._numbers), module, arguments)

    def make(self, call: Call, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run the call, and plan its step now that all its graphs are known."""
        first_node = compat.autograd.nodes_made()
        result = self.tracer.run(call, function, args, kwargs)
        if not call.whole:
            made_nodes = self.gaps.measure(call, result, first_node)
            call.last_nodes.clear()
            if call.sites:
                step = self.steps.planned(call.sites, call.saved_between, call.handed_on).plan
                self.glue.saw_step(call.mode, step.peak_bytes)
            self.gaps.note(call, made_nodes, self._visit(call).planned_bytes)
        return result

    def settle(self, call: Call) -> None:
        """Count a finished call, and warn of what went less well than asked."""
        self.ledger.coverage.add(self.path, self._visit(call))
        if call.sites:
            self.ledger.count_planned()
            if (error := self.steps.shortfall(call.sites)) is not None:
                shapes = ", ".join(dict.fromkeys(str(tuple(each)) for each in call.shapes[:4]))
                message = f"{error} This call, with inputs of shape {shapes}, used that plan."
                self.ledger.warn_once("budget", message, user_line())
        for reason, where in call.eager.items():
            self.ledger.count_eager(reason, where)

    def _visit(self, call: Call) -> Visit:
        unplanned = call.saved_between or (call.unplanned_bytes if call.eager else 0)
        if not call.sites:
            return Visit(0, unplanned)
        step, _, plan, _ = self.steps.planned(call.sites)
        planned = plan.eager_peak_bytes - step.unplanned_bytes
        growths = (
            site.runner.eager_growth(site.pattern, site.accumulates, sizes)
            for site, sizes in zip(call.sites, call.sizes)
            if unplanned and site.runner.program.symbolic  # its plan was made at other sizes
        )
        return Visit(max(1, int(planned * max(growths, default=1))), unplanned)

    def _new_runner(self, graph: Graph, programs: Programs) -> Runner:
        options, device = self.options, programs.ours.device
        if device not in self._machines:
            triton, offload = options.uses_triton(device), bool(options.host_bytes)
            self._machines[device] = machine_in_hand(device, triton, self.may_run, offload)
        policy = Policy(options.sharing, self._keys, options.inplace, options.host_bytes)
        report = functools.partial(_count_if_alive, weakref.proxy(self.ledger), graph.where)
        return Runner(graph, programs, policy, self._machines[device], report)

    def _runner(self, graph: Graph, values: Values, call: Call) -> Runner | str:
        """Or why there is none."""
        if graph not in self.variants:
            self.variants.setdefault(graph, Variants(graph))

        def serves(runner: Runner) -> bool:
            return self.steps.serves(call.next_site(runner), values)

        return self.variants[graph].runner(values, call, serves, self._new_runner)

    def run(self, graph: Graph, inputs: Sequence[Any], call: Call) -> Any:
        """One graph of a call: planned, or else eagerly and counted."""
        call.whole, given = graph.whole, graph.sizes.split(inputs)
        if call.rehearsal and not graph.whole:
            for each in filter(compat.tensors.is_plain, given.tensors):
                each.data_ptr()  # a hollow example raises here, and not in the middle of a plan
        reason = None
        if not call.faking:
            reason = None if graph.whole else fallbacks.reason_not_to_plan()
            reason = reason or graph.reason_in(given.tensors)
        found = reason or graph.obstacle or self._runner(graph, given.values, call)
        if isinstance(found, str):
            if graph.fault:
                self.ledger.warn_eager(str(graph.obstacle), graph.where, graph.fault)
            site, call.eager[found] = None, graph.where
        else:
            site = call.reaches(found, given.values)
        if call.rehearsal and graph.whole:
            raise EndOfRehearsal
        if site is None:
            with (call.faking or contextlib.nullcontext)():
                results = graph.module(*inputs)
            call.unplanned_bytes += bytes_in(results)
            return results
        run = self._run_planned if graph.whole else self._run_part
        return run(site, given, call)

    def _run_planned(self, site: Site, given: Given, call: Call) -> Any:
        runner = site.runner
        if call.faking:
            with call.faking():
                return runner.graph.eagerly(given)
        executable = site.compiled(self.steps.plan_for(site))
        if call.rehearsal:
            changed = [given.tensors[i] for i in (*executable.mutated, *runner.graph.joint.updates)]
            call.undo += [(x, x.clone()) for x in changed if x.grad_fn is None]
        return runner.run(executable, given, save=not call.rehearsal)

    def _run_part(self, site: Site, given: Given, call: Call) -> Any:
        """Run it, and note what `Gaps` needs to tell its work from that between the graphs."""
        call.last_nodes += [x.grad_fn for x in given.tensors if x.grad_fn is not None]
        call.handed_on = max(call.handed_on, sum(each.nbytes() for each in call.results))
        first = compat.autograd.nodes_made()
        results = self._run_planned(site, given, call)
        call.own_nodes.append(range(first, compat.autograd.nodes_made()))
        if not site.runner.program.tangents:  # else its plan counts them as saved
            made = {each.untyped_storage() for each in results if isinstance(each, torch.Tensor)}
            call.results.update(made - {each.untyped_storage() for each in given.tensors})
        return results


def _count_if_alive(ledger: Ledger, where: Line, reason: str) -> None:
    with contextlib.suppress(ReferenceError):
        ledger.count_eager(reason, where)
