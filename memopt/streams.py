"""CUDA streams and events, with stand-ins that let the same logic run on the CPU."""

import collections
import contextlib
import threading
from typing import Any

import torch

Stream = torch.cuda.Stream | None  # None on the CPU, where work is done when its call returns


def current(device: torch.device) -> Stream:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def side(device: torch.device) -> Stream:
    """A stream for transfers, starting after the current stream's work so far."""
    if device.type != "cuda":
        return None
    # High priority, so that a copy kernel does not queue behind the model's blocks.
    stream = torch.cuda.Stream(device, priority=-1)
    stream.wait_stream(torch.cuda.current_stream(device))
    return stream


def using(stream: Stream) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if stream is None else torch.cuda.stream(stream)


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if device.type != "cuda" or device.index == torch.cuda.current_device():
        return contextlib.nullcontext()
    return torch.cuda.device(device)


class Fence:
    """A point in a stream. Until it is set, waiting for it returns at once."""

    def __init__(self) -> None:
        self._event: torch.cuda.Event | None = None

    def set(self, stream: Stream) -> None:
        if stream is not None:
            self._event = self._event or torch.cuda.Event()
            self._event.record(stream)

    def hold(self, stream: Stream) -> None:
        """Keep the stream's later work behind this point."""
        if self._event is not None and stream is not None:
            stream.wait_event(self._event)

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def passed(self) -> bool:
        return self._event is None or self._event.query()


_in_flight: collections.deque[tuple[Fence, torch.UntypedStorage]] = collections.deque()
_in_flight_lock = threading.Lock()


def keep_alive(pinned: torch.Tensor, stream: Stream) -> None:
    """Keep pinned memory from being reused until the stream's work so far is done.

    PyTorch's host allocator does this for its own copies, but does not see our kernels.
    """
    fence = Fence()
    fence.set(stream)
    with _in_flight_lock:
        while _in_flight and _in_flight[0][0].passed():
            _in_flight.popleft()
        _in_flight.append((fence, pinned.untyped_storage()))
