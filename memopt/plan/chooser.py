"""Choose among a step's candidates: walk them until one, once packed, suits the budget."""

import itertools
import math
from collections.abc import Iterator

from .budget import Budget
from .candidates import Candidate, Candidates
from .plan import StepPlan
from .search import SLOWEST

_WORTH_SPILLING = 1 << 20  # bytes saved; less is not worth leaving the arena for
# Copies get in the computation's way, and others may share the link: a smaller gain is no gain.
_OFFLOAD_GAIN = 0.97
_BRISK = (1.15, 1.45)  # times the fastest plan's time
_WASTE_COSTS = 1.06  # at most, in time
_ROUNDED_UP = 96 << 20  # about what the allocator adds to weights, state and small tensors
_SLOW_TO_PACK = 4000  # ops
_TOLERATED_WASTE = 128 << 20  # reserved and unused, beyond a twelfth of the peak


def choose(candidates: Candidates, budget: Budget, host_bytes: int = 0) -> StepPlan:
    """The plan for this budget, or the smallest if none fits. Offload may use `host_bytes`."""
    limit = 0 if budget.is_min else budget.limit(candidates.baseline.eager_peak)
    if budget.frugal and (plan := _frugal(candidates, budget.slowdown, limit or 0, host_bytes)):
        return plan
    plan = _quick(candidates, budget.slowdown) if limit is None else nearest(candidates, limit)
    if budget.nbytes and limit:
        plan = _with_its_waste(candidates, plan, limit)
    if not host_bytes:
        return plan
    goal = plan.peak_bytes if limit is None else limit  # by default, offload only buys time
    best = plan
    for stall, start in _starts_for_offload(candidates, plan):
        if stall and best.peak_bytes <= goal:
            break
        if parking := candidates.parking(start, host_bytes, stall):
            parked = nearest(parking, goal)
            if _worth_offloading(parked, plan, goal):
                best = min(
                    best, parked, key=lambda each: (max(each.peak_bytes, goal), each.seconds)
                )
    return best


def nearest(candidates: Candidates, limit: int) -> StepPlan:
    """The fastest plan within the limit, or else the one with the lowest peak."""
    return _within(candidates, limit) or _smallest(candidates)


def _frugal(
    candidates: Candidates, slowdown: float, limit: int, host_bytes: int
) -> StepPlan | None:
    """The default plan if it fits; else a brisk one, with saved tensors parked if they must be."""
    *_, default = _up_to(candidates, slowdown)
    if default.peak <= limit and (plan := _quick(candidates, slowdown)).peak_bytes <= limit:
        return _with_its_waste(candidates, plan, limit)
    layouts = (_layouts_within(candidates, each, limit) for each in _up_to(candidates, _BRISK[-1]))
    if brisk := next(itertools.chain.from_iterable(layouts), None):
        return _with_its_waste(candidates, brisk, limit)
    starts = dict.fromkeys([*_up_to(candidates, each)][-1] for each in _BRISK if host_bytes)
    parkings = filter(None, (candidates.parking(each, host_bytes, stall=False) for each in starts))
    return next(filter(None, (_within(each, limit) for each in parkings)), None)


def _up_to(candidates: Candidates, slowdown: float) -> Iterator[Candidate]:
    slowest = next(iter(candidates)).seconds * slowdown
    return itertools.takewhile(lambda each: each.seconds <= slowest, _worth_packing(candidates))


