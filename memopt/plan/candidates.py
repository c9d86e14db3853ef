"""A step's ever smaller, ever slower candidates: each takes one point of every call's frontier.

They come in one fixed order and a budget takes the first that fits, so a tighter budget never gives
a higher peak.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .frontier import Frontier
from .plan import StepPlan
from .search import Point
from .step import gradient_bytes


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


_CUDA_GRAPH_CUBLAS_BYTES = 33 << 20  # the capturing stream's own workspace, on an H100


class Candidates:
    def __init__(self, frontiers: Sequence[Frontier], baseline: Baseline) -> None:
        self.frontiers, self.baseline = frontiers, baseline
        self.cuda_graphs = any(each.problem.costs.cuda_graph_bytes for each in frontiers)
        self.fixed = baseline.cublas_bytes + _CUDA_GRAPH_CUBLAS_BYTES * self.cuda_graphs
        self.origins: dict[StepPlan, Candidate] = {}
        self._gradients = [gradient_bytes(each.problem.program) for each in frontiers]
        self._plans: dict[tuple[tuple[int, ...], bool], StepPlan] = {}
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
        chosen, lowest = [0] * len(self.frontiers), math.inf
        while True:
            taken = [points[frontier][at] for frontier, at in zip(self.frontiers, chosen)]
            heights = self._levels((point.peak, point.saved) for point in taken)
            if max(heights) < lowest:
                lowest, seconds = max(heights), sum(point.seconds for point in taken)
                yield Candidate(tuple(chosen), lowest + self.baseline.between_bytes, seconds)
            top = heights.index(max(heights))
            trades = [best_trade(self.frontiers[n], chosen[n], n == top) for n in range(top + 1)]
            rate, target = best = max(trades)
            if not rate:
                return
            chosen[trades.index(best)] = target

    def _levels(self, peaks_and_saved: Iterable[tuple[int, int]]) -> list[int]:
        """For each call, the most that the step can hold while it runs."""
        found, before, after = [], 0, sum(self._gradients)
        for (peak, saved), gradients in zip(peaks_and_saved, self._gradients):
            after -= gradients
            found.append(before + peak + after)
            before += saved
        return found

    def plan(self, candidate: Candidate, spill: bool) -> StepPlan:
        if (key := (candidate.points, spill)) not in self._plans:
            sites = zip(self.frontiers, candidate.points, self.baseline.eager_peaks)
            plans = tuple(each.plan(at, spill, eager, self.fixed) for each, at, eager in sites)
            saved = {plan: plan.saved_bytes() for plan in set(plans)}
            eager_peak, _, cublas_bytes, between = self.baseline
            peak = max(self._levels((plan.peak_bytes, saved[plan]) for plan in plans)) + between
            self._plans[key] = StepPlan(plans, peak, eager_peak, cublas_bytes)
            self.origins[self._plans[key]] = candidate
        return self._plans[key]

    def parking(self, start: Candidate, host_bytes: int, stall: bool) -> "Candidates | None":
        """Those that park on the host some of what `start` saves. None if nothing can be."""
        sites = list(zip(self.frontiers, start.points))
        share = host_bytes // max(1, sum(bool(f.problem.program.tangents) for f in self.frontiers))
        parked = {site: site[0].parking(site[1], share, stall) for site in dict.fromkeys(sites)}
        frontiers = [parked[site] for site in sites]
        return None if frontiers == list(self.frontiers) else Candidates(frontiers, self.baseline)


def _trade(points: Sequence[Point], start: int, own_peak: bool) -> tuple[float, int]:
    """The most bytes a second that any later point gains, and the nearest that gains any."""
    here, gains = points[start], {}
    for at, point in itertools.islice(enumerate(points), start + 1, None):
        if (gain := here.peak - point.peak if own_peak else here.saved - point.saved) > 0:
            gains[at] = gain / max(point.seconds - here.seconds, 1e-9)
    return max(gains.values(), default=0.0), min(gains, default=start)
