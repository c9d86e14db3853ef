"""The planner's way in: from a step, a budget and a machine to plans."""

import dataclasses
import functools
import math
from collections.abc import Collection, Hashable

from ..ir import Form, Op, Program, Storage
from ..ops.base.kinds import cpu_stands_in
from . import replaying
from .budget import Budget
from .candidates import Baseline, Candidates
from .chooser import choose, nearest, with_offload
from .cost import Costs, operand_bytes
from .eager import eager_peak
from .frontier import Frontier
from .machine import Machine
from .parking import Parking
from .plan import Plan, StepPlan
from .problem import Problem, backward_only, problems
from .repeats import TiledCosts
from .step import NO_CUDA_GRAPHS, Allowance, GraphCall, Policy, Step, held_bytes
from .streaming import with_fetches

_WORTH_PARKING = 4  # eager's peak over the room under a cap. Beyond it, products are recomputed

Searches = dict[Hashable, Frontier]  # what was found so far, for other steps of one policy


def plan_step(
    step: Step, budget: Budget, machine: Machine, searches: Searches | None = None
) -> StepPlan:
    """The plans that meet the budget, or the smallest if none do."""
    searches = {} if searches is None else searches
    limit = budget.limit(eager := _baseline(step, machine).eager_peak)
    host_bytes = step.policy.host_bytes * bool(
        (machine.card or step.policy.lookahead) and _trains(step)
    )
    if step.policy.is_resident_cap and eager <= _WORTH_PARKING * (limit or eager):
        host_bytes = 0

    def chosen(
        largest_trial: float, budget: Budget, allowance: Allowance = NO_CUDA_GRAPHS
    ) -> StepPlan:
        found = functools.partial(candidates, step, machine, searches, largest_trial, allowance)
        if step.policy.cap or not host_bytes:
            return choose(found(host_bytes), budget)
        return with_offload(choose(found(), budget), found(host_bytes), budget)

    # Trying out a call that cannot be in the plan would itself break the budget.
    largest = max(map(operand_bytes, _worth_a_trial(step)), default=0) if limit else 0
    largest_trial = limit if limit and limit <= largest else math.inf
    plan = chosen(largest_trial, budget)
    if limit is not None and plan.peak_bytes > limit:
        host_bytes *= not step.policy.is_resident_cap  # without copies, more can be tiled
        return chosen(math.inf, budget)
    choice = functools.partial(chosen, largest_trial)
    return replaying.with_cuda_graphs(step, plan, budget, machine, choice)


def candidates(
    step: Step,
    machine: Machine,
    searches: Searches,
    largest_trial: float = math.inf,
    allowance: Allowance = NO_CUDA_GRAPHS,
    host_bytes: int = 0,
) -> Candidates:
    """All that any budget could choose from. The calls that train share `host_bytes` equally."""
    share = host_bytes // max(1, sum(bool(call.ours.full.tangents) for call in step.calls))
    may_replay = replaying.is_possible(step, machine)

    def room(call: GraphCall) -> int:
        return share * bool(
            call.ours.full.tangents and machine.pricing(call.ours.full.device) is machine
        )

    def posed(problem: Problem, call: GraphCall) -> Problem:
        parking = Parking(room(call), at_any_price=not step.policy.is_resident_cap)
        problem = dataclasses.replace(problem, accumulated=call.accumulated, parking=parking)
        return with_fetches(problem, step.policy)

    def frontier(call: GraphCall) -> Frontier:
        own = machine.pricing(call.ours.full.device)
        key = call, own, room(call), largest_trial, may_replay and own is machine
        if key not in searches or searches[key].interrupted:
            costs = TiledCosts(own, key[-1], largest_trial)
            rounds = (
                [posed(each, call) for each in forms]
                for forms in problems(
                    call.ours,
                    costs,
                    step.policy.inplace,
                    call.tiled_forms,
                    call.fused_products,
                    call.concatenated,
                )
            )
            searches[key] = Frontier(rounds, step.policy, step.whole, call.axis_of)
        return searches[key]

    return Candidates([frontier(call) for call in step.calls], _baseline(step, machine), allowance)


def plan_backward(
    call: GraphCall, forward: Plan, saved: Collection[Storage], policy: Policy, machine: Machine
) -> Plan:
    """One that only reads what forward saved. That is beside the budget, so it is kept small."""
    problem = backward_only(call.ours, forward.schedule, saved, Costs(machine), policy.inplace)
    problem = with_fetches(dataclasses.replace(problem, accumulated=call.accumulated), policy)
    baseline = Baseline(forward.eager_peak_bytes, (forward.eager_peak_bytes,))
    found = Candidates([Frontier([[problem]], Policy("none"), whole=True)], baseline)
    return nearest(found, 0 if policy.lookahead else forward.peak_bytes).plans[0]


def _worth_a_trial(step: Step) -> list[Op]:
    """The calls whose workspaces only a trial can tell."""
    asked: list[Op] = []
    for call in set(step.calls):
        for op in call.ours.full.ops:
            if op.form in (Form.ALLOCATES, Form.FILLS):
                op.kind.workspace(op.at_hints(), asked.append)
    return asked


def _trains(step: Step) -> bool:
    return any(call.ours.full.tangents for call in step.calls)


def _baseline(step: Step, machine: Machine) -> Baseline:
    eager = eager_peak([call.eager_footprint for call in step.calls]) + step.unplanned_bytes
    eager += (held := held_bytes(step))
    in_eager, in_plans = _cublas_bytes(step, machine, eager)
    own = tuple(call.eager_footprint.peak + in_eager + held for call in step.calls)
    between = step.unplanned_bytes + step.handed_on_bytes
    return Baseline(eager + in_eager, own, in_plans, between, held)


def _cublas_bytes(step: Step, machine: Machine, eager: int) -> tuple[int, int]:
    """cuBLAS's workspaces in eager's peak, and in a plan's."""

    def uses_cublas(program: Program) -> bool:
        on_card = program.device.type == "cuda" or cpu_stands_in.get()
        return on_card and any(op.kind.uses_cublas for op in program.ops)

    in_eager = [call.eager.full for call in step.calls if uses_cublas(call.eager.full)]
    users = in_eager or [call.ours.full for call in step.calls if uses_cublas(call.ours.full)]
    if not users or machine.trials is None:
        return 0, 0
    size = machine.trials.cublas_bytes(users[0].device, _trains(step))
    if not in_eager:
        return 0, size
    # Where they would dwarf the model, no fraction could be met with them.
    return (size, size) if 8 * size <= eager else (0, 0)
