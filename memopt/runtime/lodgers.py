"""Move a new optimizer's state out of the blocks that steps carve up.

It is made just after the first backward, in whatever that left free, and would stay there for good.
The next step would then find no room for its large tensors, and reserve new blocks.
"""

import bisect
import contextlib
import functools
import weakref
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .. import compat
from ..cuda_driver import new_stream

_SMALL = 1 << 20  # the allocator has other blocks for these
_SHARED = 20 << 20  # the size of block in which it keeps tensors of a few MiB together

_new = weakref.WeakSet[Optimizer]()
_own_blocks = functools.cache(new_stream)  # the allocator keeps each stream's blocks apart


@functools.cache
def evict_after_first_steps() -> None:
    register_optimizer_step_pre_hook(_about_to_step)
    register_optimizer_step_post_hook(_stepped)


@compat.dynamo.disable
def _about_to_step(optimizer: Optimizer, *_: Any) -> None:
    # Other libraries' optimizers may remember their state's addresses.
    if not optimizer.state and type(optimizer).__module__.startswith("torch.optim."):
        _new.add(optimizer)


@compat.dynamo.disable
def _stepped(optimizer: Optimizer, *_: Any) -> None:
    if optimizer not in _new or not optimizer.state or torch.cuda.is_current_stream_capturing():
        return
    _new.remove(optimizer)
    spans = sorted((each["address"], each["total_size"]) for each in torch.cuda.memory_snapshot())
    lodgers = []
    for each in compat.tensors.tensor_leaves(list(optimizer.state.values())):
        if each.is_cuda and compat.tensors.is_plain(each) and each.nbytes > _SMALL and spans:
            start, size = spans[bisect.bisect(spans, (each.data_ptr() + 1,)) - 1]
            if start <= each.data_ptr() < start + size and size > max(_SHARED, 1.1 * each.nbytes):
                lodgers.append(each)
    if lodgers:
        torch.cuda.empty_cache()
    with contextlib.suppress(torch.OutOfMemoryError):
        for each in lodgers:
            compat.memory.move([each], _elsewhere)


def _elsewhere(tensor: torch.Tensor) -> torch.Tensor:
    with torch.cuda.stream(_own_blocks(tensor.device)):
        return torch.empty_like(tensor)
