"""Step one of `torch.optim`'s optimizers on the card, on some weights at a time.

Each treats every weight by itself, so its own code can run on copies of a few, with a resident
run's numbers. The next few come up meanwhile, and the last few go down.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import optim

from .. import compat
from . import blocks, link, pending
from .residence import Residence

_ELEMENTWISE = {
    *(optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW, optim.ASGD),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD),
}
_BY_MATRIX = {optim.Adafactor, optim.Muon}
_OVERSIZED = 2  # pieces


def can_step(optimizer: optim.Optimizer) -> bool:
    recorded = any(group.get("differentiable") for group in optimizer.param_groups)
    return type(optimizer) in _ELEMENTWISE | _BY_MATRIX and not recorded


class _Part(NamedTuple):
    weight: torch.Tensor
    rows: slice | None  # None: all of it

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if self.rows is None else tensor[self.rows]

    @property
    def is_last(self) -> bool:
        return self.rows is None or self.rows.stop >= len(self.weight)


class _Batch(NamedTuple):
    group: dict[str, Any]
    parts: list[_Part]
    copies: list[torch.Tensor]  # of the parts, with their gradients
    state: dict[torch.Tensor, dict[str, Any]]  # by copy
    homes: dict[int, tuple[torch.Tensor, torch.Tensor]]  # by id: what was uploaded, and whence
    arrival: link.Arrival


class Stepper:
    def __init__(
        self, optimizer: optim.Optimizer, residence: Residence, device: torch.device, piece: int
    ) -> None:
        """A batch has about `piece` bytes of weights."""
        self.optimizer, self.residence, self.piece = optimizer, residence, piece
        self.device = device
        self._made: dict[str, torch.Tensor] = {}  # new state, of the weight that is in parts
        self.changed: list[torch.Tensor] = []  # weights whose state has new tensors, or none

    @torch.no_grad()
    def run(self) -> None:
        rising, falling = deque[_Batch](), deque[tuple[link.Arrival, Any]]()

        def advance(most: int) -> None:
            while len(rising) > most:
                falling.append(self._step(rising[0]))
                rising.popleft()
            while len(falling) > most:
                falling[0][0]()
                falling.popleft()

        try:
            for group, parts in self._batches():
                # A large matrix that cannot be divided has the room to itself.
                alone = parts[0].of(parts[0].weight).nbytes > _OVERSIZED * self.piece
                if alone:
                    advance(0)
                rising.append(self._upload(group, parts))
                advance(0 if alone else 1)
            advance(0)
        finally:
            for arrival in (*(each.arrival for each in rising), *(each for each, _ in falling)):
                arrival()

    def _batches(self) -> Iterator[tuple[dict[str, Any], list[_Part]]]:
        for group in self.optimizer.param_groups:
            parts, nbytes = list[_Part](), 0
            for weight in group["params"]:
                for part in self._parts(weight) if weight.grad is not None else ():
                    size = part.of(weight).nbytes
                    if parts and (nbytes + size > self.piece or part.rows or parts[-1].rows):
                        yield group, parts
                        parts, nbytes = [], 0
                    parts, nbytes = [*parts, part], nbytes + size
            if parts:
                yield group, parts

    def _parts(self, weight: torch.Tensor) -> list[_Part]:
        divisible = type(self.optimizer) in _ELEMENTWISE and weight.nbytes > self.piece
        if not (divisible and blocks.on_host(weight)):
            return [_Part(weight, None)]
        tensors = (weight, weight.grad, *self.residence.state_of(weight))
        if not all(t is not None and not t.is_sparse and t.is_contiguous() for t in tensors):
            return [_Part(weight, None)]
        count = max(1, self.piece // weight[0].nbytes)
        return [_Part(weight, slice(at, at + count)) for at in range(0, len(weight), count)]

    def _upload(self, group: dict[str, Any], parts: list[_Part]) -> _Batch:
        homes: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

        def on_card(part: _Part, value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            if not value.dim():  # each part counts the step, and the last one's count is kept
                return value.clone() if part.rows else value
            if not (blocks.on_host(value) and _is_dense(value)):
                return part.of(value)
            copy = torch.empty_like(home := part.of(value))
            homes[id(copy)] = copy, home
            return copy

        copies, state = [], defaultdict[torch.Tensor, dict[str, Any]](dict)
        for part in parts:
            copy = on_card(part, weight := part.weight)
            if copy is not weight:
                waiting = pending.sealed(weight.grad)
                if waiting is None:
                    pending.settle(weight)
                copy.grad = on_card(part, weight.grad if waiting is None else waiting.target)
            known = self.optimizer.state.get(weight, {})
            state[copy] = {name: on_card(part, value) for name, value in known.items()}
            copies.append(copy)
        return _Batch(group, parts, copies, state, homes, link.upload(homes.values(), self.device))

    def _step(self, batch: _Batch) -> tuple[link.Arrival, Any]:
        """The download's arrival, and what must live until then."""
        batch.arrival()
        waiting = [
            (part, copy.grad, proxy)
            for part, copy in zip(batch.parts, batch.copies)
            if copy is not part.weight and copy.grad is not None
            if (proxy := pending.sealed(part.weight.grad)) is not None
        ]
        for _, gradient, proxy in waiting:
            pending.multiply(gradient, proxy.factors)
        given = [each.grad for each in batch.copies if each.grad is not None]
        gradients = {id(each): compat.tensors.version(each) for each in given}
        groups = [batch.group | {"params": batch.copies}]
        stand_in = compat.optimizers.stand_in(self.optimizer, groups, batch.state)
        compat.optimizers.without_hooks(self.optimizer)(stand_in)
        unscales = getattr(self.optimizer, "grad_scale", None) is not None  # leaving no version
        pairs = [
            (home, copy)
            for key, (copy, home) in batch.homes.items()
            if unscales or gradients.get(key) != compat.tensors.version(copy)
        ]
        returned = {id(copy) for _, copy in pairs}
        for part, gradient, proxy in waiting:
            if part.is_last and id(gradient) in returned:  # the optimizer has changed it
                proxy.factors, proxy.known_norm = (), None
        for part, copy in zip(batch.parts, batch.copies):
            pairs += self._keep(part, batch.state[copy], batch.homes)
        arrival = link.download(pairs, self.device)
        torch.autograd.graph.increment_version([part.weight for part in batch.parts])
        return arrival, pairs

    def _keep(self, part: _Part, state: dict[str, Any], homes: Any) -> list[Any]:
        """Give the real optimizer what is new in a part's state. Returns the copies that takes."""
        weight, pairs, kept = part.weight, [], {}
        known = self.optimizer.state.get(weight, {})
        for name, value in state.items():
            if not _has_dimensions(value):
                kept[name] = value
            elif id(value) in homes or (part.rows and known.get(name) is not None):  # in place
                continue
            elif value is not known.get(name) and (part.rows or blocks.on_host(weight)):
                if name not in self._made:
                    self._made[name] = blocks.empty_like(weight if part.rows else value)
                pairs.append((part.of(self._made[name]), value))
            else:
                kept[name] = value
        if part.is_last:
            kept, self._made = kept | self._made, {}
            astray = blocks.on_host(weight) and any(map(_has_dimensions, kept.values()))
            if astray or not kept or any(new is not known.get(name) for name, new in kept.items()):
                self.changed.append(weight)
            for name in filter(kept.__contains__, state):  # in the optimizer's own order
                self.optimizer.state[weight][name] = kept[name]
        return pairs


def _has_dimensions(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() > 0


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.stride() == torch.empty_like(tensor, device="meta").stride()
