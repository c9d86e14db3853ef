"""Choose among a step's candidates: walk them until one, once packed, suits the budget."""

import itertools
import math
from collections.abc import Iterable, Iterator

from .budget import RESERVED_BYTES, RESERVED_SHARE, Budget
from .candidates import Candidate, Candidates
from .layout.reserve import tolerated_waste
from .pace import is_host_bound
from .plan import StepPlan

_WORTH_SPILLING = 1 << 20  # bytes saved; less is not worth leaving the arena for
# Copies get in the computation's way, and others may share the link: a smaller gain is no gain.
_OFFLOAD_GAIN = 0.97
_WASTE_COSTS = 1.06  # at most, in time
_ROUNDED_UP = 96 << 20  # about what the allocator adds to weights, state and small tensors
# The allocator's work for a plan that does without much of its arena takes at most about this long.
_LOOSE_SHARE, _LOOSE_SECONDS = 0.3, 0.15
_STRIDE = 0.8  # of the bytes by which a packed plan missed the limit
_MUCH_FASTER = 0.9
_UNMODELLED = 96 << 20  # ViT-B on an H200 reserved 63 MiB more than the modelled waste
_MORE_LAYOUTS = 6
_SLOW_TO_PACK = 4000  # ops


def choose(candidates: Candidates, budget: Budget) -> StepPlan:
    """The plan for this budget, or the smallest if none fits."""
    limit = 0 if budget.is_min else budget.limit(candidates.baseline.eager_peak)
    if limit is None:
        return _quick(candidates, budget.slowdown)
    if budget.frugal:
        return _leaving_room(candidates, budget.slowdown, limit) or _under_a_cap(candidates, limit)
    plan = nearest(candidates, limit)
    if budget.nbytes:
        return _with_its_waste(candidates, plan, limit)
    return _or_loose(candidates, plan, limit)


def with_offload(plain: StepPlan, parking: Candidates, budget: Budget) -> StepPlan:
    """The plain plan, unless one that parks tensors is clearly better. By default, only in time."""
    limit = 0 if budget.is_min else budget.limit(plain.eager_peak_bytes)
    goal = plain.peak_bytes if limit is None else limit
    parked = nearest(parking, goal)
    if parked.peak_bytes <= max(goal, _OFFLOAD_GAIN * plain.peak_bytes) < plain.peak_bytes:
        return parked
    fits = parked.peak_bytes <= max(goal, plain.peak_bytes)
    return parked if fits and parked.seconds <= _OFFLOAD_GAIN * plain.seconds else plain


def nearest(candidates: Candidates, limit: int) -> StepPlan:
    """The fastest plan within the limit, or else the one with the lowest peak."""
    plan = _within(candidates, limit)
    if plan is None and candidates.copies:
        plan = _within(candidates, limit, tight=True)
    return plan or _smallest(candidates)


def _up_to(candidates: Iterable[Candidate], seconds: float) -> Iterator[Candidate]:
    return itertools.takewhile(lambda each: each.seconds <= seconds, candidates)


