"""Decide whether a step replays CUDA graphs, and how much of its memory goes to them.

The fullest graphs take in cuBLAS's calls and large temporaries, for some tens of MiB. Lean ones
leave those to the host, and cost about a hundredth of the peak.
"""

from collections.abc import Callable, Iterator

from .budget import Budget
from .cost import Costs
from .eager import eager_peak
from .machine import Machine
from .pace import Pace, pace
from .plan import StepPlan
from .step import Allowance, Step

_SLOW_HOST = 1.4  # hosts vary, and the loop's own Python takes their time too
_HOST_BOUND = 0.85  # the share of the card's time at which such a host starts to hold it up
_NEARLY = 1.04  # the card's time without graphs: a plan so fast ends the search
# Of eager's peak. Below the first, cuBLAS's workspace would undo the savings. Then only a long step
# gains from CUDA graphs, and below the second, even the allocator's smallest blocks would show.
_LARGE, _SMALL, _LONG = 384 << 20, 16 << 20, 200
_AFFORDABLE = 1 / 40  # of a limit, for cuBLAS's workspace, if lean graphs would do as well
_FULL, _LEAN = (12 << 20, 1 / 64), (2 << 20, 1 / 100)  # bytes, or such a share of the peak
_LEANEST = 1 / 300
_ABOVE_THE_SMALLEST, _WORTH_MORE_MEMORY = 1.02, 0.9  # for "min": of its peak, and of its time


def is_possible(step: Step, machine: Machine) -> bool:
    if not (machine.card and machine.triton) or step.policy.sharing == "none":
        return False
    if step.policy.lookahead or any(call.ours.full.symbolic for call in step.calls):
        return False
    eager, length = _eager_bytes(step), sum(len(call.ours.full.ops) for call in step.calls)
    return eager >= _LARGE or (eager >= _SMALL and length >= _LONG)


def with_cuda_graphs(
    step: Step,
    plain: StepPlan,
    budget: Budget,
    machine: Machine,
    chosen: Callable[[Budget, Allowance], StepPlan],
) -> StepPlan:
    """The fastest plan that keeps to the budget. The plain one, if the host keeps up with it."""
    if not is_possible(step, machine):
        return plain
    costs = Costs(machine)
    unaided = _on_a_slow_host(plain, costs)
    if unaided.issuing <= _HOST_BOUND * unaided.working:
        return plain
    # Graphs also shorten the card's pauses between kernels, which these times leave out.
    best, seconds = plain, unaided.seconds * 1.02
    allowances = list(_allowances(step, plain, budget, machine, unaided.working))
    if budget.is_min:  # the very smallest plan may keep too little in its arena
        budget = Budget(fraction=_ABOVE_THE_SMALLEST * plain.peak_bytes / plain.eager_peak_bytes)
        seconds = _WORTH_MORE_MEMORY * unaided.seconds
    for allowance in allowances:
        plan = chosen(budget, allowance)
        limit = budget.limit(plain.eager_peak_bytes) or _default_limit(plain, plan)
        if plan.peak_bytes > limit or not any(each.stretches for each in plan.plans):
            continue
        if (aided := _on_a_slow_host(plan, costs)).seconds < seconds:
            best, seconds = plan, aided.seconds
            if not budget.has_limit or max(aided) <= _NEARLY * unaided.working:
                break
    return best


def _on_a_slow_host(step: StepPlan, costs: Costs) -> Pace:
    paces = (pace(each.schedule, each.stretches, each.loans, costs) for each in step.plans)
    working, issuing = map(sum, zip(*paces))
    return Pace(working, _SLOW_HOST * issuing)


def _allowances(
    step: Step, plain: StepPlan, budget: Budget, machine: Machine, working: float
) -> Iterator[Allowance]:
    """Those to try, in order, for a plan that takes the card `working` seconds."""
    full, lean = (max(least, int(share * plain.peak_bytes)) for least, share in (_FULL, _LEAN))
    fullest = Allowance(full, cublas=machine.pools and _cublas_calls(plain) > 0)
    limit = budget.limit(plain.eager_peak_bytes)
    dear = limit is not None and fullest.fixed_bytes > _AFFORDABLE * limit
    # Each that stays out of the graphs takes a launch, and another for the graph after it.
    needless = 2 * _cublas_calls(plain) * machine.roofline().launch <= working / 2
    if _eager_bytes(step) >= _LARGE and not (budget.is_min or (dear and needless)):
        yield fullest
    yield Allowance(lean)
    yield Allowance(max(1, int(_LEANEST * plain.peak_bytes)))


def _eager_bytes(step: Step) -> int:
    return eager_peak([call.eager_footprint for call in step.calls])


def _cublas_calls(step: StepPlan) -> int:
    instructions = (each for plan in step.plans for each in plan.schedule.instructions)
    return sum(each.trips for each in instructions if each.op.kind.uses_cublas)


def _default_limit(plain: StepPlan, replayed: StepPlan) -> int:
    """Eager's peak, unless arenas that wait for their backward would be much of the plan's."""
    idle = sum(
        each.saved_bytes() - sum(life.size for life in each.schedule.saved)
        for each in replayed.plans[:-1]
    )
    return plain.eager_peak_bytes if 4 * idle <= replayed.peak_bytes else plain.peak_bytes
