"""Which buffers lie above which. With that order kept, a packing holds for any sizes."""

import bisect
from collections.abc import Sequence

from ...ir import Buffer


def stacking_order(buffers: Sequence[Buffer]) -> tuple[tuple[int, int], ...]:
    """Pairs of a lower and an upper buffer, lowest first.

    Any two that are in use together are linked, as each is paired with its neighbours on arrival.
    """
    events = sorted(
        (now, arrives, buffer.offset, index)
        for index, buffer in enumerate(buffers)
        for life in buffer.tenants
        for now, arrives in ((life.start, True), (life.stop, False))
    )
    in_use: list[tuple[int, int]] = []
    pairs: set[tuple[tuple[int, int], tuple[int, int]]] = set()
    for _, arrives, *buffer in events:
        place = bisect.bisect_left(in_use, entry := (buffer[0], buffer[1]))
        if not arrives:
            del in_use[place]
            continue
        pairs.update((lower, entry) for lower in in_use[max(0, place - 1) : place])
        pairs.update((entry, upper) for upper in in_use[place : place + 1])
        in_use.insert(place, entry)
    return tuple((lower, upper) for (_, lower), (_, upper) in sorted(pairs))
