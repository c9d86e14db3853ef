"""Markdown tables from one card's rows of whole loops."""

from collections.abc import Iterable, Iterator

from bench import verdicts
from bench.jobs import LOOPS
from bench.rows import Row, is_loop
from bench.tables import (
    Results,
    failure,
    failures,
    judged,
    markdown,
    provenance,
    titled,
    with_figures,
)

_HEADLINE = {  # by loop, the method that the README shows
    "chat-lora": "memopt@2GiB",
    "llama8b-lora": "cap@4GiB",
    "llama8b": "cap@8GiB",
}
_TUNED = "liger+checkpoint"


def results_of(rows: Iterable[Row]) -> Results:
    results: Results = {name: {} for name in LOOPS}
    for row in sorted(filter(is_loop, rows), key=verdicts.is_ours):
        results.setdefault(row["case"], {})[row["contender"]] = row
    measured = {name: judged(each) for name, each in results.items() if name in LOOPS and each}
    return measured if any(map(with_figures, measured.values())) else {}


def _figures(row: Row) -> tuple[str, str]:
    if "error" in row:
        return failure(row), "-"
    return f"{row['reserved_bytes'] / 2**30:.1f}", f"{row['seconds'] * 1e3:,.0f}"


def summary(results: Results) -> str:
    lines = []
    for name, rows in results.items():
        base = verdicts.reference(rows)
        for index, (method, row) in enumerate(rows.items()):
            rest = ["-", "-", "-"]
            if "error" not in row:
                set_up = f"{row['setup_seconds']:.0f}" if row["cold"] else "-"
                checked = "not compared" if base is None else base["contender"]
                rest = [f"{row['host_bytes'] / 2**30:.0f}", set_up, "-" if row is base else checked]
            title = "" if index else f"`{name}`: {LOOPS[name].title}"
            lines.append([title, method, *_figures(row), *rest])
    header = ["loop", "method", "reserved GiB", "ms a step", "host GiB", "set-up s", "agrees with"]
    return markdown(header, lines, left=2)


def losses(results: Results) -> str:
    """Every peer that is faster or smaller than one of memopt's rows."""
    lines = []
    for name, every in results.items():
        rows = with_figures(every)
        peers = {method: row for method, row in rows.items() if not verdicts.is_ours(row)}
        for method in (each for each in rows if each not in peers):
            faults = [
                f"{rows[method][key] / row[key]:.2f} times the {what} of {peer}"
                for key, what in (("seconds", "time"), ("reserved_bytes", "memory"))
                for peer, row in peers.items()
                if row[key] < rows[method][key]
            ]
            if faults:
                lines.append([name, method, "; ".join(faults)])
    return markdown(["loop", "method", "it takes"], lines, left=3)


def headline(results: Results) -> str:
    """For the README."""
    lines = []
    for name, method in _HEADLINE.items():
        if {method, _TUNED} <= (rows := results.get(name, {})).keys():
            option = method.replace("cap@", 'memory="').replace("memopt@", 'budget="')
            cells = (" / ".join(_figures(rows[each])) for each in (method, _TUNED))
            lines.append([LOOPS[name].title, f'`{option}"`', *cells])
    header = ["All reserved GiB / ms a step", "Option", "memopt", "Liger with checkpointing"]
    return markdown(header, lines, left=2)


def sections(results: Results) -> Iterator[str]:
    if results:
        yield from titled(
            {
                "Whole loops": f"{provenance(results)}\n\n{summary(results)}",
                "Where memopt loses in whole loops": losses(results),
                "Loops that failed": failures(results),
            }
        )
