"""Why a row fails: it has no figures, broke its budget, or computed other numbers than eager."""

import math
from collections.abc import Iterator

from bench import contenders, methods
from bench.jobs import LOOPS
from bench.rows import Row, is_loop
from memopt.plan.budget import Budget
from memopt.sizes import format_bytes, parse_bytes

SLACK = 1.02  # a budget leaves out the batch, and a loss that is computed outside the model
_COMPARED_STEPS = 8  # later ones drift apart from rounding alone
# Of a loss and of a gradient norm.
_CLOSE = (0.003, 0.03)
_OTHER_RANDOM_NUMBERS = (0.03, 0.15)  # `torch.compile` draws its own dropout masks
_OTHER_TARGETS = (0.1, 0.1)


def is_ours(row: Row) -> bool:
    if is_loop(row):
        return methods.is_ours(row["contender"])
    return contenders.parse(row["contender"])[0] in contenders.MEMOPT_OPTIONS


def reference(rows: dict[str, Row]) -> Row | None:
    """Eager's row. Where eager does not fit the card, that of the plainest peer that does."""
    peers = [row for row in rows.values() if "error" not in row and not is_ours(row)]
    if not all(map(is_loop, peers)):
        peers = [row for row in peers if row["contender"] == "eager"]
    return min(peers, key=_strangeness, default=None)


def _strangeness(row: Row) -> list[int]:
    return sorted(map(methods.PEERS.index, methods.parse(row["contender"])), reverse=True)


def _step_bytes(row: Row) -> int:
    return row["allocated_bytes"] - (row["resident_bytes"] if is_loop(row) else 0)


def share_of_budget(row: Row, base: Row | None) -> float:
    """The memory that it took over that which it was given; 0 if there is no such limit."""
    if not is_ours(row):
        return 0.0
    given = row["contender"].partition("@")[2]
    if is_loop(row):
        parts = methods.parse(row["contender"])
        if cap := parse_bytes(parts.get("cap")):
            return row["reserved_bytes"] / cap
        given = parts["memopt"]
    eager = _step_bytes(base) if base and base["contender"] == "eager" else 0
    limit = Budget.parse(given or None).limit(eager)
    return _step_bytes(row) / limit if limit else 0.0


def faults(row: Row, base: Row | None) -> list[str]:
    """`base` is the `reference` of the row's case."""
    if "error" in row:
        return [row["error"]]
    found = list(_other_numbers(row, base or row))
    capped = is_loop(row) and "cap" in methods.parse(row["contender"])
    if (share := share_of_budget(row, base)) > (1 if capped else SLACK):
        took = format_bytes(row["reserved_bytes"] if capped else _step_bytes(row))
        found.append(f"it took {took}, {share - 1:.0%} above its {'cap' if capped else 'budget'}")
    if is_loop(row) and is_ours(row) and _ran_eagerly(row):
        found.append(f"it ran eagerly: {row['eager_calls']}")
    return found


def _ran_eagerly(row: Row) -> bool:
    """Code that samples targets cannot be captured, so such a loop need only be partly planned."""
    return not row["planned_calls"] or (bool(row["eager_calls"]) and not LOOPS[row["case"]].samples)


def _other_numbers(row: Row, base: Row) -> Iterator[str]:
    compiled = any(name in row["contender"] for name in ("compile", "reduce-overhead"))
    tolerances, steps = _OTHER_RANDOM_NUMBERS if compiled else _CLOSE, _COMPARED_STEPS
    if is_loop(row) and LOOPS[row["case"]].samples:
        tolerances, steps = _OTHER_TARGETS, 3
    names = "loss", "gradient norm"
    for name, ours, theirs, tolerance in zip(names, _numbers(row), _numbers(base), tolerances):
        pairs = list(zip(ours, theirs))[:steps]
        if not all(map(math.isfinite, ours)):
            yield f"its {name} is not finite"
        elif odd := [(a, b) for a, b in pairs if abs(a - b) > tolerance * abs(b)]:
            yield f"its {name} is {odd[0][0]:.4g}, and {base['contender']}'s is {odd[0][1]:.4g}"


def _numbers(row: Row) -> tuple[list[float], list[float]]:
    return (
        (row["losses"], row["norms"]) if is_loop(row) else ([row["loss"]], [row["gradient_norm"]])
    )
