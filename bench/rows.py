"""The file of measurements: one row for each card, case and contender.

Version 1 had only rows of single steps. Version 2 adds those of whole loops.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

FORMAT, VERSION = "memopt-bench", 2
Row = dict[str, Any]


def is_loop(row: Row) -> bool:
    return row.get("kind") == "loop"


def load(path: Path) -> list[Row]:
    try:
        data = json.loads(path.read_text())
        version, rows = data["version"], data["rows"]
        ours = data["format"] == FORMAT
    except (ValueError, KeyError, TypeError):
        ours = False
    if not ours:
        raise ValueError(f"{path} does not hold rows of memopt's benchmark suite")
    if version > VERSION:
        raise ValueError(f"{path} is from a newer suite (format {version})")
    return rows


def merged(rows: Iterable[Row]) -> list[Row]:
    """A later row replaces an earlier one of the same card, case and contender."""
    return list({(row["card"], row["case"], row["contender"]): row for row in rows}.values())


def joined(earlier: list[Row], later: list[Row]) -> list[Row]:
    """Two runs' rows. A step's time is compared with eager's in its own run, so it keeps that."""

    def eagers(rows: list[Row]) -> dict[tuple[str, str], float]:
        timed = (row for row in rows if "seconds" in row and not is_loop(row))
        return {_case(row): row["seconds"] for row in timed if row["contender"] == "eager"}

    before, replaced = eagers(earlier), eagers(later)
    kept = (
        {"eager_seconds": before[_case(row)]} | row
        if _case(row) in before and _case(row) in replaced
        else row
        for row in earlier
    )
    return merged([*kept, *later])


def _case(row: Row) -> tuple[str, str]:
    return row["card"], row["case"]


def add(path: Path, new: Iterable[Row]) -> None:
    """The file is whole at every moment, so a run that is killed keeps what it measured."""
    rows = merged([*(load(path) if path.exists() else []), *new])
    lines = ",\n".join(json.dumps(row) for row in rows)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(f'{{"format": "{FORMAT}", "version": {VERSION}, "rows": [\n{lines}\n]}}\n')
    partial.replace(path)
