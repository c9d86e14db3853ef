"""The fused loop: from a nest of statements to the kernel that runs it."""

import math
import weakref
from collections.abc import Sequence

from ...ir import (
    Expr,
    Form,
    Nest,
    Op,
    OpKind,
    Place,
    Places,
    Ref,
    Statement,
    View,
    hint,
    is_symbolic,
)
from ...ir.strides import Dims, extent
from ...kernels import launch
from ...kernels.fused_loop import FusedLoop
from ...kernels.loop import Loop, Operand, Store, Value

_built = weakref.WeakKeyDictionary[Op, tuple[FusedLoop, tuple[View, ...]]]()


def _kernel(op: Op) -> tuple[FusedLoop, tuple[View, ...]]:
    if op not in _built:
        _built[op] = _build(op)
    return _built[op]


def _in_triton(op: Op) -> bool:
    dtypes = [view.dtype for view in _kernel(op)[1]]
    return launch.supports(dtypes + [statement.out.dtype for statement in op.nest.statements])


def _has_rows_along(statement: Statement, dim: int) -> bool:
    """Whether a product's rows lie along it, and all that a row reads is before the next."""
    assert statement.product is not None
    _, (first, second), depth = statement.product
    steps = {at: statement.inputs[at].strides[dim] for at in _loads(first)}
    apart = (extent(depth.shape, depth.strides[at]) <= step for at, step in steps.items() if step)
    return all(apart) and not statement.inputs[second.detail].strides[dim]


def _access(op: Op, operand: View, place: Place) -> Places | None:
    """`place` is among the loop's own dimensions."""
    if not all(_has_rows_along(each, place.dim) for each in op.nest.products):
        return None
    found: Places = {}
    summed = set()
    for statement in op.nest.statements:
        for ref in statement.inputs:
            if ref in summed or (ref.storage is None and ref.strides[place.dim]):
                return None
            if ref.strides[place.dim]:
                found[ref] = place
        if statement.out.strides[place.dim]:
            found[statement.out] = place
        elif statement.reduce == "sum":
            found[statement.out] = None
            summed.add(statement.out)
        else:
            return None
    return found


LOOP = OpKind(
    Form.LOOP,
    _kernel,
    graph_safe=True,
    in_triton=_in_triton,
    workspace=lambda op, measured: _kernel(op)[0].reference_workspace,
    access=_access,
)


def _build(op: Op) -> tuple[FusedLoop, tuple[View, ...]]:
    nest = op.nest
    slots: dict[tuple[Ref, Dims], int] = {}  # by an operand, and its strides along a depth
    values: dict[tuple[Value, str], int] = {}  # numbering them removes common subexpressions
    made: dict[Ref, int] = {}

    def number(op: str, args: tuple[int, ...] = (), detail: object = None) -> int:
        exact = repr(detail)  # 0, 0.0 and -0.0 are equal as keys
        return values.setdefault((Value(op, args, detail), exact), len(values))

    def evaluate(expr: Expr, inputs: Sequence[Ref], deep: Sequence[Dims] = ()) -> int:
        if expr.op == "product":
            factors = tuple(evaluate(arg, inputs, expr.detail.strides) for arg in expr.args)
            return number("product", factors, expr.detail.shape)
        if expr.op != "load":
            args = tuple(evaluate(arg, inputs, deep) for arg in expr.args)
            return number(expr.op, args, expr.detail)
        if (ref := inputs[expr.detail]) in made:
            return made[ref]
        key = ref, deep[expr.detail] if deep and any(deep[expr.detail]) else ()
        return number("load", (), slots.setdefault(key, len(slots)))

    for statement in nest.statements:
        value = evaluate(statement.expr, statement.inputs)
        if not statement.splits:
            value = number(statement.reduce, (value,)) if statement.reduce else value
            value = number("cast", (value,), statement.out.dtype)
        made[statement.out] = value
    stores = [
        Store(
            slots.setdefault((s.out, ()), len(slots)),
            made[s.out],
            s.reduce if s.splits and s.reduce else "value",
        )
        for s in nest.statements
        if s.target in op.writes
    ]

    refs, by_product = [ref for ref, _ in slots], product_roles(nest)
    groups = [_coalesce(nest.shape, dims, refs) for dims in by_product or _roles(nest, refs)]
    if not (by_product or any(s.reduce or not all(s.out.strides) for s in nest.statements)):
        groups = _elementwise_roles(groups[1])
    dims = [dim for group in groups for dim, _ in group]
    operands = tuple(
        Operand(
            ref.dtype if ref.storage else None,
            tuple(ref.strides[dim] for dim in dims),
            not by_product and _is_padded(ref, groups),
            deep,
        )
        for ref, deep in slots
    )
    batch, rows, cols = (tuple(size for _, size in group) for group in groups)
    splits = max(statement.splits for statement in nest.statements)
    loop = Loop(
        batch, rows, cols, operands, tuple(v for v, _ in values), tuple(stores), splits, op.effect
    )
    starts = (View(ref.storage, ref.dtype, (1,), (1,), ref.offset) for ref in refs if ref.storage)
    return FusedLoop(loop), tuple(starts)


