"""Markdown tables from one card's rows of single steps."""

from collections.abc import Iterable, Iterator, Sequence

from bench import contenders, verdicts
from bench.cases import Case
from bench.rows import Row, is_loop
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
    for row in sorted((row for row in rows if not is_loop(row)), key=place):
        results.setdefault(row["case"], {})[row["contender"]] = row
    return {case: judged(each) for case, each in results.items() if verdicts.reference(each)}


def judged(rows: dict[str, Row]) -> dict[str, Row]:
    """One case's rows. Each that has a fault gets it as its error."""
    base = verdicts.reference(rows)
    found = {name: "; ".join(verdicts.faults(row, base)) for name, row in rows.items()}
    return {
        name: row | {"error": found[name]} if found[name] else row for name, row in rows.items()
    }


def with_figures(rows: dict[str, Row]) -> dict[str, Row]:
    return {name: row for name, row in rows.items() if "error" not in row}


def ratios(row: Row, eager: Row) -> tuple[float, float]:
    time = row["seconds"] / row.get("eager_seconds", eager["seconds"])
    return row["allocated_bytes"] / eager["allocated_bytes"], time


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> str:
    """Nothing, if there are no rows. The first `left` columns are text."""
    body = list(rows)
    rule = ["---"] * left + ["---:"] * (len(header) - left)
    lines = ("| " + " | ".join(map(str, row)) + " |" for row in (header, rule, *body))
    return "\n".join(lines) if body else ""


def _mib(nbytes: int | None) -> str:
    return "-" if nbytes is None else f"{nbytes / 2**20:.0f}"


def failure(row: Row) -> str:
    words = {
        "BudgetError": "too small",
        "CapError": "too small",
        "OutOfMemoryError": "does not fit",
    }
    return words.get(row["error"].partition(":")[0], "failed")


def _cell(row: Row | None, eager: Row) -> str:
    if row is None:
        return "-"
    if "error" in row:
        return failure(row)
    return "{:.2f} / {:.2f}".format(*ratios(row, eager))


def summary(results: Results, inference: bool) -> str:
    cases = {
        name: rows
        for name, rows in results.items()
        if (case := Case.parse(name)).inference == inference and case.workload not in OPTIMIZE_NET
    }
    usual = Case("convnext_tiny", None, inference).usual_contenders()[1:]
    usual.insert(usual.index("memopt"), "reduce-overhead")
    columns = [name for name in usual if any(name in rows for rows in cases.values())]
    lines = []
    for name, rows in cases.items():
        eager = rows["eager"]
        figures = f"{_mib(eager['allocated_bytes'])}, {eager['seconds'] * 1e3:.1f}"
        cells = (_cell(rows.get(column), eager) for column in columns)
        lines.append([name.removesuffix("/inference"), eager["batch"], figures, *cells])
    return markdown(["workload", "batch", "eager MiB, ms", *columns], lines)


def losses(results: Results) -> str:
    lines = [
        [case, *each] for case, rows in results.items() for each in _losses(with_figures(rows))
    ]
    return markdown(["case", "contender", "how it loses", "memory / time"], lines, left=3)


def _losses(rows: dict[str, Row]) -> Iterator[tuple[str, str, str]]:
    """Each of memopt's rows that loses to eager or a peer, and each peer that none can match."""
    eager = rows["eager"]
    found = {name: ratios(row, eager) for name, row in rows.items()}
    ours = [name for name, row in rows.items() if verdicts.is_ours(row)]
    peers = [name for name in rows if name not in (*ours, "eager")]
    for name in ours:
        (memory, time), row = found[name], rows[name]
        faults = ["slower than eager"] * (time > 1) + ["larger than eager"] * (memory > 1)
        if (row["reserved_bytes"] or 0) > (eager["reserved_bytes"] or 0):
            faults.append("reserves more than eager")
        if (share := verdicts.share_of_budget(row, eager)) > 1:
            faults.append(f"{share - 1:.1%} above its budget")
        better = (p for p in peers if found[p][0] <= memory and found[p][1] <= time)
        faults += [f"{peer} is smaller and faster" for peer in better]
        if faults:
            yield name, "; ".join(faults), _cell(row, eager)
    for peer in peers if ours else ():
        for index, word in enumerate(("smaller", "faster")):
            best = min(ours, key=lambda name: found[name][index])
            if found[peer][index] < found[best][index]:
                theirs = f"{peer} ({_cell(rows[peer], eager)})"
                yield (
                    best,
                    f"{theirs} is {word} than all of memopt's rows",
                    _cell(rows[best], eager),
                )


