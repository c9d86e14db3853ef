"""What rules build with: loops, library calls and kernels, appended to a list of ops."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import fx

from ...errors import Unsupported
from ...ir import (
    Expr,
    Form,
    Nest,
    Op,
    OpKind,
    Origin,
    Ref,
    Statement,
    Storage,
    View,
    hint,
    is_symbolic,
    views,
    views_in,
)
from ...ir import strides as layouts
from ...ir.symbolic import pinned
from ...kernels.loop import MAX_ROW
from ...kernels.tiling import choose_splits
from .loop import LOOP
from .terms import Term, raw, term, varying

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def _copy_into(source: torch.Tensor, *, out: torch.Tensor) -> None:
    out.copy_(source)


COPY = OpKind(Form.FILLS, _copy_into, graph_safe=True)
_Fact = TypeVar("_Fact")
Stage = tuple[bool, int]  # whether in backward, and in which of the user's checkpoints


class _Copy(NamedTuple):
    """Of a view, some strides and a phase: its copy with those strides."""

    view: View


class Mapped(NamedTuple):
    """Of a storage that holds an elementwise formula."""

    out: View
    value: Term
    stage: Stage


class _Reshaped(NamedTuple):
    """Of a storage that was copied only so that it could be reshaped."""

    copy: View
    source: View


class Builder:
    def __init__(self, device: torch.device, number: Callable[[Any], Any] = lambda n: n) -> None:
        """`number` translates those of PyTorch's numbers that are symbolic."""
        self.device, self.number = device, number
        self._traced: dict[fx.Node, Any] = {}
        self._homes: dict[torch.UntypedStorage, Storage] = {}
        self.ops: list[Op] = []
        self.storages = 0
        self.values: dict[fx.Node, Any] = {}  # what each node has become
        self._facts: dict[tuple[type, Hashable], Any] = {}
        self.inputs: set[Storage] = set()
        self.returned: set[fx.Node] = set()  # the caller gets these, or views of them
        self.trains = True
        self.affords_cublas = True  # whose first call takes a workspace for good
        # The node being lowered.
        self.name, self.origin, self.backward, self.checkpointed = "", Origin(), False, 0
        self.adds = False

    @property
    def stage(self) -> Stage:
        return self.backward, self.checkpointed

    def in_place_of(self, op: Op) -> list[Op]:
        """The ops that are emitted from now on, which stand where this one did."""
        self.name, self.origin, self.backward = op.name, op.origin, op.backward
        self.checkpointed, self.ops = op.checkpointed, []
        return self.ops

    def is_callers(self, view: View) -> bool:
        """Whether the caller holds it, and so may change it before backward."""
        returned = (self.values.get(node) for node in self.returned)
        return view.storage in self.inputs or any(
            isinstance(each, View) and each.storage is view.storage for each in returned
        )

    def note(self, subject: Hashable, fact: object) -> None:
        """Tell later rules something. Each kind of fact is a record, in the file that notes it."""
        self._facts[type(fact), subject] = fact

    def fact(self, kind: type[_Fact], subject: Hashable) -> _Fact | None:
        return self._facts.get((kind, subject))

    def traced(self, node: fx.Node) -> Any:
        """The node's value as eager has it, with views for tensors. They all start at 0."""

        def described(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return self.number(value)
            if value.layout != torch.strided:
                raise Unsupported(f"{node.target} gives a sparse tensor")
            home = self._homes.setdefault(value.untyped_storage(), Storage("", 0, value.device))
            shape = tuple(self.dimension(self.number(size)) for size in value.shape)
            return View(home, value.dtype, shape, tuple(map(self.number, value.stride())))

        if node not in self._traced:
            value: Any = node.meta.get("val")
            several = isinstance(value, list | tuple)
            self._traced[node] = list(map(described, value)) if several else described(value)
        return self._traced[node]

    def dimension(self, size: int) -> int:
        """One that is symbolic is at least 2, since loops leave the others out."""
        return size if size > 1 else pinned(size)

    def offset_from(self, node: fx.Node, base: fx.Node) -> int:
        return self.number(node.meta["val"].storage_offset() - base.meta["val"].storage_offset())

    def new(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        strides: Sequence[int] | None = None,
        device: torch.device | None = None,
        replaces: Storage | None = None,
    ) -> View:
        strides = layouts.dense(shape) if strides is None else strides
        self.storages += 1
        nbytes = layouts.extent(shape, strides) * dtype.itemsize
        storage = Storage(f"{self.name}_{self.storages}", nbytes, device or self.device, replaces)
        return View(storage, dtype, tuple(shape), tuple(strides))

    def like(self, view: View, dtype: torch.dtype | None = None) -> View:
        strides = layouts.dense_like(view.shape, view.strides)
        return self.new(view.shape, dtype or view.dtype, strides, view.device)

    def can_fuse(self, *operands: View) -> bool:
        return all(
            view.device == self.device and view.numel and view.dtype in (*FLOATS, torch.bool)
            for view in operands
        )

    def emit(
        self, kind: OpKind, args: Sequence[Any], results: Sequence[Any], **fields: Any
    ) -> None:
        sources = views_in([args, fields.get("kwargs")])
        fields.setdefault("reads", tuple(dict.fromkeys(view.storage for view in sources)))
        fields.setdefault("writes", tuple(view.storage for view in views_in(results)))
        fields.setdefault("name", self.name)
        fields |= {"origin": self.origin, "backward": self.backward}
        fields |= {"args": tuple(args), "results": tuple(results)}
        self.ops.append(Op(kind=kind, checkpointed=self.checkpointed, **fields))

    def call(self, kind: OpKind, args: Sequence[Any], out: View, **fields: Any) -> View:
        self.emit(kind, args, (out,), **fields)
        return out

    def loop(self, shape: Sequence[int], statements: Sequence[Statement]) -> None:
        nest = Nest(tuple(size for size in shape if size > 1), tuple(statements))
        writes = tuple(statement.target for statement in statements)
        self.emit(LOOP, (), (), nest=nest, reads=nest.reads, writes=writes, adds=self.adds)

    def assign(self, *pairs: tuple[View, Term]) -> None:
        """Compute tensors of one shape, in one loop."""
        shape = pairs[0][0].shape
        self.loop(shape, [statement(shape, out, value) for out, value in pairs])

    def map(self, value: Term, dtype: torch.dtype, shape: Sequence[int] | None = None) -> View:
        """Compute a formula, in the layout of its operands."""
        operands = value.views()
        shape = tuple(_broadcast([view.shape for view in operands]) if shape is None else shape)
        whole = [v for v in operands if v.shape == shape and _varies_everywhere(v)]
        if any(layouts.is_channels_last(view.shape, view.strides) for view in whole):
            out = self.new(shape, dtype, layouts.channels_last(shape))
        else:
            out = self.like(whole[0], dtype) if whole else self.new(shape, dtype)
        self.assign((out, value))
        self.note(out.storage, Mapped(out, value, self.stage))
        return out

    def copy(self, source: View, out: View) -> View:
        if self.can_fuse(source, out):
            self.assign((out, raw(source)))
            return out
        return self.call(COPY, (source,), out)

    def in_layout(self, view: View, strides: Sequence[int]) -> View:
        """The same values with these strides, copied only if they must be."""
        if layouts.same_layout(view.shape, view.strides, strides):
            return views.restride(view, view.shape, strides)
        for backward in (False, self.backward):
            if made := self.fact(_Copy, (view, tuple(strides), backward)):
                return made.view
        out = self.copy(view, self.new(view.shape, view.dtype, strides, view.device))
        self.note((view, tuple(strides), self.backward), _Copy(out))
        return out

    def reshape(self, view: View, shape: Sequence[int]) -> View:
        result = views.reshaped(view, shape)
        if result is None:
            contiguous = self.in_layout(view, layouts.dense(view.shape))
            result = views.restride(contiguous, shape, layouts.dense(shape))
            if contiguous.storage is not view.storage and view.storage not in self.inputs:
                self.note(contiguous.storage, _Reshaped(contiguous, view))
        return result

    def uncopied(self, view: View) -> View:
        """Later reshapes often undo one that needed a copy, as on the way to attention."""
        pair = self.fact(_Reshaped, view.storage)
        original = pair and view.numel and views.on_source(view, *pair)
        return self.uncopied(original) if original else view

    # Reductions. Results keep the reduced dimensions, with size 1, and are in full precision.

    def _reduced(self, like: View, dims: Sequence[int], slots: int = 1) -> View:
        shape = [1 if dim in dims else size for dim, size in enumerate(like.shape)]
        strides = layouts.dense(shape, layouts.order_of(like.strides))
        return self.new((slots, *shape), accumulator(like.dtype), (math.prod(shape), *strides))

    def fits_in_rows(self, like: View, dims: Sequence[int]) -> bool:
        """Whether these dimensions are innermost, and small enough to reduce in registers."""
        count = math.prod(like.shape[dim] for dim in dims)
        sizable = [dim for dim in layouts.order_of(like.strides) if like.shape[dim] > 1]
        reduced = [dim for dim in sizable if dim in dims]
        innermost = sizable[len(sizable) - len(reduced) :] == reduced
        small = not is_symbolic(like.numel) and like.numel <= 1 << 16
        return (innermost or small) and hint(count) <= MAX_ROW

    def across(
        self, kind: str, values: Sequence[Term], like: View, dims: Sequence[int]
    ) -> list[View]:
        """Sums or maxima that statements fused with this one can use."""
        outs = [views.without(self._reduced(like, dims), [0]) for _ in values]
        reduce = kind if outs[0].numel != like.numel else None
        self.loop(like.shape, [statement(like.shape, *pair, reduce) for pair in zip(outs, values)])
        return outs

    def _partials(
        self, parts: Sequence[tuple[str, Term]], like: View, dims: Sequence[int], whole_rows: bool
    ) -> list[View]:
        rows = math.prod(like.shape[dim] for dim in dims)
        inside = min(hint(like.strides[dim]) for dim in dims if like.shape[dim] > 1)
        kept = [dim for dim in range(len(like.shape)) if dim not in dims]
        cols = math.prod(like.shape[dim] for dim in kept if hint(like.strides[dim]) < inside)
        splits = choose_splits(like.numel // rows // cols, rows, cols, whole_rows)
        outs = [self._reduced(like, dims, splits) for _ in parts]
        statements = [
            statement(like.shape, views.without(out, [0]), value, kind, splits)
            for out, (kind, value) in zip(outs, parts)
        ]
        self.loop(like.shape, statements)
        return outs

    def sums(
        self, values: Sequence[Term], like: View, dims: Sequence[int], whole_rows: bool = False
    ) -> list[View]:
        """Sum formulas of `like`'s shape. `whole_rows`: to be fused with a sum over the rest."""
        if self._at_once(like, dims):
            return self.across("sum", values, like, dims)
        partials = self._partials([("sum", value) for value in values], like, dims, whole_rows)
        totals = self.across("sum", [term(each) for each in partials], partials[0], [0])
        return [views.without(total, [0]) for total in totals]

    def _at_once(self, like: View, dims: Sequence[int]) -> bool:
        count = math.prod(like.shape[dim] for dim in dims)
        if is_symbolic(count):  # it may outgrow the registers
            return False
        return count == 1 or (self.fits_in_rows(like, dims) and (count <= 64 or _ends(like, dims)))

    def moments(self, x: View, dims: Sequence[int]) -> tuple[View, View]:
        """The mean, and the sum of squared deviations from it."""
        share = varying(1 / math.prod(x.shape[dim] for dim in dims))
        if self._at_once(x, dims):
            (total,) = self.across("sum", [term(x)], x, dims)
            mean = self.map(term(total) * share, total.dtype)
            deviation = term(x) - mean
            return mean, self.across("sum", [deviation * deviation], x, dims)[0]
        kinds = ("count", "mean", "m2")
        counts, means, squares = self._partials([(k, term(x)) for k in kinds], x, dims, False)
        (mean,) = self.across("sum", [term(counts) * share * means], means, [0])
        gap = term(means) - mean
        (m2,) = self.across("sum", [term(squares) + term(counts) * gap * gap], means, [0])
        return views.without(mean, [0]), views.without(m2, [0])


def _ends(view: View, dims: Sequence[int]) -> bool:
    return any(view.strides[dim] == 1 and view.shape[dim] > 1 for dim in dims)


def _varies_everywhere(view: View) -> bool:
    return all(stride or size == 1 for size, stride in zip(view.shape, view.strides))


def _broadcast(shapes: Sequence[tuple[int, ...]]) -> list[int]:
    rank = max(map(len, shapes), default=0)
    return [max(sizes, key=hint) for sizes in zip(*((1,) * (rank - len(s)) + s for s in shapes))]


def statement(
    shape: Sequence[int], out: View, value: Term, reduce: str | None = None, splits: int = 0
) -> Statement:
    """Dimensions of size 1 are left out of the loop."""
    dims = [dim for dim, size in enumerate(shape) if size > 1]
    inputs: dict[Ref, int] = {}

    def ref(view: View) -> Ref:
        lead = len(shape) - len(view.shape)
        strides = [
            view.strides[d - lead] if d >= lead and view.shape[d - lead] > 1 else 0 for d in dims
        ]
        return Ref(view.storage, view.dtype, tuple(strides), view.offset)

    def expr(node: Term) -> Expr:
        if node.op == "load":
            operand = ref(node.detail)
        elif node.op == "index":
            operand = Ref(None, torch.int64, tuple(int(dim == node.detail) for dim in dims))
        else:
            return Expr(node.op, tuple(map(expr, node.args)), node.detail)
        return Expr("load", (), inputs.setdefault(operand, len(inputs)))

    tree = expr(value)
    return Statement(ref(out), tree, tuple(inputs), reduce, splits)
