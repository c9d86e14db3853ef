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


def add(path: Path, new: Iterable[Row]) -> None:
    """The file is whole at every moment, so a run that is killed keeps what it measured."""
    rows = merged([*(load(path) if path.exists() else []), *new])
    lines = ",\n".join(json.dumps(row) for row in rows)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(f'{{"format": "{FORMAT}", "version": {VERSION}, "rows": [\n{lines}\n]}}\n')
    partial.replace(path)
