"""Finds the device that a name means, and lets a wrapper load where its GPU is missing."""

import functools
import numbers
import threading
import weakref
from typing import Any

import torch

DeviceLike = int | str | torch.device


def resolve(name: DeviceLike) -> torch.device:
    """The device, with its index filled in. An int counts GPUs from 0."""
    if isinstance(name, bool) or not isinstance(name, (numbers.Integral, str, torch.device)):
        raise TypeError(f"A device is a GPU's index, a string or a torch.device, not {name!r}.")
    count = torch.cuda.device_count()
    missing = f"Device {name!r} does not exist: this machine has {count} CUDA device(s)."
    if isinstance(name, numbers.Integral):
        if not 0 <= int(name) < count:
            raise ValueError(missing)
        return torch.device("cuda", int(name))
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise ValueError(f"Device {name!r} does not exist: {error}") from None
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    if device.type != "cuda":
        raise ValueError(f"Device {name!r} is not supported: use a CUDA device or 'cpu'.")
    # torch.device keeps its index in one byte, so that "cuda:256" would pass for "cuda:0".
    if not exists(device) or (isinstance(name, str) and name != str(device)):
        raise ValueError(missing)
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.device("cuda", index)


def exists(device: torch.device) -> bool:
    return device.type != "cuda" or 0 <= (device.index or 0) < torch.cuda.device_count()


# The objects being unpickled, with their threads. Weak, so that a failed load leaves no trace.
_loading: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()


def begin_loading(owner: object) -> None:
    """Until `end_loading`, this thread leaves tensors saved on a missing GPU on the host.

    `torch.load` would refuse them, before their owner's `__setstate__` could find them a place.
    """
    _register()
    _loading[owner] = threading.get_ident()


def end_loading(owner: object) -> None:
    _loading.pop(owner, None)


@functools.cache
def _register() -> None:
    # Lower goes first, and PyTorch's own rule for CUDA is at 20.
    torch.serialization.register_package(19, lambda storage: None, _leave_on_host)


def _leave_on_host(storage: Any, location: str) -> Any:
    ours = threading.get_ident() in list(_loading.values())
    if ours and location.startswith("cuda") and not exists(torch.device(location)):
        return storage
    return None
