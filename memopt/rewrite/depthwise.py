"""Give depthwise convolutions to our own kernels. Rules cannot: they do not know the card."""

from ..ir import Nest, Op, Program
from ..ops import depthwise
from ..ops.base.builder import Builder


def with_depthwise_kernels(program: Program) -> Program:
    """Which is the faster depends on the sizes, so symbolic ones stay with cuDNN."""
    if program.symbolic:
        return program
    b, replaced = Builder(program.device), dict[Op, list[Op]]()
    writers = {storage: op for op in program.ops for storage in op.writes}
    for op in program.ops:
        emitted = b.in_place_of(op)
        if not depthwise.emit(b, op):
            continue
        first, *rest = emitted
        if (writer := writers.get(first.reads[0])) and program.mutated.isdisjoint(writer.reads):
            first = _in_one_step(writer, first)
        replaced[op] = [first, *rest]
    return program.with_replaced(replaced).without_unused() if replaced else program


def _in_one_step(writer: Op, copy: Op) -> Op:
    """Weights that a loop casts or flips are put in the kernels' order as they are made."""
    if len(writer.nest.statements) != 1 or len(copy.nest.statements) != 1:
        return copy
    (made,), (copied,) = writer.nest.statements, copy.nest.statements
    alike = (writer.nest.shape, writer.backward) == (copy.nest.shape, copy.backward)
    if not alike or copied.inputs != (made.out,) or made.reduce or made.product:
        return copy
    return copy.with_nest(Nest(copy.nest.shape, (made._replace(out=copied.out),)))