def _with_its_waste(candidates: Candidates, plan: StepPlan, limit: int) -> StepPlan:
    """Who gives bytes has no more. So the allocator's gaps fit too, unless that costs much time."""

    def reserved(step: StepPlan) -> int:
        unseen = min(_ROUNDED_UP, limit // 32)
        return step.peak_bytes + _waste(step) + unseen

    if not plan.peak_bytes <= limit < reserved(plan):
        return plan
    slowest, room = _WASTE_COSTS * plan.seconds, limit - (reserved(plan) - plan.peak_bytes)
    quick = _up_to(_worth_packing(candidates), slowest)
    smaller = (each for candidate in quick for each in _layouts_within(candidates, candidate, room))
    return min([plan, *itertools.islice(smaller, 2)], key=reserved)


def _or_loose(candidates: Candidates, plan: StepPlan, limit: int) -> StepPlan:
    """On a steep frontier, a much faster plan may fit with all the gaps that are allowed."""
    allowed = (1 + RESERVED_SHARE) * limit + RESERVED_BYTES
    if any(each.loans for each in plan.plans):
        for candidate in _up_to(_worth_packing(candidates), _MUCH_FASTER * plan.seconds):
            if candidate.peak + candidates.fixed <= limit:
                loose = candidates.plan(candidate, spill=True, loose=True)
                reserved = loose.peak_bytes + _waste(loose) + _UNMODELLED
                bounded = loose.peak_bytes <= limit and reserved <= allowed
                if bounded and loose.seconds < plan.seconds:
                    return loose
    return plan


def _within(candidates: Candidates, limit: int, tight: bool = False) -> StepPlan | None:
    """Those that fragment the allocator's memory are passed over, if another fits."""

    def fitting() -> Iterator[StepPlan]:
        for candidate in _worth_packing(candidates):
            yield from _layouts_within(candidates, candidate, limit, tight)

    plans = itertools.filterfalse(_fragments, fitting())
    plan = next(plans, None) or next(fitting(), None)
    if plan and _spills_hold_it_up(candidates, plan):  # one that recomputes more may spill less
        return min([plan, *itertools.islice(plans, _MORE_LAYOUTS)], key=lambda each: each.seconds)
    return plan


def _spills_hold_it_up(candidates: Candidates, step: StepPlan) -> bool:
    """Whether the host sets its pace, as CUDA graphs cannot replay what is outside the arena."""
    return candidates.cuda_graphs and any(
        is_host_bound(plan, each.problem.costs) and plan.outside_bytes > plan.arena_bytes
        for plan, each in zip(step.plans, candidates.frontiers)
    )


def _leaving_room(candidates: Candidates, slowdown: float, limit: int) -> StepPlan | None:
    """The default plan, so that weights can stay on the card. It pays no more than those save."""
    link = max(each.problem.costs.roofline.link_bytes_per_second for each in candidates.frontiers)
    fastest = next(iter(candidates)).seconds
    *_, last = _up_to(candidates, min(fastest * slowdown, fastest + limit / link))
    found = _in_strides(candidates, [last], limit)
    return found and found[1]


def _under_a_cap(candidates: Candidates, limit: int) -> StepPlan:
    """Where weights stream. A plan that keeps to its arena spares the allocator much work."""
    for tight in (False, True):
        if found := _in_strides(candidates, candidates, limit, True, tight):
            seconds = found[0].seconds
            quick = _up_to(candidates, seconds + min(_LOOSE_SHARE * seconds, _LOOSE_SECONDS))
            return (_in_strides(candidates, quick, limit, False, tight) or found)[1]
    return _smallest(candidates)


def _in_strides(
    candidates: Candidates,
    among: Iterable[Candidate],
    limit: int,
    spill: bool = False,
    tight: bool = False,
) -> tuple[Candidate, StepPlan] | None:
    """Copies take whatever room there is, so after a miss the next few would miss as well."""
    room = most = limit - candidates.fixed - (0 if tight else _lookahead(candidates))

    def worth_trying() -> Iterator[Candidate]:
        passed_over = []
        for candidate in among:
            passed_over = [candidate] * (most < candidate.peak <= room)
            yield from [candidate] * (candidate.peak <= most)
        yield from passed_over  # the last has no successor to try instead

    for candidate in worth_trying():
        plan = candidates.plan(candidate, spill, tight)
        if (miss := plan.peak_bytes + _waste(plan) * (not spill) - limit) <= 0:
            return candidate, plan
        most = candidate.peak - max(1, int(_STRIDE * miss))
    return None


def _smallest(candidates: Candidates) -> StepPlan:
    *_, last = candidates
    best = candidates.plan(last, spill=True, tight=True)
    for candidate in reversed(list(_worth_packing(candidates))):  # so that few need packing
        plans = _layouts_within(candidates, candidate, best.peak_bytes, tight=True)
        best = min(plans, key=lambda plan: plan.peak_bytes, default=best)
    return best


def _quick(candidates: Candidates, slowdown: float) -> StepPlan:
    """The smallest plan within `slowdown` of the fastest's time, but no larger than eager."""
    *_, last = _up_to(candidates, next(iter(candidates)).seconds * slowdown)
    eager_peak = candidates.baseline.eager_peak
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
    if _spills_hold_it_up(candidates, plan):
        kept = whole if whole.peak_bytes <= eager_peak else _within(candidates, eager_peak)
        return min(plan, kept or plan, key=lambda each: each.seconds)
    if plan.peak_bytes > 1.01 * eager_peak + _WORTH_SPILLING / 16:
        return _within(candidates, eager_peak) or min(plan, spilled, key=lambda p: p.peak_bytes)
    return plan


def _reserved(step: StepPlan) -> int:
    """One graph's arena stays reserved, and unused, while the others run."""
    before = itertools.accumulate((plan.saved_bytes() for plan in step.plans), initial=0)
    beside = (n + p.peak_bytes - p.arena_bytes + p.waste_bytes for n, p in zip(before, step.plans))
    return max(beside) + max(plan.arena_bytes for plan in step.plans)


def _layouts_within(
    candidates: Candidates, candidate: Candidate, limit: int, tight: bool = False
) -> Iterator[StepPlan]:
    if candidate.peak + candidates.fixed + (0 if tight else _lookahead(candidates)) <= limit:
        plans = (candidates.plan(candidate, spill, tight) for spill in (False, True))
        yield from (plan for plan in plans if plan.peak_bytes <= limit)


def _lookahead(candidates: Candidates) -> int:
    """The search leaves this out of its peaks."""
    return max(each.problem.lookahead for each in candidates.frontiers)


def _waste(step: StepPlan) -> int:
    return max(each.waste_bytes for each in step.plans)


def _worth_packing(candidates: Candidates) -> Iterator[Candidate]:
    """Where packing takes seconds, a candidate much like the one before is passed over."""
    large = sum(len(each.problem.ops) for each in candidates.frontiers) > _SLOW_TO_PACK
    last = math.inf
    for candidate in candidates:
        if not large or candidate.peak < 0.98 * last:
            last = candidate.peak
            yield candidate


def _fragments(step: StepPlan) -> bool:
    tolerated = tolerated_waste(step.peak_bytes)
    return any(min(plan.outside_bytes, plan.waste_bytes) > tolerated for plan in step.plans)
