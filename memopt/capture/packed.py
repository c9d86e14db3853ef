"""A plan takes each quantised weight as the plain tensors inside it.

The weight is put together again within the trace, so that its own operators are traced down to
ATen: dequantising then is arithmetic like any other, which can be fused and recomputed.
"""

from collections.abc import Sequence
from typing import Any

from ..compat import subclasses


class PackedWeights:
    """Those among one graph's inputs."""

    def __init__(self, examples: Sequence[Any], traced: Sequence[Any]) -> None:
        """`traced` are Dynamo's fake tensors. A weight whose sizes it left open stays as it is."""
        self._assemblers = {
            at: subclasses.assembler(x)
            for at, x in enumerate(examples)
            if subclasses.is_packed_weight(x) and _has_fixed_sizes(traced[at])
        }
        self._count = len(examples)
        # For each unpacked input, the position of the input that it is, or is a part of.
        self.owners = [at for at, x in enumerate(examples) for _ in self._parts(at, x)]
        self.parts = {index for index, at in enumerate(self.owners) if at in self._assemblers}

    def _parts(self, position: int, value: Any) -> list[Any]:
        return subclasses.parts(value) if position in self._assemblers else [value]

    def unpacked(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if not self._assemblers:
            return inputs
        return [part for at, x in enumerate(inputs) for part in self._parts(at, x)]

    def packed(self, unpacked: Sequence[Any]) -> list[Any]:
        given = iter(unpacked)
        return [self._assemblers.get(at, next)(given) for at in range(self._count)]


def _has_fixed_sizes(weight: Any) -> bool:
    tensors = weight, *subclasses.parts(weight)
    return all(type(size) is int for each in tensors for size in (*each.shape, *each.stride()))
