"""Markdown tables from the rows of one card."""

from collections.abc import Iterable, Iterator, Sequence

from bench import contenders
from bench.cases import Case
from bench.rows import Row
from bench.workloads import OPTIMIZE_NET, RECIPES

Results = dict[str, dict[str, Row]]  # by case, then by contender

# The total savings that optimize-net reported, in percent: inference, training.
_PUBLISHED = {
    "alexnet": (62, 15),
    "vgg_a": (54, 22),
    "googlenet": (54, 20),
    "cifar_resnet110": (96, 36),
}
_POLICIES = {"unshared": "none", "keyed": "module_type", "memopt": "packed"}


def results_of(rows: Iterable[Row]) -> Results:
    """Ratios need eager's row, so a case without one is left out."""

    def place(row: Row) -> tuple[object, ...]:
        case, (name, budget) = Case.parse(row["case"]), contenders.parse(row["contender"])
        looseness = 2 if budget is None else 0 if budget == "min" else float(budget)
        workload = list(RECIPES).index(case.workload)
        return workload, case.batch or 0, case.inference, contenders.NAMES.index(name), -looseness

    results: Results = {}
    for row in sorted(rows, key=place):
        results.setdefault(row["case"], {})[row["contender"]] = row
    return {case: each for case, each in results.items() if "eager" in with_figures(each)}


def with_figures(rows: dict[str, Row]) -> dict[str, Row]:
    return {name: row for name, row in rows.items() if "error" not in row}


def ratios(row: Row, eager: Row) -> tuple[float, float]:
    return row["allocated_bytes"] / eager["allocated_bytes"], row["seconds"] / eager["seconds"]


