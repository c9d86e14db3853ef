"""The forms that a budget takes."""

import math
import numbers
import reprlib
from dataclasses import dataclass
from typing import Any

from ..errors import BadInput, setting
from ..sizes import parse_bytes, parse_percent, parse_quantity

# What CUDA's caching allocator may reserve around a planned step: the bound that memopt is held to.
RESERVED_SHARE, RESERVED_BYTES = 0.10, 256 << 20
_FORMS = (
    'None, a fraction of eager\'s memory in (0, 1] or a percentage such as "50%", bytes below '
    '2**64, a size such as "6GiB", "6 GB" or "8G", or "min"'
)


@dataclass(frozen=True)
class Budget:
    fraction: float | None = None
    nbytes: int | None = None
    slowdown: float = 1.12  # with neither: the smallest plan within this of the fastest's time
    largest_eager: int = 0  # at other sizes; a fraction is of this, if it is more
    share: float = 1.0  # of the limit to aim for, which leaves larger inputs room
    frugal: bool = False  # the limit is only a ceiling: the default plan serves if it is below that

    @staticmethod
    def parse(budget: Any) -> "Budget":
        if budget is None:
            return Budget()
        if isinstance(budget, bool) or not isinstance(budget, str | numbers.Real):
            raise TypeError(f"budget must be {_FORMS}; got {reprlib.repr(budget)}")
        if isinstance(budget, str) and budget.strip().lower() == "min":
            return Budget(slowdown=math.inf)
        if nbytes := parse_bytes(budget):
            return Budget(nbytes=nbytes)
        if fraction := _fraction(budget):
            return Budget(fraction=fraction)
        if isinstance(budget, numbers.Integral) and 0 < int(budget) < 1024:
            raise BadInput(
                f"{setting('budget')} {budget} is read as bytes. For a fraction of eager's "
                'memory give a float, such as 1.0 or 0.25; for a size, a string such as "6GiB"'
            )
        raise BadInput(f"budget must be {_FORMS}; got {reprlib.repr(budget)}")

    @property
    def is_min(self) -> bool:
        return math.isinf(self.slowdown)

    @property
    def has_limit(self) -> bool:
        return self.limit(0) is not None

    def limit(self, eager_bytes: int) -> int | None:
        if self.fraction is not None:
            return int(self.share * self.fraction * max(eager_bytes, self.largest_eager))
        return (
            self.nbytes if self.nbytes is None or self.share == 1 else int(self.share * self.nbytes)
        )


def _fraction(budget: Any) -> float | None:
    number, unit = parse_quantity(budget) if isinstance(budget, str) else (budget, "")
    if unit:
        return parse_percent(budget)
    return float(number) if 0 < number <= 1 and not isinstance(number, numbers.Integral) else None
