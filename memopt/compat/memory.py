"""Storages on memory that PyTorch did not allocate, and moving tensors to other memory."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .patching import wrap

storage_at: Any = torch._C._construct_storage_from_data_pointer  # an address, a device and bytes


def flat(memory: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=memory.device).set_(memory)


def viewers(memory: torch.UntypedStorage) -> int:
    """How many tensors view it."""
    return torch._C._storage_Use_Count(memory._cdata) - 1


def move(views: Sequence[torch.Tensor], empty_like: Callable[[torch.Tensor], torch.Tensor]) -> bool:
    """Give these views of one storage other memory. Not if anything else views it too."""
    old = views[0].untyped_storage()
    if viewers(old) > len(views):
        return False
    with torch.inference_mode(False), torch.no_grad():
        source = flat(old)
        memory = empty_like(source).copy_(source).untyped_storage()
        for each in views:
            geometry = each.storage_offset(), each.shape, each.stride()
            each.data = torch.empty(0, dtype=each.dtype, device=old.device).set_(memory, *geometry)
    return True


def held_by(model: torch.nn.Module, recurse: bool) -> list[torch.Tensor]:
    """Its parameters and buffers. Naming them all, as `parameters()` does, takes far longer."""
    found: dict[int, torch.Tensor] = {}
    pending, seen = [model], set()
    while pending:
        if (module := pending.pop()) is None or id(module) in seen:
            continue
        seen.add(id(module))
        for each in (*module._parameters.values(), *module._buffers.values()):
            if each is not None:
                found[id(each)] = each
        if recurse:
            pending += reversed(module._modules.values())  # type: ignore[arg-type]
    return list(found.values())


def convert_own(module: torch.nn.Module, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """What `module.to` does, but not to its children."""
    inspect.unwrap(torch.nn.Module._apply)(module, change, recurse=False)


def wrap_converting(handler: Callable[..., Any]) -> None:
    """For good. `to`, `half`, `cuda` and the like then call the handler, for each module.

    It gets a function that applies a change to each tensor, the module, and the change.
    """

    def converting(stock: Any, module: torch.nn.Module, fn: Any, recurse: bool = True) -> Any:
        return handler(lambda change: stock(module, change, recurse), module, fn)

    wrap(torch.nn.Module, "_apply", converting)
