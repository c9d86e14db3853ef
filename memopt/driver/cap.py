"""A cap on all that one model's job reserves on the card: `optimize(model, memory=...)`.

If everything fits, nothing streams. Otherwise plans fetch every large weight. Whatever room
they leave holds some of those for good, so that their fetch is a copy within the card.
"""

import contextlib
import functools
import weakref
from collections.abc import Container, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from .. import compat, host_memory
from ..errors import BadInput, CapError
from ..host import blocks, copies, jobs, optimizers, products
from ..host.gradients import Sender
from ..host.residence import Residence, Weight
from ..ops import transfers
from ..plan.budget import Budget
from ..plan.plan import Plan
from ..runtime import whole_blocks
from ..runtime.forward import Forward, PassedOn
from ..sizes import format_bytes, parse_bytes, parse_percent
from . import converting, moving
from .limiter import Limiter
from .shared_gradients import SharedGradients
from .shares import Outside, Shares
from .waiting import Waiting, peak_bytes_of

_FULLEST = 0.92  # of what is usable: if weights and their state take more, no step fits beside them
_HOST_SHARE = 0.75  # of this process's memory
_HEADROOM = 1.1  # over a step's peak, so that a slightly larger step moves nothing
_LOSS_GROWTH = 1.25  # at least, as each enlargement of its room costs a search


def cap_bytes(memory: Any, device: torch.device) -> int:
    if nbytes := parse_bytes(memory):
        return nbytes
    if device.type != "cuda":
        raise BadInput(f"memory={memory!r} is a share of a GPU, but the device is {device}")
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(torch.cuda.get_per_process_memory_fraction(device) * total)
    if share := parse_percent(memory):
        return int(share * total)
    return min(int(0.97 * free), allowed - torch.cuda.memory_reserved(device))


