"""A report in the terminal: with rich if it is installed, and else as plain columns."""

import importlib.util
import io
import shutil
from typing import Any

from ..terminal import printable
from . import tables
from .records import Findings


def _sections(report: Findings) -> list[tables.Table]:
    sections = [
        tables.step(report),
        tables.categories(report),
        tables.module_types(report, 5),
        tables.tensors_at_peak(report, "memopt", report.memopt.trace, 3),
        tables.decisions(report, 2),
    ]
    if report.job and report.job.verdict:  # the user asked about the job, and not about tensors
        sections = [tables.step(report), tables.decisions(report, 1), tables.whole_job(report)]
    return [
        section._replace(rows=[tuple(map(printable, row)) for row in section.rows])
        for section in sections
        if section.rows
    ]


def _footer(report: Findings) -> list[str]:
    if report.job and (verdict := tables.verdict(report.job)):
        return [printable(line) for line in (*report.notes, *[""] * bool(report.notes), *verdict)]
    sides = (("Eager", report.eager), ("memopt", report.memopt))
    peaks = [f"{name} peaks at {tables.peak_place(report, side.trace)}." for name, side in sides]
    return [printable(line) for line in (*peaks, *tables.left_out(report), *report.notes)]


def renderable(report: Findings) -> Any:
    from rich import box
    from rich.console import Group
    from rich.table import Column, Table
    from rich.text import Text  # unlike a str, never read as markup

    parts: list[Any] = [Text(tables.title(report), style="bold"), Text()]
    for section in _sections(report):
        columns = (
            Column(name, justify="left" if align == "<" else "right", overflow="fold")
            for name, align in zip(section.header, section.align)
        )
        table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for row in section.rows:
            table.add_row(*map(Text, row))
        parts += [table, Text()]
    return Group(*parts, *map(Text, _footer(report)))


def render(report: Findings) -> str:
    if importlib.util.find_spec("rich") is None:
        blocks = [tables.title(report), *map(_plain, _sections(report))]
        return "\n\n".join([*blocks, "\n".join(_footer(report))])
    from rich.console import Console

    file, width = io.StringIO(), shutil.get_terminal_size((100, 24)).columns
    Console(file=file, width=width, color_system=None, force_jupyter=False).print(
        renderable(report)
    )
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())


def _plain(table: tables.Table) -> str:
    rows = [table.header, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join(
        "   ".join(f"{c:{a}{w}}" for c, a, w in zip(row, table.align, widths)).rstrip()
        for row in rows
    )
