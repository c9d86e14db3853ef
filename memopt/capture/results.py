"""Decide which of a graph's results the plan gives out, and which are made as views afterwards."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .. import compat
from ..errors import Unsupported
from ..ir import strides as layouts
from .sizes import OpenSizes


class Source(NamedTuple):
    """How to make one of the graph's results from an input, or from one of the joint's outputs."""

    is_input: bool
    position: int
    view: tuple[tuple[int, ...], tuple[int, ...], Any] | None = None  # shape, strides, offset
    detached: bool = False


class Pick(NamedTuple):
    """Where one of the joint's outputs is among the graph's results."""

    position: int
    is_base: bool  # of that result, which is a view


def run_eagerly(
    graph: Callable[..., Any], sizes: OpenSizes, picks: Sequence[Pick], *given: Any
) -> list[torch.Tensor]:
    results = graph(*sizes.joined(*given))
    return [compat.tensors.view_base(results[at]) if base else results[at] for at, base in picks]


class Results:
    """`outputs` has each distinct new tensor once, and `sources` says how to make each result.

    Views of an input, or of what another result views too, are made by the caller, so that autograd
    knows them to be views. But a view that the graph goes on to use is a feature: the caller may
    hook it, and would miss the gradient that went straight to the base. It stays an output.
    """

    def __init__(
        self,
        inputs: Sequence[torch.Tensor],
        results: Sequence[torch.Tensor | None],
        used: Sequence[torch.Tensor],
        written: Sequence[torch.Tensor],
    ) -> None:
        """`used` are the results that the graph goes on to use, `written` the inputs it changes."""
        self.outputs: list[torch.Tensor] = []
        self.picks: list[Pick] = []  # one for each output
        self._known = {id(tensor): Source(True, index) for index, tensor in enumerate(inputs)}
        self._features = {result.grad_fn for result in used}
        distinct = {id(result): result for result in results if result is not None}
        self._views_of = Counter(id(compat.tensors.view_base(each)) for each in distinct.values())
        self._written = {tensor.untyped_storage() for tensor in written}
        homes = Counter(tensor.untyped_storage() for tensor in inputs)
        self._owners = {x.untyped_storage(): x for x in inputs if homes[x.untyped_storage()] == 1}
        self.sources = [None if r is None else self._source(at, r) for at, r in enumerate(results)]

    def _source(self, position: int, result: torch.Tensor) -> Source:
        base = self._base(result)
        if id(base) not in self._known:
            if base.layout == torch.strided and base.untyped_storage() in self._written:
                raise Unsupported("the graph changes an input, and uses and returns a view of it")
            self._known[id(base)] = Source(False, len(self.outputs))
            self.outputs.append(base)
            self.picks.append(Pick(position, base is not result))
        if base is result:
            return self._known[id(base)]
        offset = result.storage_offset() - base.storage_offset()
        geometry = (tuple(result.shape), result.stride(), offset)
        return self._known[id(base)]._replace(view=geometry, detached=not result.requires_grad)

    def _base(self, result: torch.Tensor) -> torch.Tensor:
        """The tensor that the caller makes this result from, which may be the result itself."""
        base = compat.tensors.view_base(result)
        if not result.requires_grad and result.layout == torch.strided:  # `detach` leaves no base
            base = self._owners.get(result.untyped_storage(), base)
        source = self._known.get(id(base))
        if id(result) in self._known or (source is None and self._views_of[id(base)] < 2):
            return result
        if base is not result and self._has_own_history(result, base):
            return result
        # A base with gaps, such as a detached slice, may come back in another layout.
        gaps = not (source and source.is_input) and not layouts.is_dense(base.shape, base.stride())
        reinterpreted = base.dtype != result.dtype or result.is_conj() or result.is_neg()
        return result if gaps or reinterpreted else base

    def _has_own_history(self, view: torch.Tensor, base: torch.Tensor) -> bool:
        """Whether a new view would skip a feature, or a custom Function such as a reversal."""
        node: Any = view.grad_fn
        while node is not None and node is not base.grad_fn:
            if node in self._features or isinstance(
                node, torch.autograd.function.BackwardCFunction
            ):
                return True
            node = node.next_functions[0][0] if node.next_functions else None
        return False
