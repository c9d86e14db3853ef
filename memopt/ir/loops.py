"""The inside of a fused loop: statements over one iteration space."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .storage import Storage, View


class Ref(NamedTuple):
    """A statement's operand, with one stride for each dimension of its loop.

    Without a storage it reads no memory: its value is the offset, which serves as an index.
    """

    storage: Storage | None
    dtype: torch.dtype
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def constant_dims(self) -> frozenset[int]:
        return frozenset(dim for dim, stride in enumerate(self.strides) if not stride)

    def view(self, shape: tuple[int, ...]) -> View:
        assert self.storage is not None
        return View(self.storage, self.dtype, shape, self.strides, self.offset)


class Expr(NamedTuple):
    """A tree of primitives. A "load" names one of its statement's inputs in `detail`."""

    op: str
    args: tuple[Expr, ...] = ()
    detail: Any = None


class Depth(NamedTuple):
    """The `detail` of a "product", which sums its two factors' products along these dimensions.

    Only a statement's whole expression is one, or the first term of it.
    """

    shape: tuple[int, ...]  # one dimension, or two
    strides: tuple[tuple[int, ...], ...]  # for each of the statement's inputs


class Statement(NamedTuple):
    """`out = expr` at every point of a loop, or its reduction over where `out` has stride 0.

    With `splits` the reduction is partial: `out` has that many slots, for another loop to combine.
    Without, the result can be used in the same loop.
    """

    out: Ref
    expr: Expr
    inputs: tuple[Ref, ...]
    reduce: str | None = None
    splits: int = 0

    @property
    def target(self) -> Storage:
        assert self.out.storage is not None
        return self.out.storage

    @property
    def product(self) -> Expr | None:
        return next((e for e in (self.expr, *self.expr.args[:1]) if e.op == "product"), None)

    def sources(self) -> Iterator[Storage]:
        return (ref.storage for ref in self.inputs if ref.storage is not None)

    def with_refs(self, change: Callable[[Ref], Ref]) -> Statement:
        return self._replace(out=change(self.out), inputs=tuple(map(change, self.inputs)))


class Nest(NamedTuple):
    """Statements that share one iteration space, and run as one kernel."""

    shape: tuple[int, ...]
    statements: tuple[Statement, ...]

    @property
    def reads(self) -> tuple[Storage, ...]:
        made = {statement.target for statement in self.statements}
        sources = (s for statement in self.statements for s in statement.sources())
        return tuple(dict.fromkeys(s for s in sources if s not in made))

    @property
    def products(self) -> list[Statement]:
        return [statement for statement in self.statements if statement.product]

    def needed_for(self, wanted: Collection[Storage], given: Collection[Storage] = ()) -> Nest:
        """The statements that compute `wanted`, which read what is `given` as it is."""
        needed, kept = set(wanted), []
        for statement in reversed(self.statements):
            if statement.target in needed:
                kept.append(statement)
                needed.update(s for s in statement.sources() if s not in given)
        kept.reverse()
        dims = range(len(self.shape))
        used = [dim for dim in dims if any(s.reduce or s.out.strides[dim] for s in kept)]
        if len(used) == len(self.shape):
            return Nest(self.shape, tuple(kept))
        return Nest(tuple(self.shape[d] for d in used), remap(kept, [(dim, 1) for dim in used]))

    def reuses(self, writes: Collection[Storage]) -> tuple[tuple[Storage, Storage], ...]:
        """Pairs of a result and an input that it is computed from, element for element."""
        refs: dict[Storage, set[Ref]] = {}
        ancestors: dict[Storage, dict[Storage, None]] = {}
        pairs = []
        for statement in self.statements:
            found = ancestors[statement.target] = {}
            for ref in statement.inputs:
                if ref.storage is not None:
                    refs.setdefault(ref.storage, set()).add(ref)
                    found.update(ancestors.get(ref.storage, {ref.storage: None}))
            if statement.reduce:
                found.clear()
        for statement in self.statements:
            out = statement.out
            if statement.target not in writes or statement.target.replaces or not all(out.strides):
                continue
            for source in ancestors[statement.target]:
                (ref, *others) = refs[source]
                alike = ref[2:] == out[2:] and ref.dtype.itemsize == out.dtype.itemsize
                if alike and not others and source.size == statement.target.size:
                    pairs.append((statement.target, source))
        return tuple(pairs)


def remap(
    statements: Sequence[Statement], dims: Sequence[tuple[int | None, int]]
) -> tuple[Statement, ...]:
    """`dims` has, for each new dimension, the old one that it is in and its inner parts' size."""

    def moved(ref: Ref) -> Ref:
        old = ref.strides
        strides = tuple(0 if dim is None else old[dim] * inner for dim, inner in dims)
        return Ref(ref.storage, ref.dtype, strides, ref.offset)

    return tuple(statement.with_refs(moved) for statement in statements)
