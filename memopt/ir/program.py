"""A graph's forward and backward, as a list of ops."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from .op import Op, needed_ops
from .storage import Storage, View
from .symbolic import Symbols

SNAPSHOT_BYTES = 64 << 10  # backward works from a copy of inputs up to this size


class Receiver(NamedTuple):
    """Something that backward owes a gradient: an input, or an output that others depend on."""

    is_input: bool
    position: int


class Pattern(NamedTuple):
    """Which outputs get tangents in a backward."""

    present: frozenset[int]
    # Outputs whose gradient from later outputs goes straight on, as nobody is watching it.
    bypassed: frozenset[int] = frozenset()


class Deferral(NamedTuple):
    """An output that is computed only if it is read."""

    output: int
    view: View
    kept: Mapping[Storage, int]  # what the ops read, and the outputs that are copies of it
    fingerprints: Mapping[Storage, int]  # also outputs, for what is kept as itself and not copied
    ops: tuple[Op, ...]


@dataclass(frozen=True, eq=False)
class Program:
    """Forward ops, then backward ops."""

    device: torch.device
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    tangents: Mapping[int, View]  # by output
    # For an output that others depend on: the caller's part of its tangent, unsummed.
    partial_tangents: Mapping[int, View]
    receivers: tuple[Receiver, ...]
    ops: tuple[Op, ...]
    parameters: frozenset[Storage]
    resident: frozenset[Storage]  # parameters and buffers, whose addresses seldom change
    eager_saves: frozenset[Storage]  # inputs and outputs that eager's backward would read too
    # Inputs larger than all that the step writes: too dear to watch, so never recomputed from.
    tables: frozenset[Storage] = frozenset()
    cached_casts: frozenset[Storage] = frozenset()  # in eager's program: those that autocast keeps
    inlined: frozenset[Storage] = frozenset()  # read by forward's arithmetic in backward's loops
    deferred: tuple[Deferral, ...] = ()
    streamed: frozenset[Storage] = frozenset()  # parameters that may live on the host
    # Concatenations that several ops fill in place, each with its recipe; and for those that have
    # become slices of them, ops that copy them out.
    pieced: Mapping[Storage, Op] = field(default_factory=dict)
    slices: tuple[Op, ...] = ()
    symbols: Symbols = field(default_factory=lambda: Symbols({}))
    guards: tuple[str, ...] = ()  # of this form of it, beyond those that `symbols` has

    @functools.cached_property
    def boundary(self) -> int:
        """The number of forward ops."""
        return sum(not op.backward for op in self.ops)

    @functools.cached_property
    def mutated(self) -> frozenset[Storage]:
        return frozenset(s.replaces for op in self.ops for s in op.writes if s.replaces)

    @functools.cached_property
    def off_limits(self) -> frozenset[Storage]:
        """Inputs that may have changed by the time of backward, and are too large to copy."""
        mutated, trusted = self.mutated, self.parameters | self.eager_saves
        storages = (view.storage for view in self.inputs)
        return frozenset(
            s for s in storages if s in mutated or (s not in trusted and s.nbytes > SNAPSHOT_BYTES)
        )

    @functools.cached_property
    def symbolic(self) -> bool:
        return self.symbols.in_use()

    def __str__(self) -> str:
        lines = []
        for op in self.ops:
            lines.append(f"{'backward' if op.backward else 'forward':9}{op}")
            lines += [f"{'':13}{each}" for each in op.body]
        return "\n".join(lines)

    def with_replaced(self, replaced: Mapping[Op, Iterable[Op]]) -> Program:
        ops = tuple(new for op in self.ops for new in replaced.get(op, [op]))
        return replace(self, ops=ops) if replaced else self

    def without_unused(self, also: Iterable[Storage] = ()) -> Program:
        wanted = [*(view.storage for view in self.outputs), *also]
        ops = [op for op in needed_ops(reversed(self.ops), wanted, False) if op is not None]
        return replace(self, ops=tuple(reversed(ops)))

    def reach(self) -> dict[Storage, frozenset[int]]:
        """For every gradient, the outputs whose tangents flow into it."""
        written = {s for op in self.ops for s in op.writes}
        given = {view.storage for view in self.inputs}
        found = {view.storage: frozenset([output]) for output, view in self.tangents.items()}
        for op in self.ops[self.boundary :]:
            # What is neither given nor written is a tangent that can never be present.
            found.update(
                {s: frozenset() for s in op.reads if not (s in found or s in written or s in given)}
            )
            for sources, targets in op.flows():
                if sets := [found[s] for s in sources if s in found]:
                    found.update(dict.fromkeys(targets, frozenset[int]().union(*sets)))
        return found
