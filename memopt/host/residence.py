"""Which of a model's weights are on the card. Their gradients and optimizer state go with them."""

import gc
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .. import compat
from . import blocks, pending

_USUAL_STATE = 2  # times a weight's bytes, until an optimizer has stepped it: Adam's


@dataclass
class Weight:
    streams: bool  # plans fetch it, so it may be in either place
    on_host: bool
    state_bytes: int | None = None
    is_planned: bool = False  # else any code that uses it reads it where it is


def move(tensors: Sequence[torch.Tensor], to_host: bool) -> bool:
    """Give these views of one storage other memory. Not if anything else views it too."""
    if blocks.on_host(tensors[0]) == to_host:
        return True
    return compat.memory.move(tensors, blocks.empty_like if to_host else torch.empty_like)


class Residence:
    """It keeps no weight and no optimizer alive."""

    def __init__(self) -> None:
        self.weights = WeakIdKeyDictionary()  # of Weight, by tensor
        self.optimizers = weakref.WeakSet[torch.optim.Optimizer]()
        self.trains = False
        self.room = 0  # bytes of the card for those that stream
        self.resized = 0  # how often state has turned out to have another size than was thought

    def keeps_on_host(self, tensor: torch.Tensor) -> bool:
        return tensor in self.weights and self.weights[tensor].on_host

    def state_bytes(self, weight: torch.Tensor) -> int:
        known = self.weights[weight].state_bytes if weight in self.weights else None
        if known is not None:
            return known
        return _USUAL_STATE * self.gradient_bytes(weight)

    def gradient_bytes(self, weight: torch.Tensor) -> int:
        return weight.nbytes * (self.trains and weight.requires_grad)

    def cost(self, weight: torch.Tensor) -> int:
        return weight.nbytes + self.gradient_bytes(weight) + self.state_bytes(weight)

    def state_of(self, weight: torch.Tensor) -> Iterator[torch.Tensor]:
        """What is of a weight's own order of size. A count of steps stays where it is."""
        for optimizer in self.optimizers:
            for each in compat.tensors.tensor_leaves(optimizer.state.get(weight, {})):
                if each.dim() and each.device == weight.device and compat.tensors.is_plain(each):
                    yield each

    def stepped(self, weights: Iterable[torch.Tensor]) -> None:
        """Note how large their state is, and put it where they are."""
        before = self.resized
        for weight in weights:
            if weight in self.weights and (
                weight.grad is not None or any(True for _ in self.state_of(weight))
            ):
                nbytes = sum(each.nbytes for each in self.state_of(weight))
                self.resized += nbytes != self.state_bytes(weight)
                self.weights[weight].state_bytes = nbytes
                self._follow(weight)
        if self.resized != before:
            self.shed()

    def on_card_bytes(self) -> int:
        return sum(self.cost(each) for each in self.streaming() if not self.keeps_on_host(each))

    def held_bytes(self) -> int:
        """On the card now, where gradients and state may not be there yet."""
        here = [(w, known) for w, known in self.weights.items() if not known.on_host]
        return sum(w.nbytes * (1 + (w.grad is not None)) + (k.state_bytes or 0) for w, k in here)

    def streaming(self) -> list[torch.Tensor]:
        return [weight for weight, known in self.weights.items() if known.streams]

    def _by_worth(self) -> list[torch.Tensor]:
        """First those that no plan fetches, then trained ones, which cross the link most.

        Otherwise they are spread through the model, so that the link's load is even.
        """
        weights = self.streaming()
        spread = sorted(range(len(weights)), key=lambda at: at * 0.618034 % 1)
        ordered = (weights[at] for at in spread)
        return sorted(
            ordered, key=lambda w: (self.weights[w].is_planned, not self.gradient_bytes(w))
        )

    def shed(self) -> None:
        """Send weights to the host until the rest fit their room."""
        excess = self.on_card_bytes() - self.room
        for attempt in range(2 * (excess > 0)):
            if attempt and excess > 0:
                gc.collect()  # tracing leaves views of weights in cycles
            for weight in reversed(self._by_worth()):
                if excess > 0 and not self.weights[weight].on_host and self._place(weight, True):
                    excess -= self.cost(weight)

    def fill(self) -> None:
        """Bring back as many as fit."""
        spare = self.room - self.on_card_bytes()
        for weight in self._by_worth():
            if self.weights[weight].on_host and self.cost(weight) <= spare:
                spare -= self.cost(weight) * self._place(weight, False)
        blocks.release_idle()

    def _place(self, weight: torch.Tensor, on_host: bool) -> bool:
        if not move([weight], on_host):
            return False
        self.weights[weight].on_host = on_host
        pending.settle(weight)
        self._follow(weight)
        return True

    def _follow(self, weight: torch.Tensor) -> None:
        for each in (weight.grad, *self.state_of(weight)):
            if each is not None and compat.tensors.is_plain(each) and not each.requires_grad:
                move([each], self.weights[weight].on_host)
