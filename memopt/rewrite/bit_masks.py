"""Save one bit an element, where backward needs no more.

That is so for dropout's mask, and for a ReLU's result if backward only compares it with zero, as
before a pooling, a dropout or a concatenation.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..ir import Expr, Form, Nest, Op, Program, Ref, Statement, Storage, View
from ..ops.base.builder import Builder
from ..ops.base.merge import covers
from ..ops.bits import pack, unpack, worth_packing

_COMPARISONS = ("lt", "le", "gt", "ge")


class _Test(NamedTuple):
    expr: Expr  # of input 0
    dtype: torch.dtype


def save_comparisons_as_bits(program: Program) -> Program:
    """Compare in forward, wherever one comparison is all that backward does with a tensor."""
    uses: dict[Storage, set[_Test | None]] = defaultdict(set)
    for op in program.ops[program.boundary :]:
        for storage, test in _uses(op):
            uses[storage].add(test)
    for view in program.outputs:
        uses[view.storage].add(None)
    only = {storage: tests.pop() for storage, tests in uses.items() if len(tests) == 1}

    b, packed = Builder(program.device), dict[Storage, View]()
    b.name = "mask"
    for op in program.ops:
        b.origin, b.backward, b.checkpointed = op.origin, op.backward, op.checkpointed
        if op.form is not Form.LOOP:
            b.ops.append(op)
        elif op.backward:
            masks = {s: unpack(b, packed[s]) for s in op.reads if s in packed}
            statements = tuple(_reading(masks, each) for each in op.nest.statements)
            b.ops.append(op.with_nest(Nest(op.nest.shape, statements)) if masks else op)
        else:
            tests = {}
            for each in op.nest.statements:
                out, test = each.out, only.get(each.target)
                count = each.target.size // out.dtype.itemsize
                whole = all(out.strides) and covers(op.nest.shape, out)
                if test and test.dtype == out.dtype and whole and worth_packing(count):
                    mask = Ref(b.new((count,), torch.bool).storage, torch.bool, *out[2:])
                    tests[each.target] = Statement(mask, test.expr, (out,))
            nest = Nest(op.nest.shape, (*op.nest.statements, *tests.values()))
            b.ops.append(op.with_nest(nest) if tests else op)
            packed |= {storage: pack(b, each.target) for storage, each in tests.items()}
    return dataclasses.replace(program, ops=tuple(b.ops))


def _is_test(expr: Expr) -> bool:
    return expr.op in _COMPARISONS and [arg.op for arg in expr.args] == ["load", "literal"]


def _uses(op: Op) -> Iterator[tuple[Storage, _Test | None]]:
    """What it reads, each with the comparison that it goes into, if any."""

    def walk(expr: Expr, inputs: tuple[Ref, ...]) -> Iterator[tuple[Storage, _Test | None]]:
        load = expr.args[0] if _is_test(expr) else expr
        if load.op != "load":
            for arg in expr.args:
                yield from walk(arg, inputs)
        elif (ref := inputs[load.detail]).storage is not None:
            test = expr._replace(args=(load._replace(detail=0), *expr.args[1:]))
            yield ref.storage, None if load is expr else _Test(test, ref.dtype)

    if op.form is not Form.LOOP:
        yield from ((storage, None) for storage in op.reads)
        return
    for statement in op.nest.statements:
        yield from walk(statement.expr, statement.inputs)


def _reading(masks: dict[Storage, Storage], statement: Statement) -> Statement:
    """The statement with each tensor's mask in place of the comparison."""

    def rebuild(expr: Expr) -> Expr:
        if _is_test(expr) and statement.inputs[expr.args[0].detail].storage in masks:
            return expr.args[0]
        return expr._replace(args=tuple(map(rebuild, expr.args)))

    inputs = tuple(
        ref._replace(storage=masks[ref.storage], dtype=torch.bool) if ref.storage in masks else ref
        for ref in statement.inputs
    )
    return statement._replace(expr=rebuild(statement.expr), inputs=inputs)
