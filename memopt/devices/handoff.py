"""Hands a tensor's storage to another thread or process."""

import pickle
import threading
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

import torch

from .. import streams


class Parcel:
    """A tensor on its way. It travels through `queue` and `multiprocessing` queues and pipes."""

    def __init__(self, tensor: torch.Tensor, requires_grad: bool) -> None:
        self._tensor: torch.Tensor | None = tensor
        self._requires_grad = requires_grad
        self._lock = threading.Lock()
        self._written = streams.Fence()
        self._written.set(streams.current(tensor.device))

    def _contents(self) -> torch.Tensor:
        if self._tensor is None:
            raise RuntimeError(
                "This parcel was already received, or sent on to another process. "
                "A parcel is received once."
            )
        return self._tensor

    def __repr__(self) -> str:
        tensor = self._tensor
        if tensor is None:
            return "Parcel(received)"
        return f"Parcel({tuple(tensor.shape)}, {tensor.dtype}, {tensor.device})"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A parcel cannot be copied or saved, because it is received once. "
            "Pass it through a multiprocessing queue or pipe, or receive it first."
        )


def send_tensor(tensor: torch.Tensor) -> Parcel:
    """Take the storage out of `tensor`, which is left empty, and wrap it for `receive_tensor`."""
    _check_movable(tensor, "tensor")
    parcel = Parcel(_alias(tensor), tensor.requires_grad)
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.set_()  # type: ignore[call-overload]
    return parcel


def receive_tensor(parcel: Parcel, buffer: torch.Tensor | None = None) -> torch.Tensor:
    """The tensor that was sent, ready for the current stream.

    `buffer`, of the same dtype and device, drops its own storage, takes the parcel's and its
    shape, and is returned.
    """
    if not isinstance(parcel, Parcel):
        raise TypeError(f"Expected a parcel from send_tensor, not {type(parcel).__name__}.")
    with parcel._lock:
        tensor = parcel._contents()
        if buffer is None:
            buffer = tensor.requires_grad_(parcel._requires_grad)
        else:
            _check_buffer(buffer, tensor)
            with torch.inference_mode(buffer.is_inference()), torch.no_grad():
                _point(buffer, tensor)
        parcel._tensor = None
    if (stream := streams.current(buffer.device)) is not None:
        parcel._written.hold(stream)
        # The memory returns to the sender's stream when freed, but only after our work on it.
        buffer.record_stream(stream)
    return buffer


def _point(tensor: torch.Tensor, at: torch.Tensor) -> torch.Tensor:
    return tensor.set_(at.untyped_storage(), at.storage_offset(), at.shape, at.stride())


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    """A new tensor over the same memory, tied to the old one by neither history nor mode."""
    with torch.inference_mode(False):
        return _point(torch.empty(0, dtype=tensor.dtype, device=tensor.device), tensor)


def _check_movable(tensor: torch.Tensor, name: str) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}.")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise ValueError(f"{name} is sparse, nested or quantized, so it is more than one storage.")
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError(f"{name} is a lazy view. Call resolve_conj() or resolve_neg() first.")
    if tensor.grad_fn is not None:
        raise ValueError(f"{name} is part of an autograd graph, which cannot follow. Detach it.")


def _check_buffer(buffer: torch.Tensor, tensor: torch.Tensor) -> None:
    _check_movable(buffer, "buffer")
    if buffer.dtype != tensor.dtype:
        raise TypeError(f"buffer has dtype {buffer.dtype}, but the parcel holds {tensor.dtype}.")
    if buffer.device != tensor.device:
        raise ValueError(f"buffer is on device {buffer.device}, but the parcel on {tensor.device}.")


def _ship(parcel: Parcel) -> tuple[Any, ...]:
    """Leave the process. If sharing fails, the parcel still holds its tensor."""
    with parcel._lock:
        tensor = parcel._contents()
        parcel._written.wait()  # queues pickle in a thread of their own, on another stream
        handle = bytes(ForkingPickler.dumps(tensor))
        parcel._tensor = None
    return _arrive, (handle, parcel._requires_grad)


def _arrive(handle: bytes, requires_grad: bool) -> Parcel:
    return Parcel(pickle.loads(handle), requires_grad)


ForkingPickler.register(Parcel, _ship)