def _with_its_waste(candidates: Candidates, plan: StepPlan, limit: int) -> StepPlan:
    """Who gives bytes has no more. So the allocator's gaps fit too, unless that costs much time."""

    def reserved(step: StepPlan) -> int:
        unseen = min(_ROUNDED_UP, limit // 32)
        return step.peak_bytes + max(each.waste_bytes for each in step.plans) + unseen

    if not plan.peak_bytes <= limit < reserved(plan):
        return plan
    slowest, room = _WASTE_COSTS * plan.seconds, limit - (reserved(plan) - plan.peak_bytes)
    quick = itertools.takewhile(lambda each: each.seconds <= slowest, _worth_packing(candidates))
    smaller = (each for candidate in quick for each in _layouts_within(candidates, candidate, room))
    return min([plan, *itertools.islice(smaller, 2)], key=reserved)


def _within(candidates: Candidates, limit: int) -> StepPlan | None:
    """Those that fragment the allocator's memory are passed over, if another fits."""

    def fitting() -> Iterator[StepPlan]:
        for candidate in _worth_packing(candidates):
            yield from _layouts_within(candidates, candidate, limit)

    return next(itertools.chain(itertools.filterfalse(_fragments, fitting()), fitting()), None)


def _smallest(candidates: Candidates) -> StepPlan:
    *_, last = candidates
    best = candidates.plan(last, spill=True)
    for candidate in reversed(list(_worth_packing(candidates))):  # so that few need packing
        plans = _layouts_within(candidates, candidate, best.peak_bytes)
        best = min(plans, key=lambda plan: plan.peak_bytes, default=best)
    return best


def _quick(candidates: Candidates, slowdown: float) -> StepPlan:
    """The smallest plan within `slowdown` of the fastest's time, but no larger than eager."""
    slowest, eager_peak = next(iter(candidates)).seconds * slowdown, candidates.baseline.eager_peak
    *_, last = itertools.takewhile(lambda candidate: candidate.seconds <= slowest, candidates)
    whole = candidates.plan(last, spill=False)
    if (
        candidates.frontiers[0].policy.sharing == "module_type"
    ):  # who asks for those buffers gets them
        return whole
    spilled = candidates.plan(last, spill=True)
    saving = whole.peak_bytes - spilled.peak_bytes
    share = 0.25 if candidates.cuda_graphs else 0.03  # those need fixed addresses
    worthwhile = saving > max(_WORTH_SPILLING, share * whole.peak_bytes) and not _fragments(spilled)
    if len(whole.plans) > 1 and not candidates.cuda_graphs:
        worthwhile |= _reserved(spilled) < 0.9 * _reserved(whole)
    rescues = whole.peak_bytes > eager_peak >= spilled.peak_bytes and saving > _WORTH_SPILLING / 16
    plan = spilled if worthwhile or rescues else whole
    if plan.peak_bytes > 1.01 * eager_peak + _WORTH_SPILLING / 16:
        return _within(candidates, eager_peak) or min(plan, spilled, key=lambda p: p.peak_bytes)
    return plan


def _reserved(step: StepPlan) -> int:
    """One graph's arena stays reserved, and unused, while the others run."""
    before = itertools.accumulate((plan.saved_bytes() for plan in step.plans), initial=0)
    beside = (n + p.peak_bytes - p.arena_bytes + p.waste_bytes for n, p in zip(before, step.plans))
    return max(beside) + max(plan.arena_bytes for plan in step.plans)


def _layouts_within(candidates: Candidates, candidate: Candidate, limit: int) -> Iterator[StepPlan]:
    ahead = (
        max(each.problem.lookahead for each in candidates.frontiers) // 2
    )  # the search ignores it
    if candidate.peak + candidates.fixed + ahead <= limit:
        spills = (False,) if candidates.cuda_graphs else (False, True)
        plans = (candidates.plan(candidate, spill) for spill in spills)
        yield from (plan for plan in plans if plan.peak_bytes <= limit)


def _worth_packing(candidates: Candidates) -> Iterator[Candidate]:
    """Where packing takes seconds, a candidate much like the one before is passed over."""
    large = sum(len(each.problem.ops) for each in candidates.frontiers) > _SLOW_TO_PACK
    last = math.inf
    for candidate in candidates:
        if not large or candidate.peak < 0.98 * last:
            last = candidate.peak
            yield candidate


def _fragments(step: StepPlan) -> bool:
    tolerated = _TOLERATED_WASTE + step.peak_bytes // 12
    return any(min(plan.outside_bytes, plan.waste_bytes) > tolerated for plan in step.plans)


def _starts_for_offload(candidates: Candidates, plan: StepPlan) -> list[tuple[bool, Candidate]]:
    """Whether to stall for the copies, and the candidate whose saved tensors are parked."""
    chosen, fastest = candidates.origins[plan], next(iter(candidates))
    link = max(each.problem.costs.roofline.link_bytes_per_second for each in candidates.frontiers)
    # The link can carry this much in forward, so a plan that saves so much more may fit.
    looser = next(each for each in candidates if each.peak <= chosen.peak + link * plan.seconds / 5)
    # Long chains of recomputation need all their inputs back at once; the fastest has none.
    return list(dict.fromkeys([(False, looser), (False, chosen), (True, chosen), (True, fastest)]))


def _worth_offloading(parked: StepPlan, plain: StepPlan, goal: int) -> bool:
    if parked.peak_bytes <= max(goal, _OFFLOAD_GAIN * plain.peak_bytes) < plain.peak_bytes:
        return parked.seconds <= SLOWEST * plain.seconds
    return parked.seconds <= _OFFLOAD_GAIN * plain.seconds
