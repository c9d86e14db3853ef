"""Clip gradients that are on the host without sending them over the link.

A gradient's norm is taken while it is still on the card, and a multiplication waits until the
optimizer has it there again. That is sound only while nobody can reach its memory. So `.grad` is a
proxy, and any other use of it does the multiplication, and leaves the plain tensor in its place.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import compat

Factor = torch.Tensor | float


class Pending(compat.proxy.Proxy):
    def __init__(self, target: torch.Tensor, weight: torch.Tensor) -> None:
        self.owner = weakref.ref(weight)
        self.known_norm: torch.Tensor | None = None
        self.factors: tuple[Factor, ...] = ()  # still to be applied
        self.is_sealed = True  # nobody else has the target
        self.arrival: Callable[[], None] | None = None  # while it is on its way to the target

    def wait(self) -> None:
        if self.arrival is not None:
            self.arrival()

    def used(self) -> torch.Tensor:
        self.wait()
        if self.is_sealed:
            multiply(self.target, self.factors)
            self.is_sealed, self.factors = False, ()
        if (weight := self.owner()) is not None and weight.grad is self:
            weight.grad = self.target
        return self.target

    def note_norm(self, on_card: torch.Tensor) -> None:
        (self.known_norm,) = compat.proxy.norm_of_each([on_card], 2.0)

    @classmethod
    def intercepted(cls, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        if function is compat.proxy.norm_of_each and _is_euclidean(args[1:]):
            return _norms(args[0])
        if function is compat.proxy.multiply_all and _is_factor(args[1]):
            return _multiply_later(*args)
        return NotImplemented


def sealed(tensor: torch.Tensor | None) -> Pending | None:
    if not (isinstance(tensor, Pending) and tensor.is_sealed):
        return None
    tensor.wait()
    return tensor


def settle(weight: torch.Tensor) -> None:
    """Make its gradient a plain tensor."""
    if isinstance(gradient := weight.grad, Pending):
        weight.grad = gradient.used()


def multiply(gradient: torch.Tensor, factors: Sequence[Factor]) -> None:
    for factor in factors:
        compat.proxy.multiply_all([gradient], factor)


def _is_euclidean(options: Sequence[Any]) -> bool:
    return not options or (
        len(options) == 1 and isinstance(options[0], int | float) and options[0] == 2
    )


def _is_factor(value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return isinstance(value, int | float)
    plain = compat.tensors.is_plain(value) and not value.requires_grad
    return plain and value.is_floating_point() and not value.dim()


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.used() if isinstance(tensor, Pending) else tensor


def _norms(tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    known = [
        pending.known_norm if (pending := sealed(each)) is not None else None for each in tensors
    ]
    others = [_plain(each) for each, norm in zip(tensors, known) if norm is None]
    taken = iter(compat.proxy.norm_of_each(others, 2.0) if others else ())
    return tuple(next(taken) if norm is None else norm.clone() for norm in known)


def _multiply_later(tensors: Sequence[torch.Tensor], factor: Factor) -> Any:
    factor = factor.clone() if isinstance(factor, torch.Tensor) else factor
    if others := [_plain(each) for each in tensors if sealed(each) is None]:
        compat.proxy.multiply_all(others, factor)
    for each in tensors:
        if (pending := sealed(each)) is not None:
            pending.factors, pending.known_norm = (*pending.factors, factor), None
    return tensors
