"""Copy the factors of a product to the card, if they are on the host and no plan has fetched them.

Most operators read their operands once, and so run at the link's speed. A matrix product or a
convolution reads them again for each tile of its result. Those operators are met in PyTorch's
dispatcher, below autograd, so it does not matter whose code calls them, or whether in backward.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import compat
from . import blocks, jobs

_PIECES = 32  # in a cap: the most of a factor that is on the card at a time
_ROUND = 128  # rows or columns, so that pieces suit the kernels that the whole would get

# By name: the position of the first factor. Before it comes what is added to the product.
_DIVISIBLE = {"mm": 0, "bmm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1, "baddbmm_": 1}
_WHOLE = (
    *("convolution", "convolution_backward", "addbmm", "_addmm_activation"),
    *("_int_mm", "_scaled_mm", "_grouped_mm"),
)

Run = Callable[..., Any]


@functools.cache
def intercept() -> None:
    """For good, and for the whole process. It costs each product about 6 µs on the host."""
    for name, first in _DIVISIBLE.items():
        compat.dispatcher.stand_before(name, functools.partial(_in_pieces, first))
    for name in _WHOLE:
        compat.dispatcher.stand_before(name, _whole)


def _is_away(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and blocks.on_host(value)


def _on_card(value: Any) -> Any:
    if not _is_away(value):
        return value
    once = tuple(slice(None) if stride else slice(1) for stride in value.stride())
    return value[once].clone().expand(value.shape)


def _whole(run: Run, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return run(*map(_on_card, args), **kwargs)


def _in_pieces(first: int, run: Run, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A large factor is cut along the result's rows or columns, so that no sum is split."""
    added, (left, right), rest = args[:first], args[first : first + 2], args[first + 2 :]
    if not (_is_away(left) or _is_away(right)):
        return run(*args, **kwargs)
    cut = _cut(left, -2) or _cut(right, -1)
    if cut is None or left.dim() != right.dim():
        return run(*added, _on_card(left), _on_card(right), *rest, **kwargs)
    (dim, count), shape = cut, (*left.shape[:-1], right.shape[-1])
    result = kwargs.get("out")
    if result is not None and result.shape != shape:
        result.resize_(shape)
    for start in range(0, shape[dim], count):
        at = (..., slice(start, start + count), *[slice(None)] * (dim == -2))
        factors = (left[at], right) if dim == -2 else (left, right[at])
        terms = [each.expand(shape)[at] for each in added]
        if "out" in kwargs:
            _in_pieces(first, run, (*terms, *factors, *rest), kwargs | {"out": kwargs["out"][at]})
            continue
        piece = _in_pieces(first, run, (*terms, *factors, *rest), kwargs)
        if terms and piece.is_set_to(terms[0]):  # the operator works in place
            result = added[0]
        else:
            result = piece.new_empty(shape) if result is None else result
            result[at].copy_(piece)
    return result


def _cut(factor: torch.Tensor, dim: int) -> tuple[int, int] | None:
    """The dimension, and how much of it a piece has. None if the factor needs no cutting."""
    caps = [job.nbytes for job in jobs.streaming_on(factor.device)]
    if not (caps and _is_away(factor) and factor.dim() >= 2 and factor.numel()):
        return None
    count = max(1, min(caps) // _PIECES // (factor.nbytes // factor.shape[dim]))
    count = count // _ROUND * _ROUND or count
    return (dim, count) if count < factor.shape[dim] else None
