"""A report as one HTML file that needs no network. `page.js` draws it from embedded data."""

import html
import json
import string
from importlib import resources
from typing import Any

from . import tables
from .records import Findings, Side, by_type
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


def _data(report: Findings) -> dict[str, Any]:
    placed = [t for t in report.memopt.trace.tensors if t.offset is not None]
    return {
        "model": report.model,
        "notes": report.notes,
        "categories": CATEGORIES,
        "summary": [table(report)._asdict() for table in (tables.step, tables.categories)],
        "sides": [_side(report, "eager", report.eager), _side(report, "memopt", report.memopt)],
        "arena": [(t.start, t.stop, t.offset, t.nbytes, t.key, t.module) for t in placed],
        "keyed": report.setting["sharing"] == "module_type",
        "tradeoffs": report.tradeoffs,
        "modules": report.modules,
        "types": by_type(report.modules),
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
        script=asset("page.js"),
    )
