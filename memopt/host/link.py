"""Copies between the host and the card, beside the computation.

Memory belongs to the computing stream throughout. A copy starts after all that this has queued,
and whoever started it keeps both ends from any other use until they have waited for it.
"""

import functools
from collections.abc import Callable, Iterable

import torch

from .. import streams

# One long copy holds the default stream up until it ends: ResNet-50's step took 69 ms on an H100,
# against 46 ms in pieces of this size, and 45 ms with no copies at all.
_PIECE = 8 << 20

Pairs = Iterable[tuple[torch.Tensor, torch.Tensor]]  # targets and sources, of one layout
Arrival = Callable[[], None]  # keeps the computing stream's later work behind a copy


@functools.cache
def _stream(device: torch.device, lane: str) -> streams.Stream:
    return streams.side(device)


def _beside(lane: str, work: Callable[[], None], device: torch.device) -> Arrival:
    main, side = streams.current(device), _stream(device, lane)
    queued, done = streams.Fence(), streams.Fence()
    queued.set(main)
    queued.hold(side)
    try:
        with streams.using(side):
            work()
    except BaseException:  # the caller will let go of the memory
        done.set(side)
        done.hold(main)
        raise
    done.set(side)
    return functools.partial(done.hold, main)


def _copy(pairs: Pairs) -> None:
    for target, source in pairs:
        for to, piece in zip(*(_pieces(each) for each in (target, source))):
            to.copy_(piece, non_blocking=True)


def _start(direction: str, pairs: Pairs, device: torch.device) -> Arrival:
    return _beside(direction, functools.partial(_copy, pairs), device)


def _pieces(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    if tensor.nbytes <= _PIECE:
        return (tensor,)
    return in_memory_order(tensor).split(_PIECE // tensor.itemsize)


def in_memory_order(dense: torch.Tensor) -> torch.Tensor:
    return dense.as_strided((dense.numel(),), (1,))


def upload(pairs: Pairs, device: torch.device) -> Arrival:
    return _start("up", pairs, device)


def download(pairs: Pairs, device: torch.device) -> Arrival:
    return _start("down", pairs, device)


def add(home: torch.Tensor, new: torch.Tensor, scratch: torch.Tensor, lane: int) -> Arrival:
    """Leave their sum in both. One lane's sums run in turn, so they may share their `scratch`.

    The sum goes down outside the lane, which is then free to bring the next piece up.
    """

    summed, device = streams.Fence(), new.device

    def sum_up() -> None:
        _copy([(scratch, home)])
        new.add_(scratch)
        summed.set(streams.current(device))

    def send() -> None:
        summed.hold(streams.current(device))
        _copy([(home, new)])

    lane_arrives = _beside(f"sums {lane}", sum_up, device)
    try:
        return _beside("down", send, device)
    except BaseException:
        lane_arrives()
        raise
