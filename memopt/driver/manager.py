"""One optimized model: its options, and what happens in each of its calls."""

import contextlib
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from .. import compat
from ..capture.sizes import Given
from ..errors import BudgetError
from ..plan.budget import Budget
from ..plan.machine import Machine
from ..plan.step import Policy
from ..plan.streaming import streamed
from ..runtime import arena
from ..runtime.executable import Executable
from ..runtime.probe import machine_in_hand
from . import fallbacks, share_keys
from .call import Call, EndOfRehearsal, Line, making, user_line
from .cap import Cap
from .coverage import MODEL, Visit, bytes_in
from .gaps import Gaps
from .glue import Glue
from .graph import Graph, Programs
from .ledger import Ledger, Status
from .options import Options
from .placement import placement
from .planned import Site, Steps
from .runner import Runner
from .tracer import Tracer
from .variants import Variants


class Manager:
    def __init__(self, options: Options, may_run: bool = True, cap: Cap | None = None) -> None:
        """Unless planning `may_run` library calls, their workspaces are estimated."""
        self.options, self.may_run, self.cap = options, may_run, cap
        self.ledger, self.gaps, self.glue, self.tracer = Ledger(), Gaps(), Glue(), Tracer()
        self.path = MODEL
        self._parts: dict[str, Manager] = {}
        self._machines: dict[torch.device, Machine] = {}
        self._keys: dict[str, str] = {}
        self._keys_seen = -1
        self._found_gradients = self._started_sums = False  # the last call; the last without any
        self._gathered: int | None = None
        self._called, self._numbers = False, itertools.count()
        self._forget_plans()

    def _forget_plans(self) -> None:
        self.variants: dict[Graph, Variants] = {}
        self._forget_steps()

    def _forget_steps(self) -> None:
        self._epoch = self.cap and self.cap.epoch
        self.steps = Steps(self.cap.budget() if self.cap else Budget.parse(self.options.budget))

    def status(self) -> Status:
        ledger, managers = self.ledger, (self, *self._parts.values())
        plans = [plan for manager in managers for plan in manager.steps.plans()]
        latest = next(filter(None, (manager.steps.latest for manager in managers)), None)
        step = latest and (latest.plan, latest.machine)
        where = placement(self.cap, step) if self.cap else None
        counts = ledger.planned_calls, dict(ledger.eager_calls)
        return Status(*counts, plans, ledger.coverage.share(), placement=where)

    def find_cap(self, model: nn.Module) -> None:
        """A model that was loaded or copied has only its options."""
        if self.cap is None and self.options.memory is not None:
            self.cap = Cap(model, self.options.memory, next(model.parameters()).device)

    def capped(self) -> contextlib.AbstractContextManager[None]:
        return self.cap.calling() if self.cap else contextlib.nullcontext()

    def of_part(self, path: str) -> "Manager":
        """For a submodule that is called by itself. It has its own plans, and is counted here."""
        if path not in self._parts:
            part = Manager(self.options, self.may_run, self.cap)
            part.path, part.ledger, part._machines = path, self.ledger, self._machines
            self._parts.setdefault(path, part)
        return self._parts[path]

    def call(self, module: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self.capped():
            return self._call(module, function, args, kwargs)

    def _call(self, module: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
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
        if self.tracer.forget_if_patched() or (self.cap and self.cap.epoch != self._epoch):
            self._forget_plans()
        call = Call(self.run, self.tracer.frames, self.glue, next(self._numbers), module, arguments)
        call.minds_gradients, call.capped = self.steps.budget.has_limit, self.cap is not None
        call.follows_sums = self._found_gradients
        return call

    def make(self, call: Call, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run the call, and plan its step now that all its graphs are known."""
        first_node = compat.autograd.nodes_made()
        result = self.tracer.run(call, function, args, kwargs)
        if not call.whole:
            made_nodes = self.gaps.measure(call, result, first_node)
            call.last_nodes.clear()
            if call.sites:
                between = call.saved_between + self._gathered_bytes(call)
                step = self.steps.planned(call.sites, between, call.handed_on).plan
                self.glue.saw_step(call.mode, step.peak_bytes)
            self.gaps.note(call, made_nodes, self._visit(call).planned_bytes)
        return result

    def _gathered_bytes(self, call: Call) -> int:
        if self._gathered is None and call.module is not None:
            self._gathered = compat.fsdp.gathered_bytes(call.module)
        return self._gathered or 0

    def settle(self, call: Call) -> None:
        """Count a finished call, and warn of what went less well than asked."""
        self.ledger.coverage.add(self.path, self._visit(call))
        if call.sites:
            self.ledger.count_planned()
            error = self.steps.shortfall(call.sites)
            if error is not None and self.cap is not None:
                self._outgrow(self.cap, error)
            elif error is not None:
                shapes = ", ".join(dict.fromkeys(str(tuple(each)) for each in call.shapes[:4]))
                message = f"{error} This call, with inputs of shape {shapes}, used that plan."
                self.ledger.warn_once("budget", message, user_line())
        for reason, where in call.eager.items():
            self.ledger.count_eager(reason, where)

    def _outgrow(self, cap: Cap, error: BudgetError) -> None:
        """No plan fits beside the weights. So they must stream, unless they do already."""
        if cap.streams:
            raise cap.too_small(error.minimum_bytes, error.args[2])
        cap.start_streaming()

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

    def _new_runner(self, given: Given, graph: Graph, programs: Programs) -> Runner:
        options, device, cap = self.options, programs.ours.device, self.cap
        policy = Policy(options.sharing, self._keys, options.inplace, options.host_bytes)
        if cap and cap.streams:
            host_bytes = options.host_bytes or cap.host_room()
            policy = policy._replace(
                host_bytes=host_bytes, cap=cap.nbytes, lookahead=cap.shares.lookahead
            )
            ours = streamed(programs.ours, cap.streamed_among(given.tensors), policy.lookahead)
            programs = programs._replace(ours=ours)
        elif cap and not options.host_bytes:
            policy = policy._replace(host_bytes=cap.host_room(), cap=cap.nbytes)
        if device not in self._machines:
            triton, offload = options.uses_triton(device), bool(options.host_bytes or cap)
            machine = machine_in_hand(device, triton, self.may_run, offload)
            # A cap may stop the allocator from splitting its blocks.
            self._machines[device] = dataclasses.replace(machine, lends=False) if cap else machine
        report = functools.partial(_count_if_alive, weakref.proxy(self.ledger), graph.where)
        return Runner(graph, programs, policy, self._machines[device], report, cap)

    def _runner(self, graph: Graph, given: Given, call: Call) -> Runner | str:
        """Or why there is none."""
        if graph not in self.variants:
            self.variants.setdefault(graph, Variants(graph))

        def serves(runner: Runner) -> bool:
            return self.steps.serves(call.next_site(runner, given.tensors), given.values)

        make = functools.partial(self._new_runner, given)
        found = self.variants[graph].runner(given.values, call, serves, make)
        if isinstance(found, str) or not (self.cap and graph.whole):
            return found
        self.cap.leave_room_for_a_loss(found.loss_bytes(given.values))
        if self.cap.epoch != self._epoch:
            self._forget_steps()
            return self._runner(graph, given, call)
        if (error := self.steps.shortfall([call.next_site(found, given.tensors)])) is None:
            return found
        del self.variants[graph]  # or its plan would serve the next, smaller batch
        self._outgrow(self.cap, error)
        self._forget_plans()
        return self._runner(graph, given, call)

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
        found = reason or graph.obstacle or self._runner(graph, given, call)
        if isinstance(found, str):
            if graph.fault:
                self.ledger.warn_eager(str(graph.obstacle), graph.where, graph.fault)
            site, call.eager[found] = None, graph.where
        else:
            site = call.reaches(found, given)
        if call.rehearsal and graph.whole:
            raise EndOfRehearsal
        if site is None:
            with (call.faking or contextlib.nullcontext)():
                results = graph.plainly(*inputs)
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
        if self.cap and self.steps.latest:
            self.cap.clear_the_way(needed := self._needed(site, executable, given), call.forwards)
            self.cap.expect(needed, executable.plan)
        changed = [given.tensors[i] for i in (*executable.mutated, *runner.graph.joint.updates)]
        if call.rehearsal:
            call.undo += [(x, x.clone()) for x in changed if x.grad_fn is None]
        elif call.forwards:
            weights = {x.untyped_storage() for x in changed if isinstance(x, nn.Parameter)}
            for earlier in call.forwards if weights else ():
                earlier.keep_old_values(weights)
        if call.minds_gradients and not call.rehearsal:
            self._note_gradients(site, given)
        return runner.run(executable, given, None if call.rehearsal else call.forwards)

    def _note_gradients(self, site: Site, given: Given) -> None:
        """Once gradients accumulate, one plan serves all micro-batches, and one arena."""
        if site.runner.graph.whole and site.runner.program.tangents:
            self._found_gradients = site.runner.finds_gradients(given.tensors)
            if not self._found_gradients and self._started_sums != site.accumulates:
                self._started_sums = site.accumulates
                arena.release()

    def _needed(self, site: Site, executable: Executable, given: Given) -> int:
        """By the rest of the step, at this graph call's sizes."""
        plan, latest = executable.plan, self.steps.latest
        growth = executable.fit(given.values).peak_bytes / plan.peak_bytes if executable.fit else 1
        peak = plan.peak_bytes if site.runner.graph.whole or not latest else latest.plan.peak_bytes
        return int(growth * (peak + plan.waste_bytes))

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
