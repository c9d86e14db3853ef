"""Say what set-up is doing: to the `memopt` logger and, once it takes a while, on a terminal."""

import contextlib
import logging
import math
import shutil
import sys
import threading
import time
from collections.abc import Iterator

from .terminal import printable

logger = logging.getLogger("memopt")

_QUIET_SECONDS = 2.0  # before the line appears; activities that are nearer than this count as one
_REDRAW_SECONDS = 0.25


@contextlib.contextmanager
def doing(what: str) -> Iterator[None]:
    what, began = printable(what), time.monotonic()
    logger.info("%s", what)
    # Whoever has redirected the stream, as rich's displays do, is drawing on it.
    on_terminal = sys.stderr is sys.__stderr__ and sys.stderr is not None and sys.stderr.isatty()
    with _line.showing(what) if on_terminal else contextlib.nullcontext():
        yield
    logger.debug("%s took %.2f s", what, time.monotonic() - began)


class _Line:
    """It names the innermost activity, and is erased before the model's own code can print."""

    def __init__(self) -> None:
        self.activities: list[str] = []
        self.began = self.ended = -math.inf
        self.width, self.lock = 0, threading.Lock()

    @contextlib.contextmanager
    def showing(self, what: str) -> Iterator[None]:
        over = threading.Event()
        with self.lock:
            if not self.activities and time.monotonic() - self.ended > _QUIET_SECONDS:
                self.began = time.monotonic()
            self.activities.append(what)
        drawer = threading.Thread(target=self._redraw_until, args=(over,), daemon=True)
        drawer.start()
        try:
            yield
        finally:
            over.set()
            drawer.join()
            with self.lock:
                self.activities.remove(what)
                self.ended = time.monotonic()
                if self.width and not self.activities:
                    self._draw("")

    def _redraw_until(self, over: threading.Event) -> None:
        while not over.wait(_REDRAW_SECONDS):
            with self.lock:
                if (seconds := time.monotonic() - self.began) > _QUIET_SECONDS:
                    self._draw(f"memopt ({seconds:.0f} s): {self.activities[-1]}")

    def _draw(self, text: str) -> None:
        text = text[: shutil.get_terminal_size().columns - 1]
        print(f"\r{text:{self.width}}\r", end="", file=sys.stderr, flush=True)
        self.width = len(text)


_line = _Line()
