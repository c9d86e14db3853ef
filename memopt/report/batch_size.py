"""`max_batch_size`: search over plans made on fake tensors."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from ..compat.tensors import tensor_leaves
from ..driver.examples import capacity
from ..ir.strides import dense, order_of
from ..plan.budget import Budget
from ..sizes import format_bytes, parse_bytes, parse_percent
from . import meter, optimizers
from .optimizers import OptimizerLike
from .profiling import plan_without_running, resident_bytes
from .recorder import record_step
from .request import NeedsData, Request
from .subject import converted

# What CUDA's caching allocator may reserve around a planned step: the bound that memopt is held to.
_RESERVED_SHARE, _RESERVED_BYTES = 0.10, 256 << 20
_LARGEST = 1 << 31


def max_batch_size(
    model: nn.Module,
    input_size: int | Sequence[int] | Sequence[Sequence[int]] | None = None,
    memory: int | str | None = None,
    *,
    optimizer: OptimizerLike | None = None,
    budget: float | int | str | None = "min",
    **options: Any,
) -> int:
    """The largest batch at which the model, optimized with these arguments, fits in `memory`.

    Takes the arguments of `optimize`, but `budget` is "min" unless given. The first dimension of
    the inputs is the batch, whatever size it is given as. The model is left as it was.

    Args:
        memory: For weights, inputs, optimizer state and the step together: bytes, a size such
            as "16GiB", or a percentage of the device's. None is what this process can have of
            the GPU.
        optimizer: An optimizer, or a class or function that makes one, whose state is counted.

    Raises:
        ValueError: If not even the smallest batch fits.
    """
    request = Request(model, input_size, budget=budget, **options)
    limit = _limit(memory, request.device)
    extra = optimizers.memory_of(optimizer, request.model, request.device)
    needs = functools.cache(functools.partial(_bytes_needed, request, extra))
    with request.leaving_the_model():
        if needs(2) <= limit:
            return largest_within(needs, limit, 2)
        try:
            if needs(1) <= limit:
                return 1
            smallest = 1
        except ValueError:  # batch norm, in training
            smallest = 2
    if needs(smallest) == math.inf:
        raise ValueError(
            f"Nothing fits: a batch of {smallest} exceeds the budget, or the device's own memory"
        )
    raise ValueError(
        f"Nothing fits in {format_bytes(limit)}: a batch of {smallest} needs "
        f"{format_bytes(needs(smallest))}, weights and optimizer state included. Raise memory"
    )


def _limit(memory: Any, device: torch.device) -> int:
    if memory is None and device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        cap = torch.cuda.get_per_process_memory_fraction(device) * total
        return int(min(cap, free + torch.cuda.memory_reserved(device)))
    if fraction := parse_percent(memory):
        return int(fraction * capacity(device))
    if (nbytes := parse_bytes(memory) or 0) >= 1024:
        return nbytes
    raise ValueError(
        'memory must be bytes, a size such as "16GiB", "16 GB" or "8G", a percentage such as '
        f'"50%", or, for a model on a GPU, None; got {memory!r}'
    )


def _with_batch(batch: int, arguments: Any) -> Any:
    sizes = [len(tensor) for tensor in tensor_leaves(arguments) if tensor.dim()]
    if not sizes:
        raise ValueError("No input has a first dimension, to take as the batch")

    def resize(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.dim() or len(tensor) != sizes[0]:
            return tensor
        shape = (batch, *tensor.shape[1:])
        order = [0, *(dim for dim in order_of(tensor.stride()) if dim)]
        return tensor.new_empty_strided(shape, dense(shape, order))

    return converted(arguments, resize)


def _bytes_needed(request: Request, optimizer: optimizers.OptimizerMemory, batch: int) -> float:
    resize = functools.partial(_with_batch, batch)
    try:
        planning = plan_without_running(request, resize)
    except RuntimeError as error:
        if not meter.is_out_of_memory(error):
            raise
        return math.inf  # in the forward of a model that needs real values
    # Not so for a fraction, which a small batch may miss and a larger one meet.
    if Budget.parse(request.options["budget"]).nbytes and planning.forecast.shortfall:
        return math.inf
    step = planning.forecast.peak_bytes
    if planning.forecast.eager:  # the plans do not cover it, so count on no saving at all
        try:
            with request.running(True, resize) as subject:
                step = max(step, record_step(subject).peak)
        except NeedsData:
            reason = next(iter(planning.forecast.eager))
            raise ValueError(f"The model's memory cannot be planned, since {reason}") from None
    step = max(step, optimizer.update)
    if request.device.type == "cuda":
        waste = max((plan.waste_bytes for plan in planning.forecast.plans), default=0)
        step += max(int(_RESERVED_SHARE * step), waste) + _RESERVED_BYTES
    return step + sum(resident_bytes(request, planning.subject, optimizer.state).values())


def largest_within(needs: Callable[[int], float], limit: int, fits: int) -> int:
    """An n from `fits` up that is within the limit, where n + 1 is not.

    Each probe is a capture and a plan, so it follows the slope, which is nearly constant. If that
    twice fails to halve the bracket, it bisects.
    """
    low, high, previous, stalls = fits, None, None, 0
    while high is None or high - low > 1:
        other = previous if high is None else high
        slope = 0.0 if other is None else (needs(other) - needs(low)) / (other - low)
        guess = low + int((limit - needs(low)) / slope) if 0 < slope < math.inf else None
        if high is None:
            if low >= _LARGEST:
                raise ValueError("The model's memory does not grow with the batch")
            probe = min(guess or 16 * low, 64 * low, _LARGEST)
        else:
            probe = min((low + high) // 2 if guess is None or stalls > 1 else guess, high - 1)
        probe, width = max(probe, low + 1), None if high is None else high - low
        if needs(probe) <= limit:
            previous, low = low, probe
        else:
            high = probe
        stalls = stalls + 1 if width and high and 2 * (high - low) > width + 1 else 0
    return low
