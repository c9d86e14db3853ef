"""Decide whether a step replays CUDA graphs, and how much of its memory goes to them.

The fullest graphs take in cuBLAS's calls and large temporaries, for some tens of MiB. Lean ones
leave those to the host, and cost about a hundredth of the peak.
"""

from collections.abc import Iterator

from .budget import Budget
from .cost import Costs
from .eager import eager_peak
from .machine import Machine
from .pace import Pace, pace
from .plan import StepPlan
from .step import Allowance, Step

_HOST_BOUND = 0.6  # the share of the card's time at which the host starts to hold it up
# Of eager's peak. Below the first, cuBLAS's workspace would undo the savings. Then only a long step
# gains from CUDA graphs, and below the second, even the allocator's smallest blocks would show.
_LARGE, _SMALL, _LONG = 384 << 20, 16 << 20, 200
_AFFORDABLE = 1 / 40  # of a limit, for cuBLAS's workspace, if lean graphs would do as well
_FULL, _LEAN = (12 << 20, 1 / 64), (2 << 20, 1 / 100)  # bytes, or such a share of the peak
_LEANEST = 1 / 300
_ABOVE_THE_SMALLEST = 1.02  # for "min"


def is_possible(step: Step, machine: Machine) -> bool:
    if not (machine.card and machine.triton) or step.policy.sharing == "none":
        return False
    if step.policy.lookahead or any(call.ours.full.symbolic for call in step.calls):
        return False
    eager, length = _eager_bytes(step), sum(len(call.ours.full.ops) for call in step.calls)
    return eager >= _LARGE or (eager >= _SMALL and length >= _LONG)


def allowances(
    step: Step, plain: StepPlan, budget: Budget, machine: Machine
) -> Iterator[Allowance]:
    """Those to try, in order. None if the host keeps up with the plain plan."""
    if not is_possible(step, machine):
        return
    paces = (pace(each.schedule, (), (), Costs(machine)) for each in plain.plans)
    working, issuing = Pace(*map(sum, zip(*paces)))
    if issuing <= _HOST_BOUND * working:
        return
    full, lean = (max(least, int(share * plain.peak_bytes)) for least, share in (_FULL, _LEAN))
    fullest = Allowance(full, cublas=machine.pools and _cublas_calls(plain) > 0)
    limit = budget.limit(plain.eager_peak_bytes)
    dear = limit is not None and fullest.fixed_bytes > _AFFORDABLE * limit
    # Each that stays out of the graphs takes a launch, and another for the graph after it.
    needless = 2 * _cublas_calls(plain) * machine.roofline().launch <= _HOST_BOUND * working
    if _eager_bytes(step) >= _LARGE and not (budget.is_min or (dear and needless)):
        yield fullest
    yield Allowance(lean)
    yield Allowance(max(1, int(_LEANEST * plain.peak_bytes)))


def with_room(budget: Budget, plain: StepPlan) -> Budget:
    """The budget for a plan that replays. The very smallest may keep too little in its arena."""
    fraction = _ABOVE_THE_SMALLEST * plain.peak_bytes / plain.eager_peak_bytes
    return Budget(fraction=fraction) if budget.is_min else budget


def is_better(replayed: StepPlan, plain: StepPlan, budget: Budget) -> bool:
    limit = with_room(budget, plain).limit(plain.eager_peak_bytes)
    fits = replayed.peak_bytes <= (limit or _default_limit(plain, replayed))
    # Graphs also shorten the card's pauses between kernels, which these times leave out.
    slowest = plain.seconds * (0.9 if budget.is_min else 1.02)
    return fits and replayed.seconds < slowest and any(each.stretches for each in replayed.plans)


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
