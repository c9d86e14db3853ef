"""`Report`: what `profile` found, to print, save and load."""

import html
import json
import os
from pathlib import Path
from typing import Any

from ..atomic import atomic_write
from ..sizes import format_bytes
from ..terminal import printable
from . import dot, json_form, page, text
from .records import Findings

MOST_BYTES = 256 << 20  # of JSON to load


class Report(Findings):
    """What `profile` found. It prints as tables, and shows in a notebook as its HTML page.

    `eager`, `memopt`, `resident`, `modules`, `decisions`, `notes`, `job` and `fits` are public.
    """

    @property
    def fits(self) -> bool | None:
        """Whether the job fits with memopt. None unless it was given `memory` or a card."""
        return self.job.verdict.fits if self.job and self.job.verdict else None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .html page, .json data that `load` reads, or a .dot diagram, all or nothing."""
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
            version = data["version"] if data["format"] == json_form.FORMAT else None
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise ValueError(not_ours) from error
        if not isinstance(version, int):
            raise ValueError(not_ours)
        if version > json_form.VERSION:
            raise ValueError(
                f"{name} was saved by a newer memopt (format {version}). Upgrade memopt"
            )
        try:
            report = json_form.read(Report, data, "report", version)
            json_form.check(report)
        except ValueError as error:
            raise ValueError(f"{name} is damaged: {printable(error)}") from None
        return report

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


WRITERS = {"html": page.render, "json": json_form.render, "dot": dot.render}


def write(report: Report, form: str, path: Path) -> None:
    content = WRITERS[form](report).encode()
    with atomic_write(path) as file:
        file.write(content)
