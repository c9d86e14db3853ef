"""Independent loops with one source, as one op and one launch."""

import weakref
from collections.abc import Hashable, Sequence

from ..ir import Form, Op, OpKind, View
from ..kernels import loop_batch

_families = weakref.WeakKeyDictionary[Op, Hashable | None]()


def family(op: Op) -> Hashable | None:
    """What the loops of a batch have in common. None if this one cannot be in any."""
    if op not in _families:
        plain = op.at_hints() is op and not (op.effect or op.nest.products)
        _families[op] = loop_batch.family(op.kind.run(op)[0].launch()) if plain else None
    return _families[op]


def _kernel(op: Op) -> tuple[loop_batch.LoopBatch, list[View]]:
    loops, operands = zip(*(each.kind.run(each) for each in op.members))
    views = [view for each in loop_batch.padded(operands) for view in each]
    return loop_batch.LoopBatch(loops), views


_BATCH = OpKind(Form.KERNEL, _kernel, graph_safe=True, in_triton=lambda op: True)


def batch(loops: Sequence[Op]) -> Op:
    """They are of one family, run in Triton, and read none of each other's results."""
    operands = {v.storage: v.storage.flat(v.dtype) for op in loops for v in op.kind.run(op)[1]}
    reads = tuple(dict.fromkeys(storage for op in loops for storage in op.reads))
    writes = tuple(storage for op in loops for storage in op.writes)
    first = loops[0]
    return Op(
        first.name,
        _BATCH,
        reads,
        writes,
        first.origin,
        first.backward,
        args=tuple(operands[storage] for storage in reads if storage in operands),
        results=tuple(operands[storage] for storage in writes),
        members=tuple(loops),
    )
