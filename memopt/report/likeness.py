"""Which layers did the same in an eager call, so that one can be captured for all."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import nn

from ..capture.like_layers import is_simple
from ..compat.tensors import tensor_leaves

_FEWEST = 6  # of one kind; with fewer there is little time to gain


def _form(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.requires_grad
    return tuple(map(_form, value)) if isinstance(value, tuple) else value


class Likeness:
    def __init__(self, model: nn.Module) -> None:
        self.modules = list(model.modules())
        lists = (each for each in self.modules if isinstance(each, nn.ModuleList | nn.Sequential))
        self.layers = {layer for each in lists for layer in each.children()}
        self._calls: dict[int, list[Any]] = defaultdict(list)  # by the module's number

    def saw(self, number: int, args: Any, kwargs: Any, result: Any, work: Hashable) -> None:
        """A call of one of its `layers`, whose operations are described by `work`."""
        layer, values = self.modules[number], (*args, *kwargs.values())
        first = tensor_leaves(values)[:1] if is_simple(values) else []
        if not (first and isinstance(result, torch.Tensor) and _form(result) == _form(first[0])):
            self._calls[number].append(None)
            return
        weights = _form((*layer.parameters(), *layer.buffers()))
        parts = tuple((type(each), each.training) for each in layer.modules())
        self._calls[number].append((parts, weights, tuple(kwargs), _form(values), work))

    def found(self) -> Iterator[tuple[int, int]]:
        """By their numbers: a layer, and the one like it that was called first."""
        kinds: dict[Hashable, list[int]] = defaultdict(list)
        for number, (call, *more) in self._calls.items():
            if call is not None and not more:
                kinds[call].append(number)
        taken: set[nn.Module] = set()
        for numbers in sorted(kinds.values(), key=min):  # the outermost first
            free = [number for number in numbers if self.modules[number] not in taken]
            if len(free) >= _FEWEST:
                taken.update(each for number in free for each in self.modules[number].modules())
                yield from ((number, free[0]) for number in free[1:])
