"""`max_batch_size`: search over plans made on fake tensors, from one capture."""

import functools
import math
import reprlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..compat.prediction import is_bookkeeping, leave_open
from ..compat.tensors import is_plain, tensor_leaves
from ..driver.examples import capacity
from ..driver.frames import ROUND_LENGTH
from ..errors import BadInput, setting, worded
from ..ir.strides import dense, order_of
from ..plan.budget import RESERVED_BYTES, RESERVED_SHARE, Budget
from ..sizes import format_bytes, format_needed, parse_bytes, parse_percent
from . import meter
from .job import Loop
from .optimizers import OptimizerLike
from .plans import Planning
from .recorder import holding_outputs, record_call
from .records import Parts
from .request import NeedsData, Refused, Request, Resize
from .subject import Subject, converted
from .trace import OUTPUTS, Trace

_LARGEST = 1 << 31
_SCALAR_BYTES = 512  # as a card's allocator rounds it


class Largest(int):
    """The largest size with memopt. `eager` is the largest without: 0 if none, None if unknown."""

    eager: int | None

    def __repr__(self) -> str:
        return f"{int(self)} (eager: {self.eager})"

    __str__ = int.__repr__


def max_batch_size(
    model: nn.Module,
    input_size: Any = None,
    memory: int | str | None = None,
    *,
    optimizer: OptimizerLike | None = None,
    dim: int = 0,
    card: str | None = None,
    accumulate: int = 1,
    **options: Any,
) -> Largest:
    """The largest batch at which the model, optimized with these arguments, fits in `memory`.

    The result is an int, whose `eager` is the largest batch without memopt. The model is left as
    it was. Takes the arguments of `profile`, and:

    Args:
        memory: For weights, inputs, optimizer state and the step together, all on the device:
            bytes, a size such as "16GiB", or a percentage of the device's. None is what this
            process can have of the GPU.
        dim: The dimension of the inputs to search, whatever size it is given as. 1 is the length
            of a batch of tokens.

    Raises:
        ValueError: If not even the smallest batch fits.
    """
    request = Request(
        model, input_size, card=card, accumulate=accumulate, whole_job=True, **options
    )
    return largest(request, memory, optimizer, dim)


def largest(
    request: Request,
    memory: Any,
    optimizer: OptimizerLike | None,
    dim: int,
    announce: Callable[[str], None] = lambda stage: None,
) -> Largest:
    if type(dim) is not int or dim < 0:
        raise BadInput(f"dim is 0 for the batch, or 1 for the length; got {reprlib.repr(dim)}")
    limit = _limit(memory, request)
    search = _Search(request, Loop(request, optimizer), dim, limit, announce)
    with request.leaving_the_model():
        try:
            eager: int | None = search.largest(search.eager_needs, 2)
        except NeedsData:
            eager = None
        if not (ours := search.largest(search.memopt_needs, max(2, eager or 0))):
            raise search.nothing_fits()
    found = Largest(ours)
    found.eager = eager
    return found


def _limit(memory: Any, request: Request) -> int:
    target, device = request.target, request.device
    if memory in (None, "auto") and target.named:
        return target.capacity
    if memory in (None, "auto") and device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        cap = torch.cuda.get_per_process_memory_fraction(device) * total
        return int(min(cap, free + torch.cuda.memory_reserved(device)))
    if fraction := parse_percent(memory):
        return target.bytes_of(memory) if target.named else int(fraction * capacity(device))
    if (nbytes := parse_bytes(memory) or 0) >= 1024:
        return nbytes
    raise BadInput(
        f'{setting("memory")} must be bytes, a size such as "16GiB", "16 GB" or "8G", a percentage '
        f'such as "50%", or, for a GPU or a named card, None; got {reprlib.repr(memory)}'
    )


