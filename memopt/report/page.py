"""A report as one HTML file that needs no network. `page.js` draws it from embedded data."""

import html
import json
import string
from importlib import resources
from typing import Any

from . import tables
from .records import Findings, Side
from .trace import CATEGORIES


def _side(report: Findings, name: str, side: Side) -> dict[str, Any]:
    trace = side.trace
    return {
        "name": name,
        "boundary": trace.boundary,
        "peak": trace.peak,
        "peakStep": trace.peak_step,
        "peakPlace": tables.peak_place(report, trace),
        "allocated": side.allocated_bytes,
        "seconds": side.seconds,
        "curves": [trace.curves[category].tolist() for category in CATEGORIES],
        "steps": [(step.op, step.module, int(step.recomputed)) for step in trace.steps],
        "atPeak": tables.tensors_at_peak(report, name, trace)._asdict(),
    }


def _job(report: Findings) -> dict[str, Any]:
    job = report.job
    places = [] if job is None else [("eager", job.eager, True), ("memopt", job.memopt, True)]
    places += [("on the host", job.host, False)] if job and job.host.total else []
    verdict = job and job.verdict
    return {
        "table": tables.whole_job(report)._asdict(),
        "verdict": tables.verdict(job) if job else [],
        "fits": bool(verdict and verdict.fits),
        "memory": verdict and verdict.memory_bytes,
        "parts": tables.PARTS,
        "bars": places,  # each with whether the limit is its own
        "caveats": tables.left_out(report),
    }


def _curve_caption(report: Findings) -> str:
    if not report.tradeoffs:
        return "Nothing was planned, so there are no other budgets to show."
    if not all(point.argument for point in report.tradeoffs):
        return (
            "Other budgets' plans, before packing. Profile again to see which budget selects each."
        )
    if report.job and report.job.host.weights:
        return "Weights stream from the host, which no budget does. So this is the only plan shown."
    times = "Times are modelled, then scaled to this plan's measured time."
    if report.memopt.seconds is None:
        times = (
            "Times are modelled. Libraries' workspaces are estimated, so a plan that has "
            "convolutions may need a somewhat larger budget."
        )
    return f"Each point is the plan that optimize chooses for the budget shown. {times}"


def _data(report: Findings) -> dict[str, Any]:
    placed = [t for t in report.memopt.trace.tensors if t.offset is not None]
    summary = (tables.step, tables.categories)[: 2 if report.job else 1]  # else those lead the page
    return {
        "model": report.model,
        "notes": report.notes,
        "categories": CATEGORIES,
        "job": _job(report),
        "summary": [table(report)._asdict() for table in summary],
        "sides": [_side(report, "eager", report.eager), _side(report, "memopt", report.memopt)],
        "arena": [(t.start, t.stop, t.offset, t.nbytes, t.key, t.module) for t in placed],
        "keyed": report.setting["sharing"] == "module_type",
        "tradeoffs": report.tradeoffs,
        "modules": report.modules,
        "curveCaption": _curve_caption(report),
        "slowdown": report.job and report.job.slowdown,
        "decisions": tables.decisions(report)._asdict(),
    }


def render(report: Findings) -> str:
    def asset(name: str) -> str:
        return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")

    # With no "<" left, nothing in the data can end its script element.
    data = json.dumps(_data(report), separators=(",", ":")).replace("<", "\\u003c")
    return string.Template(asset("page.html")).substitute(
        title=html.escape(tables.title(report)),
        style=asset("page.css"),
        data=data,
        script=asset("chart.js") + asset("page.js"),
    )