def headline(results: Results) -> str:
    """For the README."""
    titles = {"resnet50": "ResNet-50", "vit_b_16": "ViT-B/16", "gpt2": "GPT-2"}
    columns = {
        "memopt": "memopt",
        "memopt@0.25": "memopt, `budget=0.25`",
        "compile@0.5": "`torch.compile`, memory budget 0.5",
        "checkpoint": "Checkpointing",
    }
    lines = [
        [f"{title}, batch {rows['eager']['batch']}"]
        + [_cell(rows.get(name), rows["eager"]) for name in columns]
        for case, title in titles.items()
        if (rows := results.get(case))
    ]
    return markdown(["Step memory / time, as ratios to eager", *columns.values()], lines)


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
    return markdown(header, lines, left=3)


def offload(results: Results) -> str:
    lines = []
    for case, rows in results.items():
        for budget in (n.removeprefix("offload") for n in rows if n.startswith("offload")):
            pair = (_cell(rows.get(name + budget), rows["eager"]) for name in ("memopt", "offload"))
            lines.append([case, budget[1:] or "default", *pair])
    return markdown(["case", "budget", "without", "with offload"], lines, left=2)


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
    return markdown([*header, "saved against eager", "optimize-net against Torch7"], lines, 2)


def set_up(results: Results) -> str:
    """Only of rows that had empty caches, and the machine to themselves."""
    lines = []
    for case, rows in results.items():
        found = (row for row in with_figures(rows).values() if row.get("cold"))
        alone = {row["contender"]: row for row in found if row["warm_ups_at_once"] == 1}
        times = [alone.get(name, {}).get("setup_seconds") for name in ("memopt", "compile")]
        if any(times):
            lines.append([case, *("-" if each is None else f"{each:.0f}" for each in times)])
    return markdown(["case", "memopt, s", "compile, s"], lines)


def details(results: Results) -> str:
    kinds, lines = ("predicted", "allocated", "kept", "reserved"), []
    for case, rows in results.items():
        for name, row in with_figures(rows).items():
            sizes = (_mib(row.get(f"{kind}_bytes")) for kind in kinds)
            spread = (row["slowest_seconds"] - row["fastest_seconds"]) / row["seconds"]
            times = f"{row['seconds'] * 1e3:.1f}", f"{spread:.0%}", f"{row['setup_seconds']:.0f}"
            lines.append([case, name, *sizes, *times])
    sizes_header = [f"{kind} MiB" for kind in kinds]
    return markdown(["case", "contender", *sizes_header, "ms", "spread", "set-up s"], lines, 2)


def failures(results: Results) -> str:
    failed = (row for rows in results.values() for row in rows.values() if "error" in row)
    lines = ([row["case"], row["contender"], row["error"].replace("|", "/")] for row in failed)
    return markdown(["case", "contender", "why"], lines, left=3)


def provenance(results: Results) -> str:
    """Where and when the rows were measured, and in which ways the peers were not at their best."""
    rows = [row for each in results.values() for row in each.values() if "versions" in row]
    used = (
        f"{name} {version}"
        for row in rows
        for name, version in row["versions"].items()
        if name != "memopt" or verdicts.is_ours(row)
    )
    versions = sorted(set(used))
    dates = sorted({row["date"] for row in rows})
    text = f"Measured on {rows[0]['card']} with {', '.join(versions)}, on {' and '.join(dates)}."
    peers = [
        row for row in rows if not verdicts.is_ours(row) and "overhead" not in row["contender"]
    ]
    if plain := sum(not row.get("expandable_segments") for row in peers):
        text += f" {'The' if plain == len(peers) else 'Some'} peers had the default allocator."
    return text


def sections(results: Results) -> Iterator[str]:
    yield (
        f"{provenance(results)} A pair of figures is step memory / step time, as ratios to eager. "
        "A dash was not measured."
    )
    yield from titled(
        {
            "Training": summary(results, inference=False),
            "Inference": summary(results, inference=True),
            "Where memopt loses": losses(results),
            "Pairs that failed": failures(results),
            "Set-up": set_up(results),
            "What sharing alone saves": sharing(results),
            "What offload buys": offload(results),
            "optimize-net's cases": optimize_net(results),
        }
    )


def titled(tables: dict[str, str]) -> Iterator[str]:
    return (f"### {title}\n\n{table}" for title, table in tables.items() if table)
