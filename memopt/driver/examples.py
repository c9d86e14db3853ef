"""The arguments of the call that is planned first."""

import math
import numbers
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from .. import compat, host_memory
from ..errors import BadInput, setting
from ..ir.strides import is_channels_last
from ..sizes import format_bytes, parse_shape
from . import batches

_FORMS = (
    "a shape such as (32, 3, 224, 224), a list of shapes, an int S for S x S RGB images, or a "
    "batch of tensors"
)
# A step a hundred thousand times the size of such inputs still counts its bytes in 64 bits.
MOST_ELEMENTS = 1 << 44
MOST_DIMENSIONS = 32
_FILLED_BYTES = 16 << 20  # up to this, real zeros cost less than the chance of a second rehearsal
_MOST_TOKEN_DIMENSIONS = 3  # rows, choices and length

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
    raise BadInput(f"input_size must be {_FORMS}; got {_mistake(input_size)}")


def _mistake(input_size: Any) -> str:
    """What was given and how to mend it, without its values: it may be a whole batch."""
    kind = type(input_size).__name__
    if isinstance(input_size, DataLoader | Dataset | Iterator):
        return f"a whole {kind}. Give one batch, such as next(iter(loader))"
    if isinstance(input_size, np.ndarray):
        return "a NumPy array. Give torch.from_numpy(array), or name it in example_inputs"
    if isinstance(input_size, Mapping):
        return f'a {kind} without tensors. A tokenizer makes them with return_tensors="pt"'
    return f"{reprlib.repr(input_size)[:100]}. Every size must be a positive integer"


def shapes_of(input_size: Any) -> list[tuple[int, ...]]:
    shapes = _shapes_in(input_size)
    if max(map(len, shapes)) > MOST_DIMENSIONS or sum(map(math.prod, shapes)) > MOST_ELEMENTS:
        raise BadInput(
            f"{setting('input_size')} is too large: the limits are {MOST_DIMENSIONS} dimensions a "
            f"shape, and {MOST_ELEMENTS:,} elements in all"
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
    if not (like.is_floating_point() or _is_worth_hollowing(like, device)):
        return blank(like, device).fill_(1)  # as a token 0 is often padding, and a mask's 0 hides
    return (compat.fake.hollow if _is_worth_hollowing(like, device) else _zeros)(like, device)


def _zeros(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    if device.type != "cpu":
        return blank(like, device).zero_()
    try:  # NumPy's zeros take no memory until they are written
        storage = torch.from_numpy(np.zeros(like.nbytes, np.uint8)).untyped_storage()
    except MemoryError:
        raise _too_large(like, device) from None
    return like.new_empty(0, device=device).set_(storage, 0, like.shape, like.stride())


def _accepts(layer: nn.Module, shape: tuple[int, ...]) -> bool:
    """Whether it is a layer that could be the first to read floats of this shape."""
    if isinstance(layer, nn.Linear):
        return layer.in_features == shape[-1]
    if isinstance(layer, nn.Conv1d | nn.Conv2d):
        return len(shape) == len(layer.kernel_size) + 2 and layer.in_channels == shape[1]
    return isinstance(layer, nn.RNNBase) and layer.input_size == shape[-1]


def takes_tokens(model: nn.Module, shape: tuple[int, ...]) -> bool:
    """Whether an input of this shape is likely token ids: the model starts with an embedding."""
    layers = list(model.modules())
    tables = [isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in layers]
    if not any(tables) or len(shape) > _MOST_TOKEN_DIMENSIONS:
        return False
    # Beside an input with features, a table that comes first is more likely one of positions.
    rivals = layers if len(shape) == _MOST_TOKEN_DIMENSIONS else layers[: tables.index(True)]
    return not any(_accepts(layer, shape) for layer in rivals)


def _input_for(model: nn.Module, shape: tuple[int, ...], tokens: bool, make: Make) -> torch.Tensor:
    """Token ids, or else an input with the dtype and layout of the model's parameters."""
    weights = [t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()]
    shaped = [w for w in weights if not nn.parameter.is_lazy(w)]
    layout = torch.contiguous_format
    if any(w.dim() == len(shape) and is_channels_last(w.shape, w.stride()) for w in shaped):
        layout = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    first = weights[0] if weights else torch.empty(0)
    dtype = torch.long if tokens else first.dtype
    like = torch.empty(shape, dtype=dtype, device="meta", memory_format=layout)
    return make(like, first.device)


def _of_shapes(
    model: nn.Module, input_size: Any, kwargs: dict[str, Any], make: Make
) -> Iterator[Example]:
    shapes = shapes_of(input_size)
    likely = tuple(takes_tokens(model, shape) for shape in shapes)
    flat = tuple(len(shape) <= _MOST_TOKEN_DIMENSIONS for shape in shapes)
    first_only = flat[:1] + (False,) * (len(shapes) - 1)
    description = f"input_size={reprlib.repr(input_size)}"
    for tokens in dict.fromkeys([likely, (False,) * len(shapes), first_only]):
        args = tuple(_input_for(model, *each, make) for each in zip(shapes, tokens))
        hollow = make is _stand_in and any(_is_worth_hollowing(x, x.device) for x in args)
        yield Example(args, dict(kwargs), description, not _is_size(input_size), hollow)


def examples_for(
    model: nn.Module, input_size: Any, inputs: Any, kwargs: Any, make: Make = _stand_in
) -> Iterator[Example]:
    """The calls that these arguments of `optimize` may mean, likeliest first."""
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(
            f"example_kwargs must be a dict of keyword arguments; got {type(kwargs).__name__}"
        )
    if input_size is not None and inputs is not None:
        raise BadInput("Give either input_size or example_inputs, not both")
    if batches.is_batch(input_size):
        for args, named in batches.readings(model, input_size, kwargs or {}):
            yield Example(args, named, "this batch")
    elif input_size is not None:
        yield from _of_shapes(model, input_size, dict(kwargs or {}), make)
    elif inputs is not None or kwargs is not None:
        args = tuple(inputs) if type(inputs) in (tuple, list) else (inputs,) * (inputs is not None)
        yield Example(args, dict(kwargs or {}), "example_inputs and example_kwargs")


def example_for(
    model: nn.Module, input_size: Any, inputs: Any, kwargs: Any, make: Make = _stand_in
) -> Example | None:
    return next(examples_for(model, input_size, inputs, kwargs, make), None)
