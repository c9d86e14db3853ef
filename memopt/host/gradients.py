"""Send the gradients of weights on the host after them, as backward makes them.

Autograd leaves each on the card as `.grad`. If there was one already, that is put aside first, and
comes up to be added on the card. Backward waits for none of this until the room for it is full.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .. import compat
from . import blocks, link, pending
from .residence import Residence, move

_LANES = 3  # so that one piece of a sum comes up while the last is added


class _Journey(NamedTuple):
    new: torch.Tensor  # on the card
    proxy: pending.Pending
    arrivals: list[link.Arrival]


class Sender:
    def __init__(self, residence: Residence, lookahead: int) -> None:
        """What is under way takes at most `lookahead` bytes."""
        self.residence, self.piece = residence, max(16, lookahead // 256 * 16)
        self.room = lookahead - _LANES * self.piece
        self._journeys, self._scratch = deque[_Journey](), list[torch.Tensor]()
        self._lanes = itertools.cycle(range(_LANES))
        self._under_way: dict[int, pending.Pending] = {}  # by their weights' ids
        self._aside = WeakIdKeyDictionary()
        self._hooks: dict[int, tuple[Any, ...]] = {}

    def watch(self, weights: list[torch.Tensor]) -> None:
        """These and no others."""
        nodes = {id(each): compat.autograd.accumulator(each) for each in weights}
        for key, (node, *handles) in list(self._hooks.items()):
            if nodes.get(key) is not node:
                del self._hooks[key]
                pending.settle(node.variable)
                for handle in handles:
                    handle.remove()
        for weight in weights:
            if id(weight) not in self._hooks:
                before = nodes[id(weight)].register_prehook(_weakly(self._put_aside, weight))
                after = compat.autograd.hook_accumulated(weight, _weakly(self._send, weight))
                self._hooks[id(weight)] = nodes[id(weight)], before, after

    def _put_aside(self, weight: torch.Tensor, arriving: tuple[torch.Tensor | None]) -> None:
        if id(weight) in self._under_way:
            self.drain()
        travels, waiting = self._travels(weight, arriving[0]), pending.sealed(weight.grad)
        if waiting is None or waiting.factors or not travels or waiting.stride() != weight.stride():
            pending.settle(weight)
        self._aside.pop(weight, None)  # left by a backward that failed
        if not travels or (old := weight.grad) is None or old.requires_grad:
            return
        if isinstance(old, pending.Pending) or compat.tensors.is_plain(old):
            self._aside[weight] = old
            if self._bring_home(weight, old):
                weight.grad = None

    def _travels(self, weight: torch.Tensor, gradient: torch.Tensor | None) -> bool:
        plain = gradient is not None and compat.tensors.is_plain(gradient)
        # Autograd adds nothing to a weight that was frozen after forward.
        accumulates = weight.requires_grad and not torch.is_grad_enabled()
        return plain and accumulates and self.residence.keeps_on_host(weight)

    def _bring_home(self, weight: torch.Tensor, gradient: torch.Tensor) -> bool:
        """One that must stay, such as a view of the user's flat buffer, is added to in place."""
        there = isinstance(gradient, pending.Pending) or move([gradient], to_host=True)
        return there and gradient.stride() == weight.stride()

    def _send(self, weight: torch.Tensor, _: torch.Tensor) -> None:
        new, old = weight.grad, self._aside.pop(weight, None)
        if new is None or new is old or not self._travels(weight, new):
            return
        if old is None and blocks.on_host(new):
            return
        # Other hooks, and DistributedDataParallel's, read it at once.
        watched = compat.autograd.has_gradient_hooks(weight) or compat.callers.is_distributed()
        proxy = _proxy(weight, new, old)
        home = proxy.target
        if new.stride() != home.stride():
            new = torch.empty_like(home).copy_(new)
        if not self._under_way:
            compat.autograd.however_backward_ends(self.drain)
        weight.grad = proxy
        if watched:
            pending.settle(weight)
        self._under_way[id(weight)], proxy.arrival = proxy, self.drain
        self._journeys.append(journey := _Journey(new, proxy, []))
        if old is None:
            journey.arrivals.append(link.download([(home, new)], new.device))
        else:
            journey.arrivals.extend(self._add(home, new))
        if watched:
            self.drain()
        self._land(self.room)

    def _add(self, home: torch.Tensor, new: torch.Tensor) -> Iterator[link.Arrival]:
        while len(self._scratch) < _LANES:
            self._scratch.append(torch.empty(self.piece, dtype=torch.uint8, device=new.device))
        count = self.piece // new.itemsize
        pieces = zip(*(link.in_memory_order(each).split(count) for each in (home, new)))
        for (there, here), lane in zip(pieces, self._lanes):
            yield link.add(there, here, self._scratch[lane].view(new.dtype)[: len(here)], lane)

    def _land(self, most: int) -> None:
        while self._journeys and sum(each.new.nbytes for each in self._journeys) >= most:
            new, proxy, arrivals = self._journeys[0]
            for arrival in arrivals:
                arrival()
            if proxy.is_sealed:
                proxy.note_norm(new)
            self._journeys.popleft()

    def drain(self) -> None:
        """After this, the computing stream finds every gradient whole."""
        self._land(0)
        self._scratch.clear()
        while self._under_way:
            _, proxy = self._under_way.popitem()
            proxy.arrival = None
            if not proxy.is_sealed:
                proxy.used()


def _proxy(weight: torch.Tensor, new: torch.Tensor, old: torch.Tensor | None) -> pending.Pending:
    """Even a plain gradient has one while it travels, so that a hook that reads it waits."""
    if isinstance(old, pending.Pending):
        return old
    proxy = pending.Pending(blocks.empty_like(new) if old is None else old, weight)
    proxy.is_sealed = old is None
    return proxy


def _weakly(method: Callable[..., None], weight: torch.Tensor) -> Callable[[Any], None]:
    """A hook that keeps neither its weight nor its sender alive."""
    owner, target = weakref.WeakMethod(method), weakref.ref(weight)

    def hook(argument: Any) -> None:
        if (alive := owner()) is not None:
            alive(target(), argument)

    return hook
