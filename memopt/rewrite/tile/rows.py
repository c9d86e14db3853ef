"""Run a product that widens its rows, and all that is as wide, on some rows at a time.

That is a classifier's head with whatever loss follows it, or the inside of an MLP.
"""

import dataclasses
from collections.abc import Collection

from ...ir import Form, Nest, Op, Place, Program, Storage, View, hint
from ...ir.loops import remap
from .regions import Region, grown, view_of
from .unroll import unrolled

_MOST_ROUNDS = 6  # of growing a region back from what it reads


def widened(op: Op) -> View | None:
    """The result of a matrix product of forward, if that is at least twice its input's width."""
    if op.backward or op.form is not Form.FILLS or not op.kind.uses_cublas or len(op.args) < 2:
        return None
    rows, out = op.args[-2], op.operands[-1]
    if not isinstance(rows, View) or len(out.shape) != 2:
        return None
    wider = hint(out.shape[1]) >= 2 * hint(rows.shape[1]) and hint(out.shape[0]) > 1
    return out if wider and op.kind.access(op, out, Place(0, 1)) else None


def in_rows(program: Program, parts: dict[Op, int], kept: Collection[Storage]) -> Program:
    """With the region of each of these products in so many slices, where that is possible."""
    flat = {op: _flattened(op) for op in program.ops}
    tiled = dataclasses.replace(program, ops=tuple(flat.values()))
    for product, count in parts.items():
        if product in tiled.ops and (region := _region(tiled, product.operands[-1])):
            tiled = unrolled(tiled, region, count, kept) or tiled
    original = {new: old for old, new in flat.items()}
    return dataclasses.replace(tiled, ops=tuple(original.get(op, op) for op in tiled.ops))


def _flattened(op: Op) -> Op:
    """A loop over batch and sequence becomes one over rows, if all its operands allow."""
    shape, statements = op.nest
    refs = [ref for each in statements for ref in (each.out, *each.inputs)]
    sizes: dict[int, int] = {}  # by the innermost of the dimensions that it joins
    for dim, size in enumerate(shape):
        joins = dim and all(ref.strides[dim - 1] == ref.strides[dim] * size for ref in refs)
        sizes[dim] = size * sizes.pop(dim - 1) if joins else size
    if len(sizes) == len(shape):
        return op
    nest = Nest(tuple(sizes.values()), remap(statements, [(dim, 1) for dim in sizes]))
    return op.with_nest(nest, op.writes)


def _region(program: Program, wide: View) -> Region | None:
    """Along single rows or else, as when a loss skips each sequence's last row, along sequences."""
    rows, least = wide.shape[0], wide.storage.nbytes // 2
    shapes = (
        op.nest.shape or op.operands[0].shape for op in program.ops if wide.storage in op.reads
    )
    for batch in dict.fromkeys([rows, *(shape[0] for shape in shapes if shape)]):
        if hint(batch) > 1 and not rows % batch:
            region = _around(program, batch, {wide.storage: wide.strides[0] * rows // batch}, least)
            outside = (op for op in program.ops if op not in region.ops)
            if wide.storage in region.steps and not any(wide.storage in op.reads for op in outside):
                return region
    return None


def _around(program: Program, batch: int, seeds: dict[Storage, int], least: int) -> Region:
    """The ops on tensors of at least so many bytes, and the smaller ones between them."""
    made = {storage for op in program.ops for storage in op.writes if storage.nbytes >= least}
    for _ in range(_MOST_ROUNDS):
        region = grown(program, batch, seeds, lambda op: True)
        needed = _needed(region, least)
        read_whole = {
            operand.storage: view_of(op, operand).strides[place.dim] * place.inner
            for op in needed
            for operand, place in region.ops[op].items()
            if place and operand.storage in made and operand.storage not in region.steps
        }
        if read_whole.keys() <= seeds.keys():
            break
        seeds = read_whole | seeds
    return grown(program, batch, region.steps | seeds, needed.__contains__)


def _needed(region: Region, least: int) -> set[Op]:
    needed, read = set[Op](), set[tuple[Storage, bool]]()
    for op, places in reversed(region.ops.items()):
        large = any(
            place and each.storage and each.storage.nbytes >= least
            for each, place in places.items()
        )
        if large or any((storage, op.backward) in read for storage in op.writes):
            needed.add(op)
            read.update((storage, op.backward) for storage in op.reads)
    return needed
