"""Give attention on short sequences to our own kernels. Rules cannot: they do not know the card.

The kernels take any layout, so they also do without the copies on either side of them.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping

from ..ir import Op, Program, Storage, View, views
from ..ir.strides import is_dense
from ..ops import attention, short_attention
from ..ops.base.builder import Builder

_PACKED = 3  # queries, keys and values may be slices of one tensor, but of no larger one


def with_short_attention(program: Program) -> Program:
    """Which is the faster depends on the sizes, so symbolic ones stay with the library."""
    ops = () if program.symbolic else program.ops
    suited = [op for op in ops if short_attention.suits(op, bool(program.tangents))]
    if not suited:
        return program
    b, readers, replaced = Builder(program.device), _readers(program), dict[Op, list[Op]]()
    outputs = {view.storage for view in program.outputs}

    for forward in (op for op in suited if not attention.is_backward(op)):
        notes = forward.writes[1:]  # what the library leaves for its own backward
        backwards = dict.fromkeys(op for each in notes for op in readers[each])
        if outputs.isdisjoint(notes) and set(suited).issuperset(backwards):
            replaced[forward] = b.in_place_of(forward)
            log_sums = short_attention.emit_forward(b, forward, trains=bool(backwards))
            for op in backwards:
                replaced[op] = b.in_place_of(op)
                short_attention.emit_backward(b, op, *log_sums)
    return _without_copies(program.with_replaced(replaced))


def _readers(program: Program) -> Mapping[Storage, list[Op]]:
    readers = defaultdict(list)
    for op in program.ops:
        for storage in op.reads:
            readers[storage].append(op)
    return readers


def _without_copies(program: Program) -> Program:
    """Where only the kernels use one end of a copy, they use the other end instead."""
    readers, writers = _readers(program), {s: op for op in program.ops for s in op.writes}
    outputs, replaced = {view.storage for view in program.outputs}, dict[Op, list[Op]]()

    def redirect(copy: Op, old: View, new: View) -> bool:
        users = [op for op in (writers[old.storage], *readers[old.storage]) if op is not copy]
        whole = is_dense(old.shape, old.strides) and old.nbytes == old.storage.size
        if not (whole and all(map(short_attention.is_ours, users))):
            return False
        current = [replaced.get(op, [op])[0] for op in users]
        used = (view for op in current for view in op.operands if view.storage is old.storage)
        moved = {view: views.on_source(view, old, new) for view in used}
        if not all(map(short_attention.fits, moved.values())):
            return False
        for op, now in zip(users, current):
            replaced[op] = [now.with_views(lambda view: moved.get(view) or view)]
        return True

    for op in program.ops:
        if (ends := _copied(op)) is None:
            continue
        source, target = ends
        writer = writers.get(source.storage)
        # The caller may change an input or an output before backward.
        private = all(not (each.storage in outputs or each.storage.replaces) for each in ends)
        beside = writer and (writer.backward, writer.checkpointed) == (op.backward, op.checkpointed)
        needless = private and beside and source.storage.size <= _PACKED * target.nbytes
        if needless and (redirect(op, target, source) or redirect(op, source, target)):
            replaced[op] = []
    return program.with_replaced(replaced)


def _copied(op: Op) -> tuple[View, View] | None:
    """The source and the target, if it is a loop that only copies, perhaps in several steps."""
    steps = op.nest.statements
    if not steps or any(each.expr.op != "load" or each.reduce for each in steps):
        return None
    (source,), target = steps[0].inputs, steps[-1].out
    chained = all(after.inputs == (before.out,) for before, after in itertools.pairwise(steps))
    alike = all(each.out.dtype == source.dtype for each in steps)
    if not (chained and alike and source.storage and op.writes == (target.storage,)):
        return None
    return source.view(op.nest.shape), target.view(op.nest.shape)
