"""An operation, and its kind: all that the planner and the runtime know of an operator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, NamedTuple

from .formulas import at_hints
from .loops import Nest, Ref
from .storage import Storage, View, map_views, views_in


class Origin(NamedTuple):
    """The module that an op came from."""

    path: str = ""
    kind: str = ""
    calls: tuple[str, ...] = ()  # the module calls that were under way, outermost first


class Form(Enum):
    ALLOCATES = "results = run(*args, **kwargs)"
    FILLS = "run(*args, **kwargs, out=result)"
    KERNEL = "one of our own kernels"
    LOOP = "a kernel that is generated from the op's nest"
    DELIVERS = "args[0] is the gradient of the op's receiver"
    RETURNS = "forward ends, and the caller has control"
    TILES = "makes room for its results, which the ops of its body then fill, tile by tile"
    REPEATS = "in a body: what follows runs args[0] times. The axis is args[1] tiles long"
    ENDS = "closes a body. It reads all that must last through every trip"


class Place(NamedTuple):
    """An axis, such as the batch, is part of dimension `dim`, with `inner` indices a sample."""

    dim: int
    inner: int


# Operands that lie along an axis. None is a result that is summed over it; the rest are read whole.
Places = dict[View | Ref, Place | None]
Measured = Callable[
    ["Op"], int | None
]  # tries a call out for its workspace, where that is possible


@dataclass(frozen=True, eq=False)
class OpKind:
    """The defaults are safe: such an op is never sliced, and never in a CUDA graph."""

    form: Form
    run: Any = None  # the function to call; for a kernel, `run(op)` gives it and the views it takes
    recomputable: bool = True
    effect: bool = False  # runs, in its place, even if nothing reads its results
    graph_safe: bool = False  # queues work and nothing else: no waiting, no host state, no chance
    uses_cublas: bool = False
    sliceable: bool = False  # worth calling on slices of the batch, to divide its workspace
    within_a_sample: Callable[[Op], Places | None] = lambda op: None  # another axis for that
    slices: int = 1  # how many calls it stands for
    in_triton: Callable[[Op], bool] = lambda op: False
    flops: Callable[[Op], int] = lambda op: 0
    instructions: Callable[[Op], int] = lambda op: 0  # of a kernel that its arithmetic bounds
    scratch: Callable[[Op], int] = lambda op: 0  # bytes of temporaries that it writes and reads
    workspace: Callable[[Op, Measured], int] = lambda op, measured: 0  # held outside Triton
    link_bytes: Callable[[Op], int] | None = None  # of a transfer: those that it waits for
    # Where an axis lies in the operands, given where it lies in one. None if the op mixes along it.
    access: Callable[[Op, View, Place], Places | None] = lambda op, operand, place: None


DELIVER = OpKind(Form.DELIVERS, recomputable=False, effect=True)
RETURN = OpKind(Form.RETURNS, recomputable=False, effect=True)
TILES, REPEAT, END = OpKind(Form.TILES), OpKind(Form.REPEATS), OpKind(Form.ENDS)
_NO_LOOP = Nest((), ())


@dataclass(frozen=True, eq=False)
class Op:
    name: str  # for people
    kind: OpKind
    reads: tuple[Storage, ...]
    writes: tuple[Storage, ...]
    origin: Origin
    backward: bool
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    results: tuple[View | None, ...] = ()
    nest: Nest = _NO_LOOP
    fused: bool = False  # its nest comes from several operators
    adds: bool = False  # one of those is an addition, such as that of two branches' gradients
    receiver: int = -1  # of a delivery
    checkpointed: int = 0  # which of the user's `checkpoint` regions it is in, if any
    reuses: tuple[tuple[Storage, Storage], ...] = ()  # (result, input that it may overwrite)
    continues: Storage | None = None  # the input whose memory its result must take over
    body: tuple[Op, ...] = ()  # of TILES: any ops that run once, a REPEAT, its ops, and an END
    members: tuple[Op, ...] = ()  # of a batch: the loops that its one launch runs

    def __repr__(self) -> str:
        return f"{list(self.writes)} = {self.name}{list(self.reads)}"

    @functools.cached_property
    def form(self) -> Form:
        return self.kind.form

    @functools.cached_property
    def effect(self) -> bool:
        return self.kind.effect or any(storage.replaces for storage in self.writes)

    @functools.cached_property
    def operands(self) -> list[View]:
        """Of a call or a kernel: its positional arguments, then its results."""
        return views_in([self.args, self.results])

    def touched(self) -> list[Storage]:
        """What its operands name. In a loop's body those are windows, where `reads` has wholes."""
        views = views_in([self.args, self.kwargs, self.results])
        return [*self.nest.reads, *self.writes, *(view.storage for view in views)]

    def with_nest(self, nest: Nest, stored: Collection[Storage] | None = None) -> Op:
        """This loop with other statements. It stores those results that are in `stored`, or all."""
        writes = tuple(s.target for s in nest.statements if stored is None or s.target in stored)
        reuses = () if stored is None else nest.reuses(writes)
        reads = (*nest.reads, *dict.fromkeys(s.window.whole for s in writes if s.window))
        return replace(self, nest=nest, reads=reads, writes=writes, reuses=reuses)

    @property
    def repeats_at(self) -> int:
        """Of TILES: where in its body the REPEAT stands."""
        return next(at for at, each in enumerate(self.body) if each.form is Form.REPEATS)

    def reading_wholes(self) -> Op:
        """For the planner, an op that touches a window uses the storage behind it."""
        windows = [s for s in self.writes if s.window]
        reads = dict.fromkeys(s.whole for s in (*self.reads, *windows))
        reuses = tuple(pair for pair in self.reuses if not any(s.window for s in pair))
        return replace(self, reads=tuple(reads), reuses=reuses)

    def with_views(self, change: Callable[[View], View]) -> Op:
        """This op on other operands. A loop's are seen with the loop's shape, which stays."""
        if self.form is Form.LOOP:

            def moved(ref: Ref) -> Ref:
                if ref.storage is None:
                    return ref
                view = change(ref.view(self.nest.shape))
                return Ref(view.storage, view.dtype, view.strides, view.offset)

            pairs = [(each, each.with_refs(moved)) for each in self.nest.statements]
            stored = [new.target for old, new in pairs if old.target in self.writes]
            return self.with_nest(Nest(self.nest.shape, tuple(new for _, new in pairs)), stored)
        args, kwargs, results = map_views((self.args, dict(self.kwargs), self.results), change)
        old, new = views_in([self.args, self.results]), views_in([args, results])
        now = {before.storage: after.storage for before, after in zip(old, new)}
        return replace(
            self,
            args=tuple(args),
            kwargs=kwargs,
            results=tuple(results),
            reads=tuple(dict.fromkeys(view.storage for view in views_in([args, kwargs]))),
            writes=tuple(view.storage for view in views_in(results)),
            reuses=tuple((now[result], now[source]) for result, source in self.reuses),
        )

    def at_hints(self) -> Op:
        """The op with plain numbers, to be priced or tried out."""
        plain = functools.cache(lambda s: replace(s, size=s.nbytes) if s.size != s.nbytes else s)
        parts = self.reads, self.writes, self.args, self.results, self.nest, *self.kwargs.values()
        changed = at_hints(parts, lambda leaf: plain(leaf) if type(leaf) is Storage else leaf)
        if changed is parts:
            return self
        fields: Any = dict(zip(("reads", "writes", "args", "results", "nest"), changed))
        return replace(self, kwargs=dict(zip(self.kwargs, changed[5:])), **fields)

    def flows(self) -> Iterator[tuple[Iterable[Storage], Iterable[Storage]]]:
        """Pairs of sources, and what is made from them."""
        if self.form is Form.LOOP:
            yield from ((each.sources(), [each.target]) for each in self.nest.statements)
        elif self.form is not Form.DELIVERS:
            yield self.reads, self.writes


def needed_ops(ops: Iterable[Op], wanted: Iterable[Storage], tidy: bool) -> Iterator[Op | None]:
    """For ops from the last to the first: each cut down to what is read later, or None.

    If the loops are `tidy` already, one whose results are all read is left as it is.
    """
    needed = set(wanted)
    for op in ops:
        stored = [s for s in op.writes if s in needed or s.replaces or s.window]
        if not (stored or op.effect):
            yield None
            continue
        needed.difference_update(op.writes)
        if op.form is Form.LOOP and not (tidy and len(stored) == len(op.writes)):
            op = op.with_nest(op.nest.needed_for(stored), stored)
        needed.update(op.reads)
        yield op
