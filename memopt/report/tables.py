"""A report's tables as rows of strings, for the terminal and for the page."""

from typing import NamedTuple

from ..sizes import format_bytes, format_needed
from ..terminal import printable
from .records import ACTIONS, Findings, Job, by_type
from .trace import CATEGORIES, Trace

PARTS = (
    *("weights", "gradients", "optimizer state", "activations"),
    *("optimizer's temporaries", "allocator's gaps"),
)
_ALWAYS_LISTED = 4


class Table(NamedTuple):
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]
    align: str  # "<" or ">" for each column


def title(report: Findings) -> str:
    setting = report.setting
    parts = [report.model, setting["mode"], setting["inputs"]]
    parts += [f"{setting['autocast']} autocast"] * bool(setting["autocast"])
    parts += [f"budget {setting['budget']}"] * (setting["budget"] is not None)
    parts += [f"memory {setting['memory']}"] if setting.get("memory") else []
    parts += [f"{calls} micro-batches"] if (calls := setting.get("accumulate", 1)) != 1 else []
    return printable(f"{', '.join(parts)}, on {setting['device']}")


def module_name(report: Findings, number: int) -> str:
    return report.modules[number].path or report.model


def _compared(
    name: str, eager: float | None, ours: float | None, unit: str = ""
) -> tuple[str, ...]:
    def shown(value: float | None) -> str:
        if value is None:
            return "-"
        return f"{value * 1e3:.1f} ms" if unit == "s" else format_bytes(value)

    ratio = f"{ours / eager:.2f}x" if eager and ours is not None else ""
    return name, shown(eager), shown(ours), ratio


def step(report: Findings) -> Table:
    eager, ours = report.eager, report.memopt
    figures = [
        ("predicted peak", eager.predicted_bytes, ours.predicted_bytes, ""),
        ("measured peak, allocated", eager.allocated_bytes, ours.allocated_bytes, ""),
        ("measured peak, reserved", eager.reserved_bytes, ours.reserved_bytes, ""),
        ("measured time", eager.seconds, ours.seconds, "s"),
    ]
    rows = [_compared(*row) for row in figures if row[1:3] != (None, None)]
    return Table(("One step", "eager", "memopt", "ratio"), rows, "<>>>")


def categories(report: Findings) -> Table:
    eager, ours = report.eager.categories, report.memopt.categories
    on_host = report.job and report.job.host.weights  # the whole job's table then tells them apart
    figures = [] if on_host else [(name, size, size) for name, size in report.resident.items()]
    figures += [(name, eager[name], ours[name]) for name in CATEGORIES]
    figures.append(("total", sum(row[1] for row in figures), sum(row[2] for row in figures)))
    rows = [_compared(*row)[:3] for row in figures if row[1] or row[2]]
    return Table(("At the predicted peak", "eager", "memopt"), rows, "<>>")


def whole_job(report: Findings) -> Table:
    """A report of format 1 has only what was there at the step's peak."""
    if (job := report.job) is None:
        return categories(report)
    header = ["The whole job", "eager", "memopt", *["and on the host"] * bool(job.host.total)]
    places = (job.eager, job.memopt, job.host)[: len(header) - 1]
    rows = [
        (name, *map(format_bytes, sizes))
        for name, *sizes in zip(PARTS, *places)
        if any(sizes) or name not in PARTS[_ALWAYS_LISTED:]
    ]
    rows.append(("total", *(format_needed(each.total) for each in places)))
    return Table(tuple(header), rows, "<>>>"[: len(header)])


def left_out(report: Findings) -> list[str]:
    """A sentence, if the job's figures lack the optimizer's state."""
    counted = report.setting.get("optimizer") or report.resident.get("optimizer state")
    if counted or report.setting["mode"] != "training":
        return []
    return [
        "Optimizer state is left out. Adam's takes twice the trained weights. To count it, give "
        "optimizer= or --optimizer."
    ]


def verdict(job: Job) -> list[str]:
    """Sentences. The last is the line to paste, or else says what would fit."""
    if (found := job.verdict) is None:
        return []
    memory = format_bytes(found.memory_bytes)
    needs = f"It needs {format_needed(job.eager.total)}."
    eager = (
        f"eager fits in {memory}."
        if found.eager_fits
        else f"eager does not fit in {memory}. {needs}"
    )
    if not found.fits:
        return [eager, f"memopt does not fit in {memory}.", found.advice]
    host = f", with {format_needed(job.host.total)} on the host" * bool(job.host.total)
    pace = (
        f" Expect a step to take about {job.slowdown:.2g} times eager's time."
        if job.slowdown
        else ""
    )
    return [eager, f"memopt fits in {memory}{host}.{pace}", found.advice]


def module_types(report: Findings, limit: int) -> Table:
    rows = [
        _compared(row.type, row.eager_at_peak, row.memopt_at_peak)[:3]
        for row in by_type(report.modules)[:limit]
    ]
    return Table(("By module type", "eager", "memopt"), rows, "<>>")


def peak_place(report: Findings, trace: Trace) -> str:
    at = trace.steps[trace.peak_step]
    half = "forward" if trace.peak_step < trace.boundary else "backward"
    return f"{at.op} in {module_name(report, at.module)}, during {half}"


def tensors_at_peak(report: Findings, side: str, trace: Trace, limit: int | None = None) -> Table:
    rows: list[tuple[str, ...]] = [
        (module_name(report, t.module), trace.steps[t.start].op, t.category, format_bytes(t.nbytes))
        for t in trace.at_peak[:limit]
    ]
    return Table((f"Alive at {side}'s peak", "made by", "category", "size"), rows, "<<<>")


def decisions(report: Findings, limit: int | None = None) -> Table:
    """`limit` is for each action. What ran eagerly is always listed in full."""
    rows: list[tuple[str, ...]] = []
    for action in ACTIONS:
        found = [each for each in report.decisions if each.action == action]
        for each in found[: None if action == "eager" else limit]:
            figures = (str(len(each.modules)), format_bytes(each.nbytes))
            rows.append((action, each.what, *(figures if each.modules else ("", "")), each.why))
    return Table(("Done", "to", "times", "results", "why"), rows, "<<>><")