def _is_padded(ref: Ref, groups: list[list[tuple[int, int]]]) -> bool:
    """Whether rows of an odd length lie in slots of a round one, inside the storage."""
    if ref.storage is None or ref.storage.replaces or len(groups[2]) != 1 or not groups[1]:
        return False
    (dim, width), outer = groups[2][0], [(ref.strides[d], n) for d, n in groups[0] + groups[1]]
    if is_symbolic(width) or not width % 8 or ref.strides[dim] != 1:
        return False
    end = ref.offset + sum(stride * (size - 1) for stride, size in outer) + width + -width % 8
    aligned = not any(stride % 8 or stride < width for stride, _ in outer) and not ref.offset % 8
    return aligned and end * ref.dtype.itemsize <= ref.storage.size


def _roles(nest: Nest, refs: Sequence[Ref]) -> tuple[list[int], list[int], list[int]]:
    """Batch, row and column dimensions, each outermost first in a whole operand's memory."""

    def rank(ref: Ref) -> tuple[bool, bool]:
        # A tile serves one layout along its rows and one along its columns, but none across tiles.
        whole, strides = ref.storage is not None and all(ref.strides), list(map(hint, ref.strides))
        return whole, whole and all(strides[dim] > min(strides) for dim in down)

    across = frozenset[int]().union(*(s.out.constant_dims for s in nest.statements if not s.splits))
    down = frozenset[int]().union(*(s.out.constant_dims for s in nest.statements if s.splits))
    outs = [s.out for s in nest.statements if s.out in refs]
    major = max([*outs, *refs], key=rank).strides
    order = sorted(range(len(nest.shape)), key=lambda dim: -(hint(major[dim]) or math.inf))
    if down and not across:
        innermost = max(order.index(dim) for dim in down)
        across = frozenset(order[innermost + 1 :])
    rows = down or frozenset(order) - across
    batch = [dim for dim in order if dim not in rows and dim not in across]
    return batch, [dim for dim in order if dim in rows], [dim for dim in order if dim in across]


def product_roles(nest: Nest) -> tuple[list[int], list[int], list[int]] | None:
    """The same for a loop with products. None if it has none, or cannot be one kernel."""
    if not (products := nest.products):
        return None
    firsts, seconds = set[frozenset[int]](), set[frozenset[int]]()
    for each in products:
        assert each.product is not None
        for factor, found in zip(each.product.args, (firsts, seconds)):
            refs = (each.inputs[at] for at in _loads(factor))
            found.add(frozenset(d for ref in refs for d, s in enumerate(ref.strides) if s))
    others = (s for s in nest.statements if not s.splits)
    if len(firsts) > 1 or len(seconds) > 1 or any(s.reduce or 0 in s.out.strides for s in others):
        return None
    (first,), (second,) = firsts, seconds
    cols = second - first
    rows = next((s.out.constant_dims for s in nest.statements if s.splits), first - second)
    if not (rows and cols and rows <= first - second):
        return None
    order = sorted(range(len(nest.shape)), key=lambda dim: -products[0].out.strides[dim])
    batch = [dim for dim in order if dim not in rows and dim not in cols]
    return batch, [dim for dim in order if dim in rows], [dim for dim in order if dim in cols]


def _loads(expr: Expr) -> list[int]:
    return [expr.detail] if expr.op == "load" else [at for arg in expr.args for at in _loads(arg)]


def _coalesce(shape: Sequence[int], dims: list[int], refs: Sequence[Ref]) -> list[tuple[int, int]]:
    """Join neighbours that every operand walks as one: (the innermost dimension, the size)."""
    joined: list[tuple[int, int]] = []
    for dim in dims:
        if joined and all(r.strides[joined[-1][0]] == r.strides[dim] * shape[dim] for r in refs):
            joined[-1] = (dim, joined[-1][1] * shape[dim])
        else:
            joined.append((dim, shape[dim]))
    return joined


def _elementwise_roles(dims: list[tuple[int, int]]) -> list[list[tuple[int, int]]]:
    # A long dimension makes rows by itself, which spares each row a division.
    if len(dims) > 2 and hint(dims[-2][1]) >= 512:
        return [dims[:-2], dims[-2:-1], dims[-1:]]
    return [[], dims[:-1], dims[-1:]]