def _markdown(header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> str:
    """Nothing, if there are no rows. The first `left` columns are text."""
    body = list(rows)
    rule = ["---"] * left + ["---:"] * (len(header) - left)
    lines = ("| " + " | ".join(map(str, row)) + " |" for row in (header, rule, *body))
    return "\n".join(lines) if body else ""


def _mib(nbytes: int | None) -> str:
    return "-" if nbytes is None else f"{nbytes / 2**20:.0f}"


def _cell(row: Row | None, eager: Row) -> str:
    if row is None:
        return "-"
    if "error" in row:
        return "too small" if row["error"].startswith("BudgetError") else "no result"
    return "{:.2f} / {:.2f}".format(*ratios(row, eager))


def summary(results: Results, inference: bool) -> str:
    cases = {
        name: rows
        for name, rows in results.items()
        if (case := Case.parse(name)).inference == inference and case.workload not in OPTIMIZE_NET
    }
    usual = Case("densenet121", None, inference).usual_contenders()[1:]
    columns = [name for name in usual if any(name in rows for rows in cases.values())]
    lines = []
    for name, rows in cases.items():
        eager = rows["eager"]
        figures = f"{_mib(eager['allocated_bytes'])}, {eager['seconds'] * 1e3:.1f}"
        cells = (_cell(rows.get(column), eager) for column in columns)
        lines.append([name.removesuffix("/inference"), eager["batch"], figures, *cells])
    return _markdown(["workload", "batch", "eager MiB, ms", *columns], lines)


def losses(results: Results) -> str:
    """Every memopt row that is slower or larger than eager's, or that a peer beats on both."""
    lines = []
    for case, rows in results.items():
        found = {name: ratios(row, rows["eager"]) for name, row in with_figures(rows).items()}
        peers = [name for name in found if name.startswith(("checkpoint", "compile"))]
        for name, (memory, time) in found.items():
            if not name.startswith("memopt"):
                continue
            faults = ["slower than eager"] * (time > 1) + ["larger than eager"] * (memory > 1)
            better = (p for p in peers if found[p][0] <= memory and found[p][1] <= time)
            faults += [f"{peer} is smaller and faster" for peer in better]
            if faults:
                lines.append([case, name, "; ".join(faults), _cell(rows[name], rows["eager"])])
    return _markdown(["case", "contender", "how it loses", "memory / time"], lines, left=3)


def sharing(results: Results) -> str:
    lines = []
    for case, every in results.items():
        rows = with_figures(every)
        for budget in (n.removeprefix("unshared") for n in rows if n.startswith("unshared")):
            for name, policy in _POLICIES.items():
                if row := rows.get(name + budget):
                    sizes = _mib(row["allocated_bytes"]), _mib(row["reserved_bytes"])
                    ms = f"{row['seconds'] * 1e3:.1f}"
                    lines.append([case, budget[1:] or "default", policy, *sizes, ms])
    header = ["case", "budget", "sharing", "allocated MiB", "reserved MiB", "ms"]
    return _markdown(header, lines, left=3)


def offload(results: Results) -> str:
    lines = []
    for case, rows in results.items():
        for budget in (n.removeprefix("offload") for n in rows if n.startswith("offload")):
            pair = (_cell(rows.get(name + budget), rows["eager"]) for name in ("memopt", "offload"))
            lines.append([case, budget[1:] or "default", *pair])
    return _markdown(["case", "budget", "without", "with offload"], lines, left=2)


def optimize_net(results: Results) -> str:
    lines = []
    for name, every in results.items():
        case, rows = Case.parse(name), with_figures(every)
        if case.workload not in _PUBLISHED:
            continue
        eager, published = rows["eager"], _PUBLISHED[case.workload][not case.inference]
        resident = eager["resident_bytes"]
        bases = [resident + eager[key] for key in ("all_tensors_bytes", "allocated_bytes")]
        for contender in (each for each in rows if each.startswith(("eager", "memopt"))):
            total = resident + rows[contender]["allocated_bytes"]
            saved = (f"{1 - total / base:.0%}" for base in bases)
            lines.append([name, contender, eager["batch"], _mib(total), *saved, f"{published}%"])
    header = ["case", "contender", "batch", "total MiB", "saved against the sum of all tensors"]
    return _markdown([*header, "saved against eager", "optimize-net against Torch7"], lines, 2)


def details(results: Results) -> str:
    kinds, lines = ("predicted", "allocated", "kept", "reserved"), []
    for case, rows in results.items():
        for name, row in with_figures(rows).items():
            sizes = (_mib(row.get(f"{kind}_bytes")) for kind in kinds)
            spread = (row["slowest_seconds"] - row["fastest_seconds"]) / row["seconds"]
            times = f"{row['seconds'] * 1e3:.1f}", f"{spread:.0%}", f"{row['setup_seconds']:.0f}"
            lines.append([case, name, *sizes, *times])
    sizes_header = [f"{kind} MiB" for kind in kinds]
    return _markdown(["case", "contender", *sizes_header, "ms", "spread", "set-up s"], lines, 2)


def failures(results: Results) -> str:
    failed = (row for rows in results.values() for row in rows.values() if "error" in row)
    lines = ([row["case"], row["contender"], row["error"].replace("|", "/")] for row in failed)
    return _markdown(["case", "contender", "why"], lines, left=3)


def sections(results: Results) -> Iterator[str]:
    rows = [row for each in results.values() for row in with_figures(each).values()]
    versions = sorted({f"{name} {v}" for row in rows for name, v in row["versions"].items()})
    dates = sorted({row["date"] for row in rows})
    yield (
        f"Measured on {rows[0]['card']} with {', '.join(versions)}, on {' and '.join(dates)}. A "
        "pair of figures is step memory / step time, as ratios to eager. A dash was not measured."
    )
    for title, table in {
        "Training": summary(results, inference=False),
        "Inference": summary(results, inference=True),
        "Where memopt loses": losses(results),
        "What sharing alone saves": sharing(results),
        "What offload buys": offload(results),
        "optimize-net's cases": optimize_net(results),
        "Every row": details(results),
        "Pairs with no figures": failures(results),
    }.items():
        if table:
            yield f"### {title}\n\n{table}"
