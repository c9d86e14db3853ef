"""`GPU`: hosts a module on a device."""

import functools
import threading
import warnings
import weakref
from typing import Any, Self

import torch
from torch import nn

from .. import streams
from ..errors import MemoptWarning
from .move import move
from .placement import Conversion, DeviceLike, Placement, destination, exists, resolve

FORMAT_VERSION = 1
# The wrappers being unpickled, with their threads. Weak, so that a failed load leaves no trace.
_loading: weakref.WeakKeyDictionary["GPU", int] = weakref.WeakKeyDictionary()


class GPU(nn.Module):
    """Runs `module` on `device`. Inputs move there; outputs move to `outdevice`, or else stay.

    A device is a GPU's index, a string or a `torch.device`. Inner wrappers, and modules with
    `keep_device = True`, keep their own place. Casts and `.cuda()` keep the placement. After
    `.cpu()` the wrapper moves nothing, until `.cuda()` or `set_device`.
    """

    def __init__(self, module: nn.Module, device: DeviceLike, outdevice: DeviceLike | None = None):
        if not isinstance(module, nn.Module):
            raise TypeError(f"GPU wraps an nn.Module, not {type(module).__name__}.")
        super().__init__()
        self.module = module
        self.training = module.training
        self.outdevice = None if outdevice is None else resolve(outdevice)
        self.set_device(device)

    def set_device(self, device: DeviceLike) -> Self:
        """Move the module, with its gradients, to `device` and host it there."""
        target = resolve(device)
        self.module._apply(Placement(self.module, target))
        self.device = target
        self.pass_through = False
        return self

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.pass_through:
            return self.module(*args, **kwargs)
        args, kwargs = move((args, kwargs), self.device)
        if torch.compiler.is_compiling():  # Dynamo's graph names the device of each operation
            output = self.module(*args, **kwargs)
        else:
            with streams.on_device(self.device):
                output = self.module(*args, **kwargs)
        return output if self.outdevice is None else move(output, self.outdevice)

    def extra_repr(self) -> str:
        text = f"device={self.device}"
        if self.outdevice is not None:
            text += f", outdevice={self.outdevice}"
        return text + ", pass_through=True" if self.pass_through else text

    def _apply(self, fn: Conversion, recurse: bool = True) -> Self:
        """Every cast and move, of this module or a parent, arrives here."""
        request = fn.request if isinstance(fn, Placement) else fn
        if request is None or not recurse:
            return self
        # Only a tensor on a GPU tells .cpu() from a cast.
        gpus = [x for x in (self.device, self.outdevice) if x is not None and x.type == "cuda"]
        target = destination(request, [torch.device("cpu"), *gpus[:1]])
        if target is not None and target.type == "cuda":
            self.module._apply(Placement(self.module, self.device, request))
            self.pass_through = False
        else:
            self.module._apply(request)
            self.pass_through |= target is not None
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _begin_loading, (type(self), FORMAT_VERSION), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        _loading.pop(self, None)
        super().__setstate__(state)
        self.device = _or_stand_in(self.device)
        self.outdevice = None if self.outdevice is None else _or_stand_in(self.outdevice)
        if not self.pass_through:
            self.set_device(self.device)


def _begin_loading(kind: type[GPU], version: int) -> GPU:
    """Saved wrappers call this by name."""
    if version != FORMAT_VERSION:
        raise ValueError(
            f"This GPU wrapper was saved in format {version}, and this memopt reads format "
            f"{FORMAT_VERSION}. Upgrade memopt to load it."
        )
    wrapper = kind.__new__(kind)
    _register_with_torch_load()
    _loading[wrapper] = threading.get_ident()
    return wrapper


@functools.cache
def _register_with_torch_load() -> None:
    """While a thread loads a wrapper, leave tensors that were saved on a missing GPU on the host.

    `torch.load` would refuse them, before `__setstate__` could find them a place.
    """

    def leave_on_host(storage: Any, location: str) -> Any:
        ours = threading.get_ident() in list(_loading.values()) and location.startswith("cuda")
        return storage if ours and not exists(torch.device(location)) else None

    # Lower goes first, and PyTorch's own rule for CUDA is at 20.
    torch.serialization.register_package(19, lambda storage: None, leave_on_host)


def _or_stand_in(device: torch.device) -> torch.device:
    if exists(device):
        return device
    other = torch.device("cuda", 0) if torch.cuda.device_count() else torch.device("cpu")
    warnings.warn(
        f"A GPU wrapper was saved on {device}, which this machine lacks; using {other} instead.",
        MemoptWarning,
        stacklevel=3,
    )
    return other
