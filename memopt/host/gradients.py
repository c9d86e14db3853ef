"""Send the gradients of weights on the host after them, as backward makes them.

Autograd leaves each on the card as `.grad`. If there was one already, that is put aside first, and
comes up to be added on the card. Backward goes on meanwhile.
"""

import functools
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .. import compat
from . import blocks, link, pending
from .residence import Residence, move


class _Piece(NamedTuple):
    new: torch.Tensor  # on the card
    home: torch.Tensor
    old: torch.Tensor | None  # the card's copy of what was at home
    arrival: link.Arrival
    completes: Callable[[], None] | None = None  # to call once the last piece has been added up


class Sender:
    def __init__(self, residence: Residence, lookahead: int) -> None:
        """What is under way takes at most `lookahead` bytes, beside the latest gradient."""
        self.residence, self.share = residence, lookahead // 3
        self._rising, self._falling = deque[_Piece](), deque[_Piece]()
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
        weight.grad, count = proxy, max(1, self.share // new.itemsize)
        if watched:
            pending.settle(weight)
        self._under_way[id(weight)], proxy.arrival = proxy, self.drain
        completes = functools.partial(proxy.note_norm, new) if proxy.is_sealed else None
        pieces = list(zip(*(link.in_memory_order(t).split(count) for t in (new, home))))
        for left, (piece, place) in enumerate(pieces, 1 - len(pieces)):
            self._advance(self.share - piece.nbytes)
            if old is None:
                self._let_fall(piece, place, None if left else completes)
            else:
                copy = torch.empty_like(piece)
                arrival = link.upload([(copy, place)], new.device)
                self._rising.append(
                    _Piece(piece, place, copy, arrival, None if left else completes)
                )
        if watched or new.nbytes > self.share:
            self.drain()

    def _advance(self, most: int) -> None:
        while sum(each.new.nbytes for each in self._rising) > most:
            new, home, old, arrival, completes = self._rising[0]
            arrival()
            self._rising.popleft()
            assert old is not None
            self._let_fall(new.add_(old), home, completes)

    def _let_fall(
        self, new: torch.Tensor, home: torch.Tensor, completes: Callable[[], None] | None
    ) -> None:
        self._land(self.share - new.nbytes)
        self._falling.append(_Piece(new, home, None, link.download([(home, new)], new.device)))
        if completes is not None:
            completes()

    def _land(self, most: int) -> None:
        while sum(each.new.nbytes for each in self._falling) > most:
            self._falling[0].arrival()
            self._falling.popleft()

    def drain(self) -> None:
        """After this, the computing stream finds every gradient whole."""
        with torch.no_grad():
            self._advance(0)
        self._land(0)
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