def _resized(dim: int, size: int, arguments: Any) -> Any:
    """The first input that has this dimension gets that size, and so does each as long there."""
    sizes = [tensor.shape[dim] for tensor in tensor_leaves(arguments) if tensor.dim() > dim]
    if not sizes:
        raise BadInput(f"No input has a dimension {dim}, whose size could be searched")

    def resize(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dim() <= dim or tensor.shape[dim] != sizes[0]:
            return tensor
        shape = (*tensor.shape[:dim], size, *tensor.shape[dim + 1 :])
        order = [0, *(each for each in order_of(tensor.stride()) if each)]
        like = tensor.new_empty_strided(shape, dense(shape, order), device="meta")
        if tensor.is_meta or not (sizes[0] and is_plain(tensor) and is_bookkeeping(like)):
            return like
        # Stretched, a mask keeps its padding.
        return tensor.index_select(dim, torch.arange(size, device=tensor.device) * sizes[0] // size)

    return converted(arguments, resize)


class _Search:
    def __init__(
        self, request: Request, loop: Loop, dim: int, limit: int, announce: Callable[[str], None]
    ) -> None:
        self.request, self.loop, self.dim, self.limit = request, loop, dim, limit
        self.name, self.announce = "length" if dim else "batch", announce
        self.eager_needs = functools.cache(self._eager_needs)
        self.memopt_needs = functools.cache(self._memopt_needs)
        self._captured: Planning | None = None
        self._leaves_open = True

    def largest(self, needs: Callable[[int], float], start: int) -> int:
        """0 if none fits. Lengths are round, unless they are short."""
        unit = ROUND_LENGTH if self.dim else 1
        for first in dict.fromkeys([max(unit, start // unit * unit), max(unit, 2)]):
            if needs(first) <= self.limit:
                return unit * largest_within(lambda n: needs(unit * n), self.limit, first // unit)
        if needs(2) <= self.limit:
            return largest_within(needs, self.limit, 2)
        return int(self._smallest(needs) == 1 and needs(1) <= self.limit)

    def _smallest(self, needs: Callable[[int], float]) -> int:
        try:
            needs(1)
        except Refused:  # batch norm, in training
            return 2
        return 1

    def nothing_fits(self) -> BadInput:
        smallest = self._smallest(self.memopt_needs)
        if (needed := self.memopt_needs(smallest)) == math.inf:
            return BadInput(
                f"Nothing fits: a {self.name} of {smallest} exceeds the budget, or the device's "
                "own memory"
            )
        capped = worded("memopt.profile(memory=...)", "Without --largest, the command")
        return BadInput(
            f"Nothing fits in {format_bytes(self.limit)}: a {self.name} of {smallest} needs "
            f"{format_needed(int(needed))}, weights and optimizer state included. {capped} tells "
            "whether it fits with some of those on the host"
        )

    def _resize(self, size: int) -> Resize:
        return functools.partial(_resized, self.dim, size)

    def _eager(self, size: int) -> tuple[Parts, int]:
        """The job, and the bytes that the loop holds beside it."""

        def record(subject: Subject) -> tuple[Parts, int]:
            trace = holding_outputs(record_call(subject, self.loop.on_card))
            beside, self.request.likes = _beside(trace), subject.likes
            return self.loop.eager(trace, subject, self.limit - beside), beside

        return self.request.run(record, True, self._resize(size))

    def _eager_needs(self, size: int) -> float:
        """Where it fits, the allocator may fill all the room. The tensors alone show the slope."""
        self.announce(f"Trying eager with a {self.name} of {size}")
        parts, beside = self._eager(size)
        needed = parts.total + beside
        return needed - parts.allocator if needed <= self.limit else needed

    def _memopt_needs(self, size: int) -> float:
        self.announce(f"Trying memopt with a {self.name} of {size}")
        try:
            planning = self._planned(size)
        except RuntimeError as error:
            if not meter.is_out_of_memory(error):
                raise
            return math.inf  # in the forward of a model that needs real values
        forecast = planning.forecast
        # Not so for a fraction, which a small batch may miss and a larger one meet.
        if Budget.parse(self.request.options["budget"]).nbytes and forecast.shortfall:
            return math.inf
        step = forecast.peak_bytes
        beside = _beside(planning.trace()) if forecast.plans else 0
        if forecast.eager or not forecast.plans:  # plans do not cover it, so count on no saving
            try:
                eager, beside = self._eager(size)
            except NeedsData:
                reason = next(iter(forecast.eager), "none of it is captured")
                raise BadInput(f"The model's memory cannot be planned, since {reason}") from None
            step = max(step, eager.gradients + eager.activations)
        gaps = max(int(RESERVED_SHARE * step), forecast.waste_bytes) + RESERVED_BYTES
        return self.loop.parts(step, planning.subject).total + beside + gaps * self.loop.on_card

    def _planned(self, size: int) -> Planning:
        """With the searched size left open, one capture serves all that its guards allow."""
        request, resize = self.request, self._resize(size)
        try:
            if self._captured is None:
                planning = self._captured = request.run(self._capture, True, resize)
            else:
                planning = self._captured
                with request.blaming(request.called(planning.subject, resize), resize):
                    planning.plan()
        except NeedsData:
            return request.run(lambda each: Planning(each, request, False), False, resize)
        if self._leaves_open and planning.forecast.eager:  # perhaps only for the open size
            self._captured, self._leaves_open = None, False
            return self._planned(size)
        return planning

    def _capture(self, subject: Subject) -> Planning:
        long_enough = [each for each in subject.inputs if each.dim() > self.dim]
        for each in long_enough if self._leaves_open else ():
            if each.shape[self.dim] == long_enough[0].shape[self.dim]:
                leave_open(each, self.dim)
        return Planning(subject, self.request, measure=False)


def _beside(trace: Trace) -> int:
    """What a usual loop adds: the last call's outputs, or a loss that is made of this one's."""
    outputs = [each.nbytes for each in trace.tensors if each.category == OUTPUTS]
    own_loss = trace.boundary >= len(trace.steps) or min(outputs, default=0) <= _SCALAR_BYTES
    return sum(outputs) * (1 if own_loss else 2)


def largest_within(needs: Callable[[int], float], limit: int, fits: int) -> int:
    """An n from `fits` up that is within the limit, where n + 1 is not.

    Each probe is a plan, so it follows the slope, which is nearly constant. If that
    twice fails to halve the bracket, it bisects.
    """
    low, high, previous, stalls = fits, None, None, 0
    while high is None or high - low > 1:
        other = previous if high is None else high
        slope = 0.0 if other is None else (needs(other) - needs(low)) / (other - low)
        guess = low + int((limit - needs(low)) / slope) if 0 < slope < math.inf else None
        if high is None:
            if low >= _LARGEST:
                raise BadInput("The memory that the model needs does not grow with that size")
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
