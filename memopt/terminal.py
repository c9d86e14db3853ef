"""What memopt shows on standard error, and names made safe to print."""

import random
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from torch.utils.data import DataLoader

# Control characters, line separators, marks that reorder text, and undecodable bytes.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_REDRAW_SECONDS = 0.5  # describing a training step waits for the GPU
_T = TypeVar("_T")


def printable(text: object) -> str:
    """The text on one line, with control characters written out as Python would escape them."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def notice(message: str) -> None:
    print(f"memopt: {printable(message)}", file=sys.stderr, flush=True)


def tracked(
    batches: DataLoader[_T], title: str, describe: Callable[[], str] = str, *, shown: bool = True
) -> Iterator[_T]:
    """Yield the batches. In a terminal rich draws a bar meanwhile, and erases it at the end."""
    seeded = random.getstate()
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeRemainingColumn

    random.setstate(seeded)  # rich draws a number when it is first imported
    if not (shown and (console := Console(stderr=True)).is_terminal):
        yield from batches
        return
    columns = title, BarColumn(None), TimeRemainingColumn(compact=True), "{task.description}"
    # No thread refreshes the bar: a loader that forks while that holds a lock would hang.
    with Progress(
        *columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False
    ) as bar:
        task, drawn_at = bar.add_task("", total=len(batches)), -_REDRAW_SECONDS
        for done, batch in enumerate(batches, 1):
            yield batch
            if time.monotonic() - drawn_at >= _REDRAW_SECONDS:
                bar.update(task, completed=done, description=describe(), refresh=True)
                drawn_at = time.monotonic()
