"""The records that pass from stage to stage: a Program goes in to the planner, a Plan comes out.

A Storage is written once, by one op. Views are not ops: an op's argument says which part of which
storage it reads. Sizes are bytes, strides and offsets are elements, and lifetimes are half-open.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

import torch


@dataclass(frozen=True, eq=False)
class Storage:
    name: str
    nbytes: int
    device: torch.device
    replaces: Storage | None = None  # the input that this is written over, as running means are

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class View:
    storage: Storage
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def device(self) -> torch.device:
        return self.storage.device


class Origin(NamedTuple):
    """The module that an op came from."""

    path: str = ""
    kind: str = ""
    calls: tuple[str, ...] = ()  # the module calls that were under way, outermost first


class Ref(NamedTuple):
    """A statement's operand, with one stride for each dimension of its loop.

    Without a storage it reads no memory: its value is the offset, which serves as an index.
    """

    storage: Storage | None
    dtype: torch.dtype
    strides: tuple[int, ...]
    offset: int = 0


class Expr(NamedTuple):
    """A tree of primitives. A "load" names one of its statement's inputs in `detail`."""

    op: str
    args: tuple[Expr, ...] = ()
    detail: Any = None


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

    def sources(self) -> Iterator[Storage]:
        return (ref.storage for ref in self.inputs if ref.storage is not None)


class Nest(NamedTuple):
    """Statements that share one iteration space, and run as one kernel."""

    shape: tuple[int, ...]
    statements: tuple[Statement, ...]


class Form(Enum):
    ALLOCATES = "results = body(*args, **kwargs)"
    FILLS = "body(*args, **kwargs, out=result)"
    KERNEL = "body is a Kernel, over args and then results"
    LOOP = "body is a Nest"
    DELIVERS = "args[0] is the gradient of receiver number `body`"
    RETURNS = "forward ends, and the caller has control"


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    form: Form
    body: Any
    reads: tuple[Storage, ...]
    writes: tuple[Storage, ...]
    origin: Origin
    backward: bool
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    results: tuple[View | None, ...] = ()
    once: bool = False  # cannot be recomputed
    effect: bool = False  # runs, in its place, even if nothing reads its results
    checkpointed: int = 0  # which of the user's `checkpoint` regions it is in, from 1
    flops: int = 0
    scratch: int = 0  # bytes that it is known to allocate for itself
    reuses: tuple[tuple[Storage, Storage], ...] = ()  # (result, input that it may overwrite)
    continues: Storage | None = None  # the input whose memory its result must take over
    waits: float | None = None  # seconds, for an op that only starts or awaits a transfer

    def __repr__(self) -> str:
        return f"{list(self.writes)} = {self.name}{list(self.reads)}"


def views_in(value: Any) -> Iterator[View]:
    if isinstance(value, View):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from views_in(item)
    elif isinstance(value, Mapping):
        yield from views_in(list(value.values()))


class Receiver(NamedTuple):
    """Something that backward owes a gradient: an input, or an output that others depend on."""

    is_input: bool
    position: int


class Pattern(NamedTuple):
    """Which outputs get tangents in a backward."""

    present: frozenset[int]
    # Outputs whose gradient from later outputs goes straight on, as nobody is watching it.
    bypassed: frozenset[int] = frozenset()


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
    inlined: frozenset[Storage] = frozenset()  # read by forward's arithmetic in backward's loops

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


SNAPSHOT_BYTES = 64 << 10  # backward works from a copy of inputs up to this size


@dataclass(frozen=True, eq=False)
class Tensor:
    """One life of a storage, in steps of a schedule. Recomputing a storage starts another."""

    storage: Storage
    start: int
    stop: int
    origin: Origin
    role: str  # "activation", "gradient", "output", "tangent", or "result" for what is delivered
    placeable: bool  # whether it can be written straight into an arena
    overwrites: Tensor | None = None

    def __repr__(self) -> str:
        return f"{self.origin.path or 'model'}:{self.storage.name}[{self.start}:{self.stop}]"


@dataclass(frozen=True, eq=False)
class Step:
    op: Op
    reads: Mapping[Storage, Tensor]  # the program's inputs are not listed
    writes: Mapping[Storage, Tensor]
    workspace: int = 0
    recomputed: bool = False


@dataclass(frozen=True, eq=False)
class Schedule:
    """Forward steps, then step number `boundary`, which returns, then backward steps."""

    program: Program
    steps: tuple[Step, ...]
    boundary: int
    tensors: tuple[Tensor, ...]
    seconds: float


@dataclass(frozen=True, eq=False)
class Buffer:
    """A range of the arena, and the tensors that live there in turn."""

    key: str
    nbytes: int
    offset: int
    tenants: tuple[Tensor, ...]
