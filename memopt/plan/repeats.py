"""What loops over tiles cost: each op of a body, as often as it runs."""

import functools
from collections.abc import Iterable, Iterator, Sequence

from ..ir import Form, Op, hint
from .cost import Costs


def trip_counts(ops: Iterable[Op]) -> Iterator[int]:
    """How often each is launched, at the hints. Those that open and close a loop never are."""
    trips = 1
    for op in ops:
        if op.form in (Form.TILES, Form.REPEATS, Form.ENDS):
            trips = hint(op.args[0]) if op.form is Form.REPEATS else 1
            yield 0
        else:
            yield trips


class TiledCosts(Costs):
    @functools.cached_property
    def _loops(self) -> dict[Op, tuple[float, float]]:
        return {}

    def _loop(self, op: Op) -> tuple[float, float]:
        """The device's seconds, and the host's."""
        if op not in self._loops:
            start = op.repeats_at
            (trips, tiles), repeated = op.body[start].args, op.body[start + 1 : -1]
            issuing = self.issuing_seconds(repeated) * (hint(trips) + (start > 0))
            self._loops[op] = sum(map(self.seconds, repeated)) * tiles, issuing
        return self._loops[op]

    def seconds(self, op: Op) -> float:
        return self._loop(op)[0] if op.body else super().seconds(op)

    def issuing_seconds(self, ops: Sequence[Op]) -> float:
        return super().issuing_seconds(ops) + sum(self._loop(op)[1] for op in ops if op.body)
