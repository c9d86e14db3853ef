"""Divide one budget among the graphs that a call runs, when graph breaks cut a model up.

While one graph runs, all before it hold what they saved and, in backward, all after it have left
their gradients. Graphs move along their frontiers, the best trade first, until that sum fits.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from ..ir import Program
from .budget import Budget
from .plan import Plan
from .planner import Footprint, Planner


def combined_peak(footprints: Sequence[Footprint]) -> int:
    peak, before, after = 0, 0, sum(each.gradients for each in footprints)
    for each in footprints:
        after -= each.gradients
        # A graph's own peak may come in forward, before there are any gradients.
        peak = max(peak, before + each.peak, before + each.saved + after)
        before += each.saved
    return peak


def upper_bound(footprints: Sequence[Footprint]) -> int:
    peak, before, after = 0, 0, sum(each.gradients for each in footprints)
    for each in footprints:
        after -= each.gradients
        peak = max(peak, before + each.peak + after)
        before += each.saved
    return peak


def gradient_bytes(program: Program) -> int:
    storages = (program.inputs[r.position].storage for r in program.receivers if r.is_input)
    return sum(storage.nbytes for storage in storages if storage in program.parameters)


def footprint(plan: Plan) -> Footprint:
    steps = plan.schedule
    saved = sum(t.storage.nbytes for t in steps.tensors if t.start < steps.boundary < t.stop)
    return Footprint(
        plan.peak_bytes, saved * bool(steps.program.tangents), gradient_bytes(steps.program)
    )


def divide(
    calls: Sequence[Planner], eager_peak: int, budget: Budget
) -> tuple[dict[Planner, Plan], int]:
    """A plan for each graph, and their peak together. A graph may be in `calls` many times."""
    counts = Counter(calls)
    points = {planner: list(planner.points()) for planner in counts}
    gradients = {planner: gradient_bytes(planner.problem.program) for planner in counts}
    chosen = dict.fromkeys(counts, 0)

    def estimate(choice: Mapping[Planner, int]) -> int:
        def of(planner: Planner) -> Footprint:
            point, trains = points[planner][choice[planner]], bool(planner.problem.program.tangents)
            return Footprint(point.peak, point.saved * trains, gradients[planner])

        return upper_bound([of(planner) for planner in calls])

    def seconds(choice: Mapping[Planner, int]) -> float:
        return sum(
            count * points[planner][choice[planner]].seconds for planner, count in counts.items()
        )

    def realised(choice: Mapping[Planner, int]) -> tuple[dict[Planner, Plan], int]:
        plans = {planner: planner.tidiest(index) for planner, index in choice.items()}
        return plans, upper_bound([footprint(plans[planner]) for planner in calls])

    def smallest(path: Sequence[Mapping[Planner, int]]) -> tuple[dict[Planner, Plan], int]:
        """Not always the last, which may pack worse."""
        best = realised(path[-1])
        for choice in reversed(path[:-1]):
            if estimate(choice) < best[1]:
                best = min(best, realised(choice), key=lambda result: result[1])
        return best

    limit, slowest = budget.limit(eager_peak), seconds(chosen) * budget.slowdown
    path = [chosen]
    while True:
        peak, time = estimate(chosen), seconds(chosen)
        if limit is not None and peak <= limit and (result := realised(chosen))[1] <= limit:
            return result
        moves = [
            chosen | {planner: index}
            for planner in counts
            for index in range(chosen[planner] + 1, len(points[planner]))
            if index <= chosen[planner] + 4 or index == len(points[planner]) - 1
        ]
        gains = [(peak - estimate(move)) / max(seconds(move) - time, 1e-9) for move in moves]
        if not moves or max(gains) <= 0:
            return smallest(path)
        best = moves[gains.index(max(gains))]
        if limit is None and seconds(best) > slowest and peak <= eager_peak:
            return realised(chosen)
        chosen = best
        path.append(chosen)
