"""How backward is cut into autograd nodes.

Receivers that the same outputs reach form a chain of stages, each of which returns its own
gradients. So hooks, accumulation and all-reduce run between stages, and autograd never visits a
parameter that its loss does not depend on. Each output has an exit node, which leads to the chains
that it reaches. An output that others depend on is also a receiver, in a stage of its own.
"""

import itertools
import math
from collections.abc import Collection
from typing import NamedTuple

from ..ir import Form, Pattern, Program

_STAGES = 16  # at most about this share of the gradients is held back at a time
_SMALLEST_STAGE = 1 << 20


class Stage(NamedTuple):
    receivers: tuple[int, ...]
    outputs: frozenset[int]  # whose tangents reach it
    feature: int | None  # the output that is its only receiver


class Topology:
    def __init__(self, program: Program, most_bytes: float = math.inf) -> None:
        """A stage ends once it has `most_bytes` of gradients, if not before."""
        flows, everything = program.reach(), frozenset(program.tangents)
        deliveries = [op for op in program.ops if op.form is Form.DELIVERS]
        total = sum(op.reads[0].nbytes for op in deliveries)
        enough = min(most_bytes, max(total / _STAGES, min(_SMALLEST_STAGE, total / 3)))

        stages: list[Stage] = []
        filling: dict[frozenset[int], tuple[list[int], int]] = {}
        for op in deliveries:
            receiver = program.receivers[op.receiver]
            outputs = flows.get(op.reads[0], everything)  # `round` has a gradient of plain zeros
            if not receiver.is_input:
                stages.append(
                    Stage((op.receiver,), outputs - {receiver.position}, receiver.position)
                )
                continue
            members, size = filling.pop(outputs, ([], 0))
            members, size = [*members, op.receiver], size + op.reads[0].nbytes
            if size >= enough:
                stages.append(Stage(tuple(members), outputs, None))
            else:
                filling[outputs] = members, size
        stages += [
            Stage(tuple(members), outputs, None) for outputs, (members, _) in filling.items()
        ]
        self.stages = sorted(stages, key=lambda stage: stage.receivers[-1])  # in the order they run
        self.outputs = everything

    def closure(self, outputs: Collection[int]) -> frozenset[int]:
        """These outputs, and those that they send gradients to."""
        found = set(outputs)
        for stage in self.stages:
            if stage.feature is not None and found & stage.outputs:
                found.add(stage.feature)
        return frozenset(found)

    def pattern(self, outputs: Collection[int]) -> Pattern:
        """What a plain backward from these outputs looks like, if no feature is watched."""
        first = itertools.takewhile(
            lambda feature: feature is not None,
            (self.stages[number].feature for number in sorted(self.reached(outputs))),
        )
        bypassed = frozenset(feature for feature in first if feature is not None)
        return Pattern(self.closure(outputs) - bypassed | frozenset(outputs), bypassed)

    def reached(self, outputs: Collection[int]) -> set[int]:
        every = self.closure(outputs)
        return {number for number, stage in enumerate(self.stages) if every & stage.outputs}

    def independent_of(self, outputs: Collection[int]) -> frozenset[int]:
        """Outputs that could still be differentiated, after these, without `retain_graph`."""
        used, others = self.reached(outputs), self.outputs - self.closure(outputs)
        return frozenset(
            o for o in others if self.reached([o]) and used.isdisjoint(self.reached([o]))
        )
