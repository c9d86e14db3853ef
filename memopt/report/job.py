"""All that a training loop holds, for eager and for memopt: the step, and what lasts beside it."""

import functools
import itertools

import torch

from ..driver.placement import Held
from ..plan.layout.reserve import Event
from . import allocator, optimizers
from .optimizers import OptimizerLike
from .plans import Planning
from .records import Parts
from .request import Request
from .subject import Subject, storage_bytes
from .trace import Trace

# Beside a plan: the loss, and the blocks that clipping and the first call leave behind.
_UNPLANNED_BYTES = 128 << 20


class Loop:
    """Calls whose loss alone is kept, each with its backward, and then the optimizer's step."""

    def __init__(self, request: Request, optimizer: OptimizerLike | None) -> None:
        self.request, model = request, request.model
        self.on_card = request.target.is_card
        self._cublas_bytes = request.cublas_bytes
        self.weights = storage_bytes([*model.parameters(), *model.buffers()])
        trained = (each for each in model.parameters() if each.requires_grad)
        self.gradients = storage_bytes(trained) * request.trains
        # A verdict that left the state out would be too hopeful. `optimize` assumes Adam's too.
        self.assumes_adam = optimizer is None and request.whole_job and self.gradients > 0
        optimizer = torch.optim.AdamW if self.assumes_adam else optimizer
        self.optimizer = optimizers.memory_of(optimizer, model, self.on_card)
        self.steps = optimizer is not None

    @property
    def state_share(self) -> float:
        return self.optimizer.state / max(1, self.gradients)

    @functools.cached_property
    def _sizes(self) -> list[int]:
        model = self.request.model
        return [storage_bytes([each]) for each in (*model.parameters(), *model.buffers())]

    @functools.cached_property
    def _rounding(self) -> int:
        """What the allocator adds to the weights and the optimizer's state."""
        sizes = [*self._sizes, *self.optimizer.state_sizes]
        return allocator.reserved_bytes([Event(*each) for each in enumerate(sizes)]) - sum(sizes)

    def parts(self, step_bytes: int, subject: Subject) -> Parts:
        """With everything on the card. Gradients that no step reaches are not counted."""
        gradients = min(self.gradients, step_bytes)
        activations = step_bytes - gradients + storage_bytes(subject.inputs)
        stepping = max(0, gradients + self.optimizer.step.peak - step_bytes)
        return Parts(self.weights, gradients, self.optimizer.state, activations, stepping, 0)

    def eager(self, trace: Trace, subject: Subject, limit: float) -> Parts:
        """If it does not fit the limit, the total is one that it would fit."""
        accumulates = self.request.accumulate > 1
        step = allocator.loop_events((), trace, optimizers.NONE, accumulates)
        parts = self.parts(max(itertools.accumulate((e.nbytes for e in step), initial=0)), subject)
        if not self.on_card:
            return parts
        sizes = [*self._sizes, *(storage_bytes([each]) for each in set(subject.inputs))]
        events = list(allocator.loop_events(sizes, trace, self.optimizer, accumulates))
        limit -= self._cublas_bytes
        while (reserved := allocator.reserved_bytes(events, limit)) > limit:
            limit = reserved
        return parts._replace(allocator=max(0, reserved - parts.total) + self._cublas_bytes)

    def memopt(self, planning: Planning, eager: Parts, limit: float) -> tuple[Parts, Parts]:
        """What is on the card, and what is on the host."""
        forecast, subject = planning.forecast, planning.subject
        peak = max(forecast.peak_bytes, planning.filled_bytes) - planning.dropped_bytes
        if forecast.eager or not forecast.plans:  # plans do not cover it, so count on no saving
            peak = max(peak, eager.gradients + eager.activations - storage_bytes(subject.inputs))
        # The allocator keeps the blocks of outputs that the caller drops.
        slack = forecast.waste_bytes + self._cublas_bytes + planning.dropped_bytes * self.on_card
        if self.on_card and not forecast.streams:
            slack += self._rounding + _UNPLANNED_BYTES
        if (cap := planning.cap) is None:
            parts, host = self.parts(peak, subject), Held(0, 0, 0, planning.parked_bytes)
            if parts.optimizer_step and self.on_card:  # the arena stays cached while there is room
                idle = max(plan.arena_bytes for plan in forecast.plans) if forecast.plans else 0
                slack += int(min(idle, max(0, limit - parts.total - slack)))
            return parts._replace(allocator=slack), Parts(*host, 0, 0)
        placement = forecast.placement(cap)
        card, host = placement.card, placement.host
        sending = min(cap.shares.lookahead, host.gradients)
        activations = peak - forecast.held_bytes + sending + storage_bytes(subject.inputs)
        parts = Parts(*card._replace(activations=activations), 0, 0)
        if forecast.shortfall is None:  # it holds the allocator to the cap
            if self.on_card and forecast.fills(cap):
                slack = max(slack, cap.shares.limit - parts.total)
            slack = min(slack, max(0, cap.nbytes - parts.total))
        return parts._replace(allocator=slack), Parts(*host, 0, 0)

    def slowdown(self, planning: Planning, host: Parts) -> float | None:
        """memopt's time for a step of the optimizer over eager's, by the planner's prices.

        An optimizer reads and writes all that it touches. The link carries both ways at once.
        """
        roofline, calls = self.request.target.machine.roofline(), self.request.accumulate
        forecast = planning.forecast
        touched = 2 * self.gradients + self.optimizer.state
        stepping = 2 * touched * self.steps / roofline.bytes_per_second
        crossing = (2 * host.gradients + host.optimizer_state) / roofline.link_bytes_per_second
        call = forecast.seconds
        if planning.cap is not None and not host.activations:
            # Plans are priced as if every weight that may be on the host were there.
            waiting = sum(plan.schedule.waiting_seconds for plan in forecast.plans)
            call -= waiting * (1 - host.weights / max(1, self.weights))
        eager = calls * forecast.eager_seconds() + stepping
        return (calls * call + max(stepping, crossing)) / eager if eager else None
