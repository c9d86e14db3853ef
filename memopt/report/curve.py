"""The plans that other budgets select, each found by asking the planner for that budget."""

from collections.abc import Iterator

import numpy as np

from ..driver.forecast import Forecast, own_peak
from ..plan.plan import StepPlan
from ..sizes import format_needed, parse_bytes
from .records import Tradeoff

# Each candidate is a simulation of the whole step. Below the chosen plan the curve ends after so
# many simulated instructions, as a 1202-layer network would otherwise take minutes more.
USUAL_EFFORT = 600_000
_PACKING = 12  # simulations that take as long as packing one plan
_MOST_POINTS = 10
_UNPACKED = 1.02  # a budget is this much above a candidate's peak, as packing leaves gaps


def argument(name: str, value: object) -> str:
    """As it is written in a call."""
    return f'{name}="{value}"' if isinstance(value, str) else f"{name}={value}"


def tradeoffs(forecast: Forecast, chosen_by: str, effort: int) -> tuple[Tradeoff, ...]:
    """The forecast's own plan is one of them. `chosen_by` is the argument that selected it."""
    peak, seconds = forecast.peak_bytes, forecast.seconds or 1.0
    found = {(peak, 1.0): chosen_by}
    for budget, plan in _plans(forecast, effort) if effort and not forecast.streams else ():
        if (key := (own_peak(plan), plan.seconds / seconds)) not in found or key == (peak, 1.0):
            found[key] = argument("budget", budget)
    points = (Tradeoff(*key, key == (peak, 1.0), text) for key, text in found.items())
    return tuple(sorted(points))


def _plans(forecast: Forecast, effort: int) -> Iterator[tuple[str, StepPlan]]:
    length = sum(len(plan.schedule.instructions) for plan in forecast.plans)
    peaks, effort_left = [], effort
    for peak in forecast.candidate_peaks():
        peaks.append(peak)
        if (effort_left := effort_left - length * (peak < forecast.peak_bytes)) <= 0:
            break
    count = min(_MOST_POINTS, max(2, effort // (_PACKING * length)))
    aims = np.geomspace(max(1, peaks[0]), max(1, peaks[-1]), count)
    nearest = dict.fromkeys(min(peaks, key=lambda peak: abs(peak - aim)) for aim in aims)
    if effort_left > 0:
        yield _tightened(forecast, "min", forecast.under("min"))
    # The fastest plan comes first, whatever its gaps.
    limits = [2 * peaks[0], *(_UNPACKED * peak for peak in nearest), forecast.peak_bytes]
    for budget in dict.fromkeys(map(_enough_for, limits)):
        if (plan := forecast.under(budget)).peak_bytes <= (parse_bytes(budget) or 0):
            yield _tightened(forecast, budget, plan)


def _enough_for(nbytes: float) -> str:
    return format_needed(max(1024, int(nbytes))).replace(" ", "")


def _tightened(forecast: Forecast, budget: str, plan: StepPlan) -> tuple[str, StepPlan]:
    """The plan's own peak is its budget, if that selects it too."""
    other = forecast.under(tight := _enough_for(plan.peak_bytes))
    same = (other.peak_bytes, other.seconds) == (plan.peak_bytes, plan.seconds)
    return tight if same else budget, plan
