"""Cut backward down to the outputs that get gradients."""

import dataclasses
from collections.abc import Collection

import torch

from ..ir import Expr, Form, Nest, Op, Pattern, Program, Statement, Storage
from ..ops.housekeeping import ZEROS
from .bypass import bypass


def for_tangents(program: Program, pattern: Pattern) -> Program:
    """The program when only these outputs get gradients. Forward is left as it is.

    An absent gradient is never filled with zeros and pushed through: that would waste memory, and
    make NaN wherever a slope is infinite.
    """
    program, present = bypass(program, pattern.bypassed), pattern.present
    absent = {s for s, outputs in program.reach().items() if outputs.isdisjoint(present)}
    ops, zeroed = list(program.ops[: program.boundary]), set()
    for op in program.ops[program.boundary :]:
        if op.form is Form.LOOP and absent.intersection([*op.reads, *op.writes]):
            kept = [_without(s, absent) for s in op.nest.statements if s.target not in absent]
            if kept:
                ops.append(op.with_nest(Nest(op.nest.shape, tuple(kept)), op.writes))
        elif op.form is Form.DELIVERS:
            if op.reads[0] not in absent:
                ops.append(dataclasses.replace(op, writes=tuple(set(op.writes) - absent)))
        elif not absent.intersection(op.writes):
            for storage in op.reads:
                if storage in absent and storage not in zeroed:  # say, one part of a `cat`
                    zeroed.add(storage)
                    ops.append(_zeros(storage, op))
            ops.append(op)
    tangents = {output: view for output, view in program.tangents.items() if output in present}
    return dataclasses.replace(program, ops=tuple(ops), tangents=tangents)


def _without(statement: Statement, absent: Collection[Storage]) -> Statement:
    """The statement with zero for each absent input, which happens where gradients are summed."""
    kept = [ref for ref in statement.inputs if ref.storage not in absent]

    def rebuild(expr: Expr) -> Expr:
        if expr.op != "load":
            return expr._replace(args=tuple(map(rebuild, expr.args)))
        ref = statement.inputs[expr.detail]
        return Expr("load", (), kept.index(ref)) if ref in kept else Expr("literal", (), 0.0)

    return statement._replace(expr=rebuild(statement.expr), inputs=tuple(kept))


def _zeros(storage: Storage, user: Op) -> Op:
    return Op(
        "zeros", ZEROS, (), (storage,), user.origin, True, results=(storage.flat(torch.uint8),)
    )
