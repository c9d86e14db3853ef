"""The arguments of the call that is planned first."""

import math
import numbers
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from .. import compat, host_memory
from ..errors import BadInput
from ..ir.strides import is_channels_last
from ..sizes import format_bytes, parse_shape

_FORMS = "a shape such as (32, 3, 224, 224), a list of shapes, or an int S for S x S RGB images"
# A step a hundred thousand times the size of such inputs still counts its bytes in 64 bits.
MOST_ELEMENTS = 1 << 44
MOST_DIMENSIONS = 32
_FILLED_BYTES = 16 << 20  # up to this, real zeros cost less than the chance of a second rehearsal

Make = Callable[[torch.Tensor, torch.device], torch.Tensor]  # one like a meta tensor, on a device


class Example(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    description: str
    names_batch: bool = True
    hollow: bool = False  # some of `args` have no memory, and raise if they are read

    def filled(self) -> "Example":
        return self._replace(args=tuple(_zeros(x, x.device) for x in self.args), hollow=False)


def _is_size(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) > 0


def _is_shape(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and all(map(_is_size, value))


def _shapes_in(input_size: Any) -> list[tuple[int, ...]]:
    given: Any = parse_shape(input_size) if isinstance(input_size, str) else input_size
    if _is_size(given):
        return [(2, 3, int(input_size), int(input_size))]
    shapes = [given] if _is_shape(given) else given
    if isinstance(shapes, list | tuple) and shapes and all(map(_is_shape, shapes)):
        return [tuple(map(int, shape)) for shape in shapes]
    is_data = isinstance(input_size, torch.Tensor | np.ndarray)
    shown = "an array. For real tensors use example_inputs" if is_data else reprlib.repr(input_size)
    raise BadInput(f"input_size must be {_FORMS}, with every size positive; got {shown}")


def shapes_of(input_size: Any) -> list[tuple[int, ...]]:
    shapes = _shapes_in(input_size)
    if max(map(len, shapes)) > MOST_DIMENSIONS or sum(map(math.prod, shapes)) > MOST_ELEMENTS:
        raise BadInput(
            f"input_size is too large: the limits are {MOST_DIMENSIONS} dimensions a shape, and "
            f"{MOST_ELEMENTS:,} elements in all"
        )
    return shapes


def capacity(device: torch.device) -> float:
    """The bytes that the device has for this process, in use or not."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return host_memory.total() if device.type == "cpu" else math.inf


def blank(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)


def _too_large(like: torch.Tensor, device: torch.device) -> ValueError:
    return BadInput(
        f"input_size is too large: an input of shape {tuple(like.shape)} takes "
        f"{format_bytes(like.nbytes)}, more than this process can have on {device}. Shrink the "
        "batch, or predict its memory with memopt.profile(measure=False)"
    )


def _is_worth_hollowing(like: torch.Tensor, device: torch.device) -> bool:
    return like.nbytes > _FILLED_BYTES and device.type in ("cpu", "cuda")


def _stand_in(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    if like.nbytes > capacity(device):
        raise _too_large(like, device)
    return (compat.fake.hollow if _is_worth_hollowing(like, device) else _zeros)(like, device)


def _zeros(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    if device.type != "cpu":
        return blank(like, device).zero_()
    try:  # NumPy's zeros take no memory until they are written
        storage = torch.from_numpy(np.zeros(like.nbytes, np.uint8)).untyped_storage()
    except MemoryError:
        raise _too_large(like, device) from None
    return like.new_empty(0, device=device).set_(storage, 0, like.shape, like.stride())


def _input_for(model: nn.Module, shape: tuple[int, ...], make: Make) -> torch.Tensor:
    """An input with the dtype, device and layout of the model's parameters."""
    weights = [t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()]
    shaped = [w for w in weights if not nn.parameter.is_lazy(w)]
    layout = torch.contiguous_format
    if any(w.dim() == len(shape) and is_channels_last(w.shape, w.stride()) for w in shaped):
        layout = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    first = weights[0] if weights else torch.empty(0)
    like = torch.empty(shape, dtype=first.dtype, device="meta", memory_format=layout)
    return make(like, first.device)


def example_for(
    model: nn.Module, input_size: Any, inputs: Any, kwargs: Any, make: Make = _stand_in
) -> Example | None:
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(
            f"example_kwargs must be a dict of keyword arguments; got {type(kwargs).__name__}"
        )
    if input_size is not None:
        if inputs is not None:
            raise BadInput("Give either input_size or example_inputs, not both")
        args = tuple(_input_for(model, shape, make) for shape in shapes_of(input_size))
        hollow = make is _stand_in and any(_is_worth_hollowing(x, x.device) for x in args)
        description = f"input_size={input_size!r}"
        return Example(args, dict(kwargs or {}), description, not _is_size(input_size), hollow)
    if inputs is None and kwargs is None:
        return None
    args = () if inputs is None else tuple(inputs) if type(inputs) in (tuple, list) else (inputs,)
    return Example(args, dict(kwargs or {}), "example_inputs and example_kwargs")
