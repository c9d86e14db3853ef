"""How long a laid-out schedule takes the card, and how long the host takes to issue it."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..ir import Form, Op, Schedule
from .cost import Costs, side_by_side
from .plan import Plan

# The host's time, as a multiple of the roofline's average for a launch.
_KERNEL, _CUDA_GRAPH, _DELIVERY = 0.5, 0.35, 0.4
_CUBLAS_CALL, _OTHER_CALL, _LOAN = 1.0, 2.0, 5.0


class Pace(NamedTuple):
    working: float  # seconds, of the card
    issuing: float

    @property
    def seconds(self) -> float:
        return side_by_side(*self)


def pace(
    schedule: Schedule, stretches: Sequence[range], borrowers: Collection[int], costs: Costs
) -> Pace:
    instructions = schedule.instructions
    launches = [_launches(each.op) for each in instructions]
    for now in borrowers:
        launches[now] += _LOAN
    for each in stretches:
        launches[each.start : each.stop] = [_CUDA_GRAPH, *[0] * (len(each) - 1)]
    working = sum(costs.seconds(each.op) * each.trips for each in instructions if each.trips)
    issuing = sum(count * each.trips for count, each in zip(launches, instructions))
    return Pace(working + schedule.waiting_seconds, costs.roofline.launch * issuing)


def is_host_bound(plan: Plan, costs: Costs) -> bool:
    working, issuing = pace(plan.schedule, plan.stretches, plan.loans, costs)
    return issuing > working


def _launches(op: Op) -> float:
    if op.form in (Form.ALLOCATES, Form.FILLS):
        return op.kind.slices * (_CUBLAS_CALL if op.kind.uses_cublas else _OTHER_CALL)
    return _DELIVERY if op.form is Form.DELIVERS else _KERNEL
