"""Never save a dequantised weight, whatever the budget: that would undo its quantisation."""

from dataclasses import replace

from ..ir import Program, Storage

_REGION = 1 << 30  # apart from the numbers of the user's own


def checkpoint_dequantising(program: Program) -> Program:
    """Put what is made from packed weights alone, and its readers, in a `checkpoint` region."""
    narrow = (v for v in program.inputs if v.dtype.itemsize == 1 or not v.dtype.is_floating_point)
    if not (packed := {view.storage for view in narrow} & program.parameters):
        return program
    steady, unpacked, ops = set(program.parameters), set[Storage](), list(program.ops)
    for position, op in enumerate(ops[: program.boundary]):
        if steady.issuperset(op.reads):
            steady.update(op.writes)
            if any(storage in packed or storage in unpacked for storage in op.reads):
                unpacked.update(op.writes)
        if not op.checkpointed and not unpacked.isdisjoint((*op.reads, *op.writes)):
            ops[position] = replace(op, checkpointed=_REGION)
    return replace(program, ops=tuple(ops))
