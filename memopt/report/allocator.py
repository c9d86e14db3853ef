"""What CUDA's caching allocator reserves for eager's loop, which no plan steers."""

import math
from collections.abc import Iterator, Sequence

from ..plan.layout.reserve import _TINY, Event, _Allocator
from .optimizers import OptimizerMemory
from .trace import GRADIENTS, Trace

_STEPS = 3  # the first has no optimizer state yet, and the second meets the blocks that it left


class _Limited(_Allocator):
    """At its limit it returns its unused blocks, as CUDA's does. Then it goes on, even beyond."""

    def __init__(self, limit: float) -> None:
        super().__init__()
        self.limit, self.most = limit, 0
        self.blocks: dict[int, int] = {}  # their sizes, by address

    def grow(self, nbytes: int) -> None:
        if self.reserved + nbytes > self.limit:
            for address, size in list(self.blocks.items()):
                if self.starting.get(address) == size:
                    self._close(size, address)
                    self.reserved -= self.blocks.pop(address)
        address, before = self.top, self.reserved
        super().grow(nbytes)
        self.blocks[address] = self.reserved - before
        self.most = max(self.most, self.reserved)


def reserved_bytes(events: Sequence[Event], limit: float = math.inf) -> int:
    """The most that it holds. If that is above the limit, the loop runs out of memory."""
    allocator, small, most_small = _Limited(limit), 0, 0
    for owner, nbytes in events:
        if abs(nbytes) <= _TINY:  # these have a pool of their own, which wastes little
            small += nbytes
            most_small = max(most_small, small)
            allocator.limit = limit - most_small
        elif nbytes > 0:
            allocator.take(owner, nbytes)
        else:
            allocator.give_back(owner)
    return allocator.most + most_small


def loop_events(
    resident: Sequence[int], trace: Trace, optimizer: OptimizerMemory, accumulates: bool
) -> Iterator[Event]:
    """Of a few steps of training, after tensors of the `resident` sizes were made."""
    yield from (Event(("resident", n), nbytes) for n, nbytes in enumerate(resident))
    gradients = [(n, t.nbytes) for n, t in enumerate(trace.tensors) if t.category == GRADIENTS]
    for step in range(_STEPS):
        for call in range(1 + accumulates):
            yield from _call_events(trace, call)
        if not step:
            yield from (Event(("state", n), each) for n, each in enumerate(optimizer.state_sizes))
        yield from _call_events(optimizer.step, -1)
        yield from (Event((0, n), -nbytes) for n, nbytes in gradients)


def _call_events(trace: Trace, call: int) -> list[Event]:
    """Call 0 leaves its gradients. A later one adds each to the first's at once."""
    timed = []
    for n, life in enumerate(trace.tensors):
        timed.append(((life.start, 1), Event((call, n), life.nbytes)))
        if life.category != GRADIENTS or call:
            stop = life.start + 1 if life.category == GRADIENTS else life.stop
            timed.append(((max(stop, life.start + 1), 0), Event((call, n), -life.nbytes)))
    for now, step in enumerate(trace.steps):
        if step.workspace:
            timed.append(((now, 2), Event("workspace", step.workspace)))
            timed.append(((now, 3), Event("workspace", -step.workspace)))
    return [event for _, event in sorted(timed, key=lambda pair: pair[0])]
