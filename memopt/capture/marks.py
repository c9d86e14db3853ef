"""Operators that mark, in a traced backward, what only autograd's own graph knows."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import torch

from .. import compat

# Nodes that may send back zeros without reading what arrives: steps, writes and random draws.
_FLAT = re.compile(
    r"(Sign|Sgn|Round|Floor|Ceil|Trunc|Angle|Copysign|Nextafter|Eq|Ne|Lt|Le|Gt|Ge|Zero|Fill|Copy"
    r"|Bernoulli|Cauchy|Exponential|Geometric|LogNormal|Normal|Poisson|Random|Uniform)Backward"
    r"|DivBackward[23]|CopySlices"  # that division has a rounding mode
)
Gradients = Sequence[torch.Tensor | None]


@torch.library.custom_op("memopt::arrives", mutates_args=())
def arrives(gradient: torch.Tensor, output: int) -> torch.Tensor:
    """Marks an output's whole gradient: the caller's part plus what later outputs send back."""
    return gradient.clone()


@torch.library.custom_op("memopt::follows", mutates_args=())
def follows(gradient: torch.Tensor, causes: list[torch.Tensor]) -> torch.Tensor:
    """Marks a gradient that exists only if one of these does, though it may read none of them."""
    return gradient.clone()


arrives.register_fake(lambda gradient, output: torch.empty_like(gradient))
follows.register_fake(lambda gradient, causes: torch.empty_like(gradient))


def mark_gradients(outputs: Sequence[torch.Tensor]) -> None:
    """Call it in a traced forward."""
    pending: list[Any] = []
    for index, output in enumerate(outputs):
        if output.grad_fn is not None:
            compat.autograd.hook_first(output, functools.partial(_mark_arrival, index))
            pending.append(output.grad_fn)
    if len(pending) < 2:  # one output is the cause of every gradient
        return
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
            custom = isinstance(node, torch.autograd.function.BackwardCFunction)
            if (
                custom
                or _FLAT.match(type(node).__name__)
                or compat.autograd.saved_exponent(node) == 0
            ):
                node.register_hook(_mark_causes)


def _mark_arrival(output: int, gradient: torch.Tensor | None) -> torch.Tensor | None:
    return None if gradient is None else arrives(gradient, output)


def _mark_causes(made: Gradients, given: Gradients) -> Gradients:
    causes = [each for each in given if each is not None]
    return tuple(each if each is None or not causes else follows(each, causes) for each in made)
