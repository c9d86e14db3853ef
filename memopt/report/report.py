"""`Report`, and its JSON form."""

import html
import json
import os
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

from ..atomic import atomic_write
from ..sizes import format_bytes
from ..terminal import printable
from . import dot, loading, page, text
from .records import Decision, ModuleRow, Side, Tradeoff

FORMAT, VERSION = "memopt-report", 1
MOST_BYTES = 256 << 20  # of JSON to load


@dataclass(frozen=True, repr=False)
class Report:
    """What `profile` found. It prints as tables, and shows in a notebook as its HTML page.

    `eager`, `memopt`, `resident`, `modules`, `decisions` and `notes` are public.
    """

    model: str
    setting: dict[str, Any]
    resident: dict[str, int]
    eager: Side
    memopt: Side
    modules: tuple[ModuleRow, ...]
    decisions: tuple[Decision, ...]
    tradeoffs: tuple[Tradeoff, ...]
    notes: tuple[str, ...]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .html page, .json data that `load` reads, or a .dot graph, all or nothing."""
        if (suffix := Path(path).suffix[1:].lower()) not in WRITERS:
            raise ValueError(
                f"Cannot tell the format of {os.fspath(path)!r}: end it in .html, .json or .dot"
            )
        write(self, suffix, Path(path))

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Report":
        """Read a report that was saved as .json, of at most 256 MiB."""
        name = printable(os.fspath(path))
        not_ours = f"{name} is not a memopt report saved as .json"
        with open(path, "rb") as file:
            # A pipe or a device has no size to go by.
            too_large = os.fstat(file.fileno()).st_size > MOST_BYTES
            if too_large or len(content := file.read(MOST_BYTES + 1)) > MOST_BYTES:
                raise ValueError(f"{name} is over the limit for a report, {MOST_BYTES >> 20} MiB")
        try:
            data = json.loads(content)
            version = data["version"] if data["format"] == FORMAT else None
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise ValueError(not_ours) from error
        if not isinstance(version, int):
            raise ValueError(not_ours)
        if version > VERSION:
            raise ValueError(
                f"{name} was saved by a newer memopt (format {version}). Upgrade memopt"
            )
        try:
            report = loading.read(Report, data, "report")
            loading.check(report)
        except ValueError as error:
            raise ValueError(f"{name} is damaged: {printable(error)}") from None
        return report

    def _json(self) -> str:
        data = {"format": FORMAT, "version": VERSION} | vars(self)
        data |= {"eager": self.eager.to_dict(), "memopt": self.memopt.to_dict()}
        for name in ("modules", "decisions", "tradeoffs"):
            data[name] = [row._asdict() for row in getattr(self, name)]
        # The budget may be any kind of number, such as NumPy's.
        return json.dumps(data, default=lambda n: int(n) if isinstance(n, Integral) else float(n))

    def __repr__(self) -> str:
        eager, ours = (format_bytes(side.predicted_bytes) for side in (self.eager, self.memopt))
        return f"<Report on {printable(self.model)}: eager {eager}, memopt {ours}, as predicted>"

    def __str__(self) -> str:
        return text.render(self)

    def __rich__(self) -> Any:
        return text.renderable(self)

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and scripts apart from the notebook's.
        return (
            '<iframe sandbox="allow-scripts" style="width: 100%; height: 800px; border: 0" '
            f'srcdoc="{html.escape(page.render(self))}"></iframe>'
        )


WRITERS = {"html": page.render, "json": Report._json, "dot": dot.render}


def write(report: Report, form: str, path: Path) -> None:
    content = WRITERS[form](report).encode()
    with atomic_write(path) as file:
        file.write(content)
