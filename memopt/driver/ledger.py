"""Counts of planned and eager calls, and the warnings that go with them."""

import threading
import warnings
from collections import Counter
from dataclasses import dataclass

from ..errors import MemoptWarning
from ..plan.plan import Plan
from ..terminal import printable
from .coverage import Coverage
from .placement import Placement


@dataclass(frozen=True)
class Status:
    """A call that ran partly planned and partly eagerly is counted as both."""

    planned_calls: int
    eager_calls: dict[str, int]
    plans: list[Plan]
    planned_share: float | None = None  # of the latest step's memory; None before the first
    optimized: bool = True
    placement: Placement | None = None  # under `memory=`

    @property
    def called(self) -> bool:
        return bool(self.planned_calls or self.eager_calls)


class Ledger:
    def __init__(self) -> None:
        self.planned_calls = 0
        self.eager_calls: Counter[str] = Counter()
        self.coverage = Coverage()
        self._warned: set[str] = set()
        self._lock = threading.Lock()

    @property
    def total(self) -> int:
        with self._lock:
            return self.planned_calls + self.eager_calls.total()

    def count_planned(self) -> None:
        with self._lock:
            self.planned_calls += 1

    def count_eager(self, reason: str, where: tuple[str, int]) -> None:
        with self._lock:
            self.eager_calls[reason] += 1
        self.warn_eager(reason, where)

    def warn_eager(self, reason: str, where: tuple[str, int], traceback: str = "") -> None:
        message = f"memopt runs this eagerly, without its savings: {printable(reason)}"
        details = map(printable, traceback.splitlines())
        self.warn_once(reason, "\n".join([message, *details]), where)

    def warn_once(self, key: str, message: str, where: tuple[str, int]) -> None:
        with self._lock:
            if key in self._warned:
                return
            self._warned.add(key)
        warnings.warn_explicit(message, MemoptWarning, *where)
