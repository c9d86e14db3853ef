"""A step's ever smaller, ever slower candidates: each takes one point of every call's frontier.

They come in one fixed order and a budget takes the first that fits, so a tighter budget never gives
a higher peak.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .frontier import Frontier
from .plan import StepPlan
from .search import Point
from .step import NO_CUDA_GRAPHS, Allowance, gradient_bytes


class Candidate(NamedTuple):
    points: tuple[int, ...]
    peak: int  # before packing, and without cuBLAS's workspaces
    seconds: float


class Baseline(NamedTuple):
    """What is the same for all candidates of a step."""

    eager_peak: int
    eager_peaks: tuple[int, ...]  # of each call by itself
    cublas_bytes: int = 0  # in every plan's peak
    between_bytes: int = 0  # held by code between the graphs
    held_bytes: int = 0  # the gradients of earlier steps, also in every plan's peak


class Candidates:
    def __init__(
        self,
        frontiers: Sequence[Frontier],
        baseline: Baseline,
        allowance: Allowance = NO_CUDA_GRAPHS,
    ) -> None:
        self.frontiers, self.baseline = frontiers, baseline
        self.allowance, self.cuda_graphs = allowance, bool(allowance.nbytes)
        self.fixed = baseline.cublas_bytes + allowance.fixed_bytes + baseline.held_bytes
        self.copies = any(each.problem.lookahead or each.problem.parking.room for each in frontiers)
        problems = (each.problem for each in frontiers)
        gradients = np.array([0 if p.accumulated else gradient_bytes(p.program) for p in problems])
        self._later_gradients = gradients.sum() - gradients.cumsum()
        self._plans: dict[tuple[tuple[int, ...], bool, bool, bool], StepPlan] = {}
        self._joined: list[Candidate] = []

    def __iter__(self) -> Iterator[Candidate]:
        if len(self.frontiers) > 1:
            self._joined = self._joined or list(self._join())
            return iter(self._joined)
        between, points = self.baseline.between_bytes, enumerate(self.frontiers[0].points())
        return (Candidate((at,), point.peak + between, point.seconds) for at, point in points)

    def _join(self) -> Iterator[Candidate]:
        """Lower the highest call, by the best trade, again and again.

        Either it takes a lower peak of its own, or a call before it saves less.
        """
        points = {frontier: list(frontier.points()) for frontier in self.frontiers}
        best_trade = functools.cache(lambda each, at, own: _trade(points[each], at, own))
        count, lowest = len(self.frontiers), math.inf
        chosen = [0] * count
        peaks, saved, seconds, for_peak, for_saved = table = np.zeros((5, count))

        def take(call: int, at: int) -> None:
            point = points[frontier := self.frontiers[call]][at]
            rates = (best_trade(frontier, at, own)[0] for own in (True, False))
            chosen[call], table[:, call] = at, (point.peak, point.saved, point.seconds, *rates)

        for call in range(count):
            take(call, 0)
        while True:
            levels = self._levels(peaks, saved)
            if levels[top := int(levels.argmax())] < lowest:
                lowest = int(levels[top])
                yield Candidate(tuple(chosen), lowest + self.baseline.between_bytes, seconds.sum())
            rates = np.append(for_saved[:top], for_peak[top])
            if not rates[call := int(rates.argmax())]:
                return
            take(call, best_trade(self.frontiers[call], chosen[call], call == top)[1])

    def _levels(self, peaks: np.ndarray, saved: np.ndarray) -> np.ndarray:
        """For each call, the most that the step can hold while it runs."""
        return saved.cumsum() - saved + peaks + self._later_gradients

    def plan(
        self, candidate: Candidate, spill: bool, tight: bool = False, loose: bool = False
    ) -> StepPlan:
        """If `tight`, the card waits for copies that would otherwise raise the peak.

        If `loose`, nothing borrows, and spilling may leave the allocator any gaps.
        """
        tight = tight and self.copies
        if (key := (candidate.points, spill, tight, loose)) not in self._plans:
            sites = zip(self.frontiers, candidate.points, self.baseline.eager_peaks)
            plans = tuple(
                each.plan(at, spill, tight, eager, self.fixed, self.allowance, loose)
                for each, at, eager in sites
            )
            held = {plan: (plan.peak_bytes, plan.saved_bytes()) for plan in set(plans)}
            eager_peak, _, cublas_bytes, between, _ = self.baseline
            peak = int(self._levels(*np.array([held[plan] for plan in plans]).T).max()) + between
            self._plans[key] = StepPlan(plans, peak, eager_peak, cublas_bytes)
        return self._plans[key]


def _trade(points: Sequence[Point], start: int, own_peak: bool) -> tuple[float, int]:
    """The most bytes a second that any later point gains, and the nearest that gains any."""
    here, gains = points[start], {}
    for at, point in itertools.islice(enumerate(points), start + 1, None):
        if (gain := here.peak - point.peak if own_peak else here.saved - point.saved) > 0:
            gains[at] = gain / max(point.seconds - here.seconds, 1e-9)
    return max(gains.values(), default=0.0), min(gains, default=start)
