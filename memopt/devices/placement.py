"""Which device a wrapper is given, and conversions for `Module._apply` that put it there."""

import numbers
from collections.abc import Callable, Iterator

import torch
from torch import nn

DeviceLike = int | str | torch.device
Conversion = Callable[[torch.Tensor], torch.Tensor]

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def resolve(name: DeviceLike) -> torch.device:
    """The device, with its index filled in. An int counts GPUs from 0."""
    if isinstance(name, bool) or not isinstance(name, (numbers.Integral, str, torch.device)):
        raise TypeError(
            f"A device is a GPU's index, a string or a torch.device, not a {type(name).__name__}."
        )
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


class Placement:
    """Moves tensors to `device`, except those of modules with `keep_device = True`.

    `request` is a conversion such as `.to("cuda", dtype)`, of which only the device is overruled.
    """

    def __init__(self, root: nn.Module, device: torch.device, request: Conversion | None = None):
        self.device = device
        self.request = request
        # Holding the tensors keeps their ids from being reused.
        self._kept = {id(tensor): tensor for tensor in _opted_out(root)}

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        device = tensor.device if id(tensor) in self._kept else self.device
        if self.request is None:
            return tensor if tensor.is_meta else tensor.to(device)
        # Try the request on a tiny tensor: the real one may not fit where it would be sent.
        layout = _FORMATS.get(tensor.dim())
        shape = (2,) * tensor.dim() if layout else (1,)
        sample = self.request(torch.zeros(shape, dtype=tensor.dtype, device=tensor.device))
        if tensor.is_meta:  # only to_empty gets this far
            return torch.empty_like(
                tensor, device=sample.device if device.type == "meta" else device
            )
        if layout is None or not sample.is_contiguous(memory_format=layout):
            layout = torch.preserve_format
        return tensor.to(device, sample.dtype, memory_format=layout)


def _opted_out(root: nn.Module) -> Iterator[torch.Tensor]:
    for module in root.modules():
        if getattr(module, "keep_device", False):
            yield from module.buffers()
            for parameter in module.parameters():
                yield parameter
                if parameter.grad is not None:
                    yield parameter.grad


def destination(request: Conversion, origins: list[torch.device]) -> torch.device | None:
    """The device that a conversion sends tensors to; None for one that leaves them, like a cast."""
    for origin in origins:
        # Integers are the one kind that casts leave alone.
        arrived = request(torch.empty(0, dtype=torch.int64, device=origin)).device
        if arrived != origin:
            return arrived
    return None
