"""What memopt shows on standard error, and names made safe to print."""

import contextlib
import importlib.util
import random
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

# Control characters, line separators, marks that reorder text, and undecodable bytes.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_REDRAW_SECONDS = 0.5  # describing a training step waits for the GPU

Advance = Callable[[int, Callable[[], str]], None]  # takes the count done, and a describer


def printable(text: object) -> str:
    """The text on one line, with control characters written out as Python would escape them."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def notice(message: str) -> None:
    print(f"memopt: {printable(message)}", file=sys.stderr, flush=True)


def progress(
    title: str = "", total: int | None = None, *, plain: str = "", spinner: bool = False
) -> contextlib.AbstractContextManager[Advance]:
    """Return a context that gives `advance(done, describe)`, to show how far the work is.

    In a terminal rich draws a bar or a spinner, and erases it at the end. In a log, or without
    rich, each description is printed through the format `plain`, if there is one.
    """
    if importlib.util.find_spec("rich"):
        seeded = random.getstate()
        from rich.console import Console

        random.setstate(seeded)  # rich draws a number when it is first imported
        if (console := Console(stderr=True)).is_terminal:
            return _drawn(console, title, total, spinner)
    return _printed(plain)


@contextlib.contextmanager
def _printed(form: str) -> Iterator[Advance]:
    def advance(done: int, describe: Callable[[], str]) -> None:
        if form:
            print(form.format(describe()), end="", file=sys.stderr, flush=True)

    try:
        yield advance
    finally:
        if form.startswith("\r"):  # the line that was being rewritten is still open
            print(file=sys.stderr)


@contextlib.contextmanager
def _drawn(console: Any, title: str, total: int | None, spinner: bool) -> Iterator[Advance]:
    from rich import progress as parts

    columns: list[str | parts.ProgressColumn]
    if spinner:
        columns = [parts.SpinnerColumn(), "{task.description}", parts.TimeElapsedColumn()]
    else:
        columns = [title, parts.BarColumn(None), parts.TimeRemainingColumn(compact=True)]
        columns.append("{task.description}")
    # A bar has no thread to refresh it: a loader that forks while that holds a lock would hang.
    with parts.Progress(
        *columns,
        console=console,
        transient=True,
        auto_refresh=spinner,
        refresh_per_second=1 / _REDRAW_SECONDS,
        redirect_stdout=spinner,
    ) as display:
        task, drawn_at = display.add_task("", total=total), -_REDRAW_SECONDS

        def advance(done: int, describe: Callable[[], str]) -> None:
            nonlocal drawn_at
            if spinner or time.monotonic() - drawn_at >= _REDRAW_SECONDS:
                display.update(task, completed=done, description=describe(), refresh=True)
                drawn_at = time.monotonic()

        yield advance
