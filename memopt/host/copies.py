"""Keep whole copies of a job off the card: those of `copy.deepcopy`, and of `torch.load`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .. import compat
from . import blocks, jobs

_PRIORITY = 7  # among `torch.load`'s handlers of devices. PyTorch's own start at 10


@functools.cache
def intercept() -> None:
    compat.patching.wrap(nn.Parameter, "__deepcopy__", _copy_parameter)
    compat.patching.wrap(torch.UntypedStorage, "clone", _copy_storage)
    torch.serialization.register_package(_PRIORITY, lambda _: None, _load)


def _copy_parameter(stock: Callable[..., Any], weight: nn.Parameter, memo: dict[int, Any]) -> Any:
    if id(weight) not in memo and type(weight) is nn.Parameter and _streams(weight):
        data = blocks.empty_like(weight).copy_(weight.detach())
        memo[id(weight)] = nn.Parameter(data, weight.requires_grad)
    return stock(weight, memo)


def _streams(weight: torch.Tensor) -> bool:
    job = jobs.with_any_of([weight])
    return job.residence.weights[weight].streams if job else blocks.on_host(weight)


def _copy_storage(stock: Callable[..., Any], memory: torch.UntypedStorage) -> Any:
    """A deep copy of any other tensor, such as one in a `state_dict`, comes here."""
    residences = (job.residence for job in jobs.streaming_on(memory.device))
    held = (t for each in residences for w in each.streaming() for t in (w, *each.state_of(w)))
    if blocks.holds(memory) or any(each.untyped_storage() is memory for each in held):
        return _on_host(memory, memory.device)
    return stock(memory)


def _load(memory: Any, location: str) -> torch.UntypedStorage | None:
    """A file does not say whose a tensor is. One of a weight's size is taken for the job's."""
    for job in list(jobs.living):
        if location in (job.device.type, str(job.device)):
            weights = job.residence.streaming()
            if any(memory.nbytes() in (each.nbytes, 4 * each.numel()) for each in weights):
                return _on_host(memory, job.device)
    return None


def _on_host(memory: torch.UntypedStorage, device: torch.device) -> torch.UntypedStorage:
    copy = blocks.storage(memory.nbytes(), device)
    compat.memory.flat(copy).copy_(compat.memory.flat(memory))
    return copy
