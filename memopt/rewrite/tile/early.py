"""Compute a head's gradients in forward, while each tile of logits is at hand.

That spares backward a product. It is done for a tangent of 1, and backward scales the results by
the one that arrives. So it needs a single scalar loss, and a proof that its backward is linear.
"""

import dataclasses
from collections.abc import Collection, Iterator, Sequence

import torch

from ...ir import Expr, Form, Op, Program, Storage, View
from ...ops.base.builder import Builder, accumulator
from ...ops.base.terms import term
from ...ops.running_sums import sums_in_place
from .regions import Region
from .rows import leading_to

_ZERO = Expr("literal", (), 0.0)


def with_early_gradients(program: Program, region: Region) -> Program | None:
    """With the region's backward in forward, which is then sound only if it is run in tiles."""
    forward, backward = program.ops[: program.boundary], program.ops[program.boundary :]
    moved = list(leading_to(backward, region.ops))[::-1]
    read = {s for op in moved for s in op.reads}
    tangents = [view for view in program.tangents.values() if view.storage in read]
    if len(tangents) != 1 or (tangent := tangents[0]).shape or tangent.device != program.device:
        return None
    if (linear := _linear_results(moved, tangent)) is None:
        return None

    b, rest = Builder(program.device), [op for op in backward if op not in moved]
    b.name, b.origin = "unit", moved[0].origin
    b.assign((one := b.like(tangent), term(1)))
    units = {tangent.storage: one}  # flat
    for op in moved:
        summed = sums_in_place(op) and None in region.ops.get(op, {}).values()
        for view in _results(op):
            dtype = accumulator(view.dtype) if summed else view.dtype
            units[view.storage] = b.like(view.storage.flat(view.dtype), dtype)

    def for_one(view: View) -> View:
        if (unit := units.get(view.storage)) is None:
            return view
        dtype = view.dtype if unit.storage.size == view.storage.size else unit.dtype
        return dataclasses.replace(view, storage=unit.storage, dtype=dtype)

    early = [*b.ops, *(dataclasses.replace(op.with_views(for_one), backward=False) for op in moved)]
    b.ops, b.name, b.backward, needed = [], "scale", True, {s for op in rest for s in op.reads}
    for op in moved:
        for view in (each for each in _results(op) if each.storage in needed):
            if view.storage not in linear:
                return None
            b.origin = op.origin
            b.assign((view.storage.flat(view.dtype), term(units[view.storage]) * tangent))
    scaling = [op.with_nest(op.nest, op.writes) for op in b.ops]

    ready = max(at for at, op in enumerate(forward, 1) if not read.isdisjoint(op.writes))
    before = _with_counts_apart(forward[:ready], region)
    return dataclasses.replace(program, ops=(*before, *early, *forward[ready:], *scaling, *rest))


def _results(op: Op) -> Iterator[View]:
    yield from (each.out.view(op.nest.shape) for each in op.nest.statements)
    yield from filter(None, op.results)


def _with_counts_apart(ops: Sequence[Op], region: Region) -> Iterator[Op]:
    """Split the loops that sum a loss beside its number of targets, which the gradient needs."""
    later = set(region.steps)
    for op in ops:
        for sources, targets in op.flows():
            if not later.isdisjoint(sources):
                later.update(targets)
        free = [s for s in op.writes if s not in later]
        if op.form is Form.LOOP and not op.effect and 0 < len(free) < len(op.writes):
            bound = [s for s in op.writes if s in later]
            yield op.with_nest(op.nest.needed_for(free), free)
            yield op.with_nest(op.nest.needed_for(bound, free), bound)
        else:
            yield op


def _linear_results(ops: Sequence[Op], tangent: View) -> set[Storage] | None:
    """What is in proportion to the tangent. None unless the rest is known to be independent of it.

    None for float16 too, whose small gradients vanish without the scale that comes in the tangent.
    """
    linear = {tangent.storage}
    for op in ops:
        if op.effect or not op.kind.recomputable or op.body:
            return None
        for each in op.nest.statements:
            loads = [at for at, ref in enumerate(each.inputs) if ref.storage in linear]
            if loads and not (each.reduce in (None, "sum") and _is_linear(each.expr, loads)):
                return None
            linear.update([each.target] if loads else [])
        if op.form is not Form.LOOP and not linear.isdisjoint(op.reads):
            if not (op.form is Form.FILLS and op.kind.uses_cublas):
                return None
            *addend, left, right = (view.storage in linear for view in op.operands[:-1])
            if left == right or not all(addend):
                return None
            linear.update(op.writes)
        if any(view.storage in linear and not _is_roomy(view.dtype) for view in _results(op)):
            return None
    return linear


def _is_roomy(dtype: torch.dtype) -> bool:
    return dtype in (torch.bfloat16, torch.float32, torch.float64)


def _is_linear(expr: Expr, loads: Collection[int]) -> bool:
    """In the values that these of the statement's inputs have."""
    if expr.op in ("load", "literal"):
        return expr == _ZERO or (expr.op == "load" and expr.detail in loads)
    linear = [_is_linear(arg, loads) for arg in expr.args]
    free = [not _loads_any(arg, loads) for arg in expr.args]
    if expr.op in ("add", "sub", "neg") or (expr.op == "cast" and _is_roomy(expr.detail)):
        return all(linear)
    if expr.op == "where":
        return free[0] and linear[1] and linear[2]
    if expr.op == "mul" and free[0] and linear[1]:
        return True
    return expr.op in ("mul", "div", "exact_div") and linear[0] and free[1]


def _loads_any(expr: Expr, loads: Collection[int]) -> bool:
    if expr.op == "load":
        return expr.detail in loads
    return any(_loads_any(arg, loads) for arg in expr.args)
