"""Merge two loop nests into one.

Two nests merge through a tensor that both walk in full. Its strides say how their dimensions
correspond, whatever reshapes and permutations lie between: (B, T, D) and (B*T, H, D/H) both refine
to (B, T, H, D/H).
"""

import math

from ...ir import Nest, Ref, at_hints, hint
from ...ir.loops import remap
from ...ir.strides import Dims
from ...kernels.tiling import choose_splits

MAX_STATEMENTS = 64
MAX_OPERANDS = 24
_LONG_ROW = 512


def covers(shape: Dims, ref: Ref) -> bool:
    """Whether the ref visits every element of its storage, once apart from broadcasting."""
    step = 1
    for stride, size in sorted(((s, n) for s, n in zip(ref.strides, shape) if s), key=at_hints):
        if stride != step:
            return False
        step *= size
    return ref.storage is not None and step * ref.dtype.itemsize == ref.storage.size


def _inner_first(link: Ref, varying: bool) -> list[int]:
    dims = [dim for dim, stride in enumerate(link.strides) if bool(stride) == varying]
    return sorted(dims, key=lambda dim: (hint(link.strides[dim]), -dim))


def _pair_up(
    a: Dims, a_dims: list[int], b: Dims, b_dims: list[int]
) -> list[tuple[int, ...]] | None:
    """Split both into matching pieces: (a's dim, its inner size, b's dim, its inner size, size)."""
    pieces: list[tuple[int, ...]] = []
    i = j = 0
    a_inner = b_inner = 1
    while i < len(a_dims) and j < len(b_dims):
        a_left, b_left = a[a_dims[i]] // a_inner, b[b_dims[j]] // b_inner
        size = min(a_left, b_left, key=hint)
        if a_left % size or b_left % size:
            return None
        pieces.append((a_dims[i], a_inner, b_dims[j], b_inner, size))
        i, a_inner = (i + 1, 1) if size == a_left else (i, a_inner * size)
        j, b_inner = (j + 1, 1) if size == b_left else (j, b_inner * size)
    return pieces if (i, j) == (len(a_dims), len(b_dims)) else None


def merge(first: Nest, first_link: Ref, second: Nest, second_link: Ref) -> Nest | None:
    """One nest that does the work of both, or None. The links are two refs to one tensor."""
    if not (covers(first.shape, first_link) and covers(second.shape, second_link)):
        return None
    orders = _inner_first(first_link, True), _inner_first(second_link, True)
    pieces = _pair_up(first.shape, orders[0], second.shape, orders[1])
    first_rest, second_rest = _inner_first(first_link, False), _inner_first(second_link, False)
    if second_rest:
        rest = _pair_up(first.shape, first_rest, second.shape, second_rest)
    else:  # the second works on the results of a reduction, once a row
        rest = [(dim, 1, -1, 1, first.shape[dim]) for dim in first_rest]
    if pieces is None or rest is None:
        return None

    pieces = sorted(pieces + rest, key=lambda piece: (piece[0], -hint(piece[1])))
    shape = tuple(piece[4] for piece in pieces)
    statements = first.statements
    if shape != first.shape:
        statements = remap(statements, [(piece[0], piece[1]) for piece in pieces])
    statements += remap(second.statements, [(None if p[2] < 0 else p[2], p[3]) for p in pieces])
    merged = Nest(shape, statements)
    if _gathers(merged) and not (_gathers(first) or _gathers(second)):
        return None
    return merged if _is_one_kernel(merged) else None


def _gathers(nest: Nest) -> bool:
    """Whether a program holds a few long rows, and some operand lies across them.

    Such a kernel reaches a fifth of the bandwidth, so a transposing copy is better by itself.
    """
    across = {d for s in nest.statements if s.reduce and not s.splits for d in s.out.constant_dims}
    if hint(math.prod(nest.shape[dim] for dim in across)) < _LONG_ROW:
        return False
    refs = (ref for s in nest.statements for ref in (s.out, *s.inputs) if ref.storage is not None)
    layouts = (at_hints(ref.strides) for ref in refs)
    return any(0 < min(strides) < min(strides[d] for d in across) for strides in layouts)


def _is_one_kernel(nest: Nest) -> bool:
    made = {statement.target: statement for statement in nest.statements}
    replaced = {s.target.replaces: s.out for s in nest.statements if s.target.replaces}
    operands = set()
    for statement in nest.statements:
        for ref in statement.inputs:
            if ref.storage in made:  # it is passed on in a register
                if made[ref.storage].splits or made[ref.storage].out != ref:
                    return False
            elif ref.storage in replaced and replaced[ref.storage][1:] != ref[1:]:
                return False
            else:
                operands.add(ref)
    if len(nest.statements) > MAX_STATEMENTS or len(operands) > MAX_OPERANDS:
        return False

    across = {s.out.constant_dims for s in nest.statements if not s.splits} - {frozenset()}
    down = {(s.out.constant_dims, s.splits) for s in nest.statements if s.splits}
    if len(across) > 1 or len(down) > 1:
        return False
    if across and down:
        (cols,), ((rows, splits),) = across, down
        height, width = (math.prod(nest.shape[dim] for dim in dims) for dims in (rows, cols))
        batch = math.prod(nest.shape) // height // width
        return not cols & rows and splits >= choose_splits(max(1, hint(batch)), height, width, True)
    return True
