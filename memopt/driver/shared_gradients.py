"""Sum on the host the gradients that several calls give to one weight that streams.

Autograd would hold each sum on the card until the last call had given its part.
"""

from collections import Counter
from collections.abc import Iterable

import torch

from .. import compat
from ..host import blocks
from ..runtime.backward import will_run
from ..runtime.forward import Forward


class SharedGradients:
    def __init__(self, forwards: Iterable[Forward]) -> None:
        """For the backward that is under way."""
        self._due: dict[tuple[int, int], int] = {}  # ids: of a weight, by call and receiver
        for forward in forwards:
            self._note(forward)
        self._to_come = Counter(self._due.values())
        self._sums: dict[int, torch.Tensor] = {}

    def _note(self, forward: Forward) -> None:
        program, recording = forward.owner.program, forward.recording
        assert recording is not None
        for number, stage in enumerate(forward.owner.topology.stages):
            for receiver in stage.receivers if will_run(forward.stage_nodes[number]) else ():
                is_input, at = program.receivers[receiver]
                if is_input and program.inputs[at].storage in program.streamed:
                    self._due[id(forward), receiver] = id(recording.inputs[at])

    def passed_on(
        self, forward: Forward, receiver: int, gradient: torch.Tensor | None
    ) -> torch.Tensor | None:
        """What autograd gets: nothing, until the last call brings the sum."""
        if (weight := self._due.pop((id(forward), receiver), None)) is None:
            return gradient
        self._to_come[weight] -= 1
        if not self._to_come[weight]:
            if (earlier := self._sums.pop(weight, None)) is None:
                return gradient
            return earlier.clone() if gradient is None else earlier + gradient
        if gradient is None or gradient.requires_grad or not compat.tensors.is_plain(gradient):
            return gradient
        if weight in self._sums:
            self._sums[weight].add_(gradient)
        else:
            self._sums[weight] = blocks.empty_like(gradient).copy_(gradient)
        return None
