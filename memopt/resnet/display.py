"""What the commands show. Results go to standard output; bars and notices to standard error."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from memopt.terminal import printable

_FIGURES = {
    "loss": "loss {:.3f}",
    "top1": "top-1 {:.2f}%",
    "top5": "top-5 {:.2f}%",
    "mean_iou": "mean IoU {:.2f}%",
    "images_per_second": "{:.0f} img/s",
}
_REFRESH_SECONDS = 0.5  # reading the figures waits for the GPU


def notice(message: str) -> None:
    print(f"memopt: {printable(message)}", file=sys.stderr, flush=True)


def describe(figures: Mapping[str, Any], gap: str = "  ") -> str:
    parts = [form.format(figures[name]) for name, form in _FIGURES.items() if name in figures]
    if figures.get("peak_memory_bytes") is not None:
        parts.append(f"peak {figures['peak_memory_bytes'] / 2**20:.0f} MiB")
    return gap.join(parts)


@contextmanager
def progress_bar(
    title: str, total: int, figures: Callable[[], Mapping[str, Any]], *, show: bool = True
) -> Iterator[Callable[[], None]]:
    """Yields the function that advances it. Only a terminal shows the bar."""
    console = Console(stderr=True)
    if not (show and console.is_terminal):
        yield lambda: None
        return
    columns = (
        TextColumn(title),
        BarColumn(bar_width=None),
        TimeRemainingColumn(compact=True),
        TextColumn("{task.description}"),
    )
    # No refresh thread: a loader that forks while it holds the console's lock would hang.
    with Progress(
        *columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=total)
        shown_at = -_REFRESH_SECONDS

        def advance() -> None:
            nonlocal shown_at
            bar.advance(task)
            if time.monotonic() - shown_at >= _REFRESH_SECONDS:
                bar.update(task, description=describe(figures(), " "), refresh=True)
                shown_at = time.monotonic()

        yield advance


class Skipped:
    """Names each unreadable image the first time it is met, and counts them."""

    def __init__(self) -> None:
        self.named: set[str] = set()
        self.recent: set[str] = set()

    def add(self, reasons: Iterable[str]) -> None:
        for reason in reasons:
            if reason not in self.named:
                notice(f"skipped {reason}")
            self.named.add(reason)
            self.recent.add(reason)

    def take(self) -> set[str]:
        """Those met since the last call."""
        recent, self.recent = self.recent, set()
        return recent


def count_skipped(count: int) -> str:
    return f"{count} unreadable image{'' if count == 1 else 's'} skipped"