class Cap:
    def __init__(self, model: nn.Module, memory: Any, device: torch.device) -> None:
        """Nothing moves until `adopt`."""
        moving.check_movable(model)
        weights = moving.weights_of(model)
        self.model, self.device = weakref.ref(model), device
        self.origin = weights[0].device if weights else device
        self.nbytes = cap_bytes(memory, device) + (memory == "auto") * self._on_card(weights)
        self.shares, self.residence = Shares(self.nbytes), Residence()
        self.residence.trains = model.training and torch.is_grad_enabled()
        self.streams = False
        self.sender = Sender(self.residence, self.shares.lookahead)
        self.epoch = 0  # plans of an earlier one no longer hold
        # In bytes: what never streams, the largest step, and the room for steps and for a loss.
        self._fixed = self._step = self._working = self._loss_bytes = 0
        self._asked = self._outside = Outside()  # the second includes the loss
        self._waiting = Waiting(device)
        self._shared: dict[int, SharedGradients | None] = {}  # by autograd's number for a backward
        self._at_first = self._others = 0  # on the card: of its weights, and of small strangers
        self._seen: Hashable = None
        self._limiter: Limiter | None = None
        blocks.keep_idle_for(self)

    def _on_card(self, weights: Sequence[torch.Tensor]) -> int:
        here = (each for each in weights if each.device == self.device and not blocks.on_host(each))
        return sum(each.nbytes for each in here)

    def _overflows(self, weights: Sequence[torch.Tensor]) -> bool:
        return sum(map(self.residence.cost, weights)) > _FULLEST * self.shares.usable

    def _large(self, weights: Sequence[torch.Tensor], shares: Shares) -> list[torch.Tensor]:
        costs = [self.residence.cost(each) for each in weights]
        staying = shares.staying([each.nbytes for each in weights], costs)
        return [each for index, each in enumerate(weights) if index not in staying]

    def check(self) -> None:
        """Raise if no step at all could run."""
        weights = self._weights(anywhere=True)
        large = self._large(weights, self.shares)
        largest = max(large, key=lambda each: each.nbytes, default=None)
        needed = 0 if largest is None else largest.nbytes + self.residence.gradient_bytes(largest)
        if self._overflows(weights) and needed >= self._left_by(self.shares, weights):
            raise self.too_small(needed, "its weights alone, before any activations")

    def _leaving(self) -> moving.Leaving:
        weights = self._weights(anywhere=True)
        self.streams = self._overflows(weights)
        leaving = self._large(weights, self.shares) if self.streams else []
        self._check_host(leaving)
        return moving.Leaving.of(leaving)

    def adopt(self) -> None:
        model = self.model()
        assert model is not None
        moving.bring(model, self.device, self._leaving())
        self._at_first = self._on_card(self._weights())
        self._limiter = Limiter(self.device, self.shares.limit - self._at_first)
        for served in (optimizers, converting, copies):
            served.intercept()
        jobs.living.add(self)
        self.settle()

    def _check_host(self, leaving: Sequence[torch.Tensor]) -> None:
        """A weight that is on the host already only changes its memory."""
        new = (w for w in leaving if w.device.type != "cpu" and not blocks.on_host(w))
        gradients = (self.residence.gradient_bytes(w) for w in leaving if w.grad is None)
        blocks.check_room(sum(each.nbytes for each in new) + sum(gradients))

    def release(self) -> None:
        """Leave the model where it came from, and the optimizers' state with it."""
        jobs.living.discard(self)
        whole_blocks.release(self)
        self.sender.watch([])
        if (model := self.model()) is None:
            return
        state = [each for weight in self._weights() for each in self.residence.state_of(weight)]
        try:
            moving.take_back(model, self.origin)
        except torch.OutOfMemoryError:
            moving.take_back(model, torch.device("cpu"))
        for each in state:
            each.data = each.to(next(model.parameters()).device, copy=blocks.on_host(each))
            blocks.release_idle()

    def _weights(self, anywhere: bool = False) -> list[torch.Tensor]:
        weights = moving.weights_of(model) if (model := self.model()) is not None else []
        return [each for each in weights if anywhere or each.device == self.device]

    def owns(self, weight: torch.Tensor) -> bool:
        return weight in self.residence.weights

    def limited(self) -> contextlib.AbstractContextManager[None]:
        return self._limiter.applied() if self._limiter else contextlib.nullcontext()

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        optimizers.end_broken_step()
        if self._limiter is None:  # it was loaded or copied with its model
            self.adopt()
        self.residence.trains |= torch.is_grad_enabled()
        # Outside plans, autocast would keep a copy of every weight on the card.
        caches, loss_bytes = torch.is_autocast_cache_enabled(), self._loss_bytes
        self._count_strangers()
        whole_blocks.start_afresh(self.device)
        with self.limited():
            self.settle()
            torch.set_autocast_cache_enabled(False)
            try:
                yield
            except CapError:  # or a smaller batch would be refused too
                self._set_aside(self._asked, loss_bytes)
                raise
            finally:
                torch.set_autocast_cache_enabled(caches)

    def _count_strangers(self) -> None:
        """A few are the batch, which fits the cap. Many are another model, which comes on top."""
        assert self._limiter is not None
        ours = self.residence.held_bytes() + self._waiting.on_card_bytes() - self._at_first
        strangers = max(0, self._limiter.allocated_since() - ours)
        self._others = strangers * (strangers <= self.nbytes // 8)
        beyond = self._step + self._others - self._for_steps() - self.nbytes // 32
        self._limiter.extra = max(0, beyond) if self._others else int(_HEADROOM * strangers)
        self._limiter.extra -= self._outside.passing(self.shares)

    def leave_room(self, outside: Outside) -> None:
        """For code that runs beside the plans, where the allocator is not held to the cap."""
        self._set_aside(Outside._make(map(max, outside, self._asked)), self._loss_bytes)

    def _set_aside(self, asked: Outside, loss_bytes: int) -> None:
        self._asked, self._loss_bytes = asked, loss_bytes
        most = asked._replace(known_bytes=max(asked.known_bytes, loss_bytes))
        if most != self._outside:
            self._outside, self._seen, self.epoch = most, None, self.epoch + 1

    def leave_room_for_a_loss(self, needed: int) -> None:
        if needed > max(left := self._loss_bytes, self.nbytes // 32):  # less fits beside the batch
            self._set_aside(self._asked, max(needed, int(_LOSS_GROWTH * left)))
            self.settle()

    def waits(self, forward: Forward) -> None:
        self._waiting.add(forward)

    def clear_the_way(self, peak_bytes: int, own: Container[Forward]) -> None:
        """For a step that needs so much, and what its `own` graphs have saved."""
        self._waiting.shrink_to(max(0, self._for_steps() - peak_bytes), but=own)

    def backward_starts(self, forward: Forward) -> PassedOn | None:
        stack = contextlib.ExitStack()
        stack.enter_context(self.limited())
        compat.autograd.however_backward_ends(stack.close)
        compat.autograd.after_backward(transfers.check_weights)
        self.clear_the_way(peak_bytes_of(forward), [forward])
        self._waiting.bring_back(forward)
        if (number := compat.autograd.backward_id()) not in self._shared:
            calls = list(self._waiting)
            self._shared[number] = SharedGradients(calls) if len(calls) > 1 else None
            stack.callback(self._shared.pop, number)
        shared = self._shared[number]
        return None if shared is None else functools.partial(shared.passed_on, forward)

    def settle(self) -> None:
        """Take in weights that were added, replaced, frozen or thawed."""
        weights, known = self._weights(), self.residence
        if self._seen == self._outline(weights):
            return
        if not self.streams and self._overflows(weights):
            self.streams, self._fixed = True, -1
        if self.streams:
            self._serve_streaming()
        large = self._large(weights, self.shares) if self.streams else []
        self._check_host(large)
        streaming = {id(each) for each in (*large, *known.streaming())}
        before, known.weights = known.weights, type(known.weights)()
        for each in weights:
            weight = known.weights[each] = before.get(each) or Weight(False, False)
            weight.streams, weight.on_host = id(each) in streaming, blocks.on_host(each)
        fixed = sum(self._held(each) for each in weights if id(each) not in streaming)
        if fixed > self._fixed:
            self._fixed, self.epoch = fixed + self.nbytes // 200, self.epoch + 1
        self.sender.watch([each for each in known.streaming() if each.requires_grad])
        self._place()

    def _serve_streaming(self) -> None:
        products.intercept()

    def _outline(self, weights: Sequence[torch.Tensor]) -> Hashable:
        each = tuple((id(w), w.data_ptr(), w.requires_grad) for w in weights)
        return each, self.streams, self.residence.trains, self.residence.resized

    def _held(self, weight: torch.Tensor) -> int:
        """Of one that never streams. Plans count its gradient."""
        return self.residence.cost(weight) - self.residence.gradient_bytes(weight)

    def _place(self) -> None:
        known = self.residence
        working = max(self._working, self.shares.stepping * known.trains)
        known.room = max(0, self._for_steps() - working) if self._working else 0
        known.shed()
        if known.room:
            known.fill()
        self._seen = self._outline(self._weights())

    def _for_steps(self) -> int:
        sending = any(map(self.residence.gradient_bytes, self.residence.streaming()))
        left = self.shares.usable - self._outside.total(self.shares)
        return left - self._fixed - self.shares.lookahead * sending

    def _left_by(self, shares: Shares, weights: Sequence[torch.Tensor]) -> int:
        """For a step under another cap, whose plan may fetch further ahead."""
        large = self._large(weights, shares)
        sending = any(map(self.residence.gradient_bytes, large))
        fixed = sum(map(self.residence.cost, weights)) - sum(map(self.residence.cost, large))
        fixed += self._outside.total(shares)
        ahead = shares.lookahead - self.shares.lookahead
        return shares.usable - fixed - shares.cap // 200 - shares.lookahead * sending - ahead

    def budget(self) -> Budget:
        return Budget(nbytes=max(1, self._for_steps()), slowdown=1.08, frugal=self.streams)

    def host_room(self) -> int:
        """For parked tensors, once all that streams is there."""
        streaming = sum(map(self.residence.cost, self.residence.streaming()))
        return max(0, int(_HOST_SHARE * host_memory.total()) - streaming)

    def streamed_among(self, inputs: Sequence[torch.Tensor]) -> list[int]:
        """Which of a graph's inputs its plans are to fetch."""
        known = self.residence
        weights = {each.untyped_storage(): known.weights[each] for each in known.streaming()}
        homes = {
            at: x.untyped_storage() for at, x in enumerate(inputs) if compat.tensors.has_storage(x)
        }
        found = {at: weights[home] for at, home in homes.items() if home in weights}
        for weight in found.values():
            weight.is_planned = True
        return list(found)

    def is_filled_by(self, peak_bytes: int, plan: Plan | None) -> bool:
        """With the gaps that the plan may leave."""
        gaps = 0 if plan is None else whole_blocks.gap_bytes(plan, self.nbytes)
        return peak_bytes + gaps > self._for_steps()

    def expect(self, peak_bytes: int, plan: Plan | None = None) -> None:
        """Make room for so much more."""
        if self.is_filled_by(peak_bytes, plan):
            self._keep_blocks_whole()
        self._step = max(self._step, peak_bytes)
        peak_bytes += self._waiting.on_card_bytes() + self._others
        if self.streams and min(peak_bytes, self._for_steps()) > self._working:
            self._working = min(int(_HEADROOM * peak_bytes), self._for_steps())
            self._place()

    def _keep_blocks_whole(self) -> None:
        if self.device.type == "cuda":
            whole_blocks.keep_for(self)

    def start_streaming(self) -> None:
        self.streams, self._fixed = True, -1
        self.settle()

    def too_small(self, peak_bytes: int, culprit: str) -> CapError:
        weights, cap = self._weights(anywhere=True), self.nbytes
        while cap == self.nbytes or self._left_by(Shares(cap), weights) < peak_bytes:
            cap += cap // 100 + 1
        if 2 * self._loss_bytes > peak_bytes:
            culprit = (
                f"the loss, which gets {format_bytes(self._loss_bytes)} since it is computed "
                "outside the model (inside, it would be planned too)"
            )
        return CapError(self.nbytes, cap, culprit)
