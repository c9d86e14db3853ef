"""Beside a loss, give out what the logits are made from, so that only a reader pays for them.

They stay an output as far as gradients go. Their place is taken by one number, spread out.
"""

import dataclasses

import torch

from .. import compat
from ..ir import Deferral, Form, Op, OpKind, Program, Storage, View, hint
from ..kernels import fingerprint
from ..ops.base.builder import Builder
from ..ops.base.terms import term
from .tile.rows import widened

_WORTH_DEFERRING = 4 << 20  # bytes
_SAVING = 1.25  # the output is at least so many times what is kept in its place
_WORTH_BORROWING = 64 << 20  # bytes
_FINGERPRINT = OpKind(Form.ALLOCATES, fingerprint.reference)


def defer_outputs(program: Program) -> Program:
    if not any(not view.shape for view in program.tangents.values()):
        return program  # without a loss, the outputs are what the caller came for
    for index, view in enumerate(program.outputs):
        if ops := _makers(program, view):
            program = _deferred(program, index, ops)
    return program


def _makers(program: Program, view: View) -> list[Op]:
    """A widening product, and any loops from there to this output. Empty if there is none."""
    storage = view.storage
    alone = sum(each.storage is storage for each in program.outputs) == 1
    if not alone or storage.nbytes < _WORTH_DEFERRING or view.nbytes != storage.size:
        return []
    ops = []
    for op in reversed(program.ops[: program.boundary]):
        if storage not in op.writes:
            continue
        if op.form is Form.LOOP:
            op = op.with_nest(op.nest.needed_for([storage]), [storage])
        ops.append(op)
        if widened(op):
            kept = sum(each.nbytes for each in op.reads if not _is_borrowed(program, each))
            pays = _SAVING * kept <= hint(view.nbytes)
            return ops[::-1] if pays and program.mutated.isdisjoint(op.reads) else []
        if op.form is not Form.LOOP or len(op.reads) != 1:
            break
        (storage,) = op.reads
    return []


def _is_borrowed(program: Program, storage: Storage) -> bool:
    """Whether it is a large frozen weight, which is not copied. Sharding may free any weight."""
    trained = (program.inputs[each.position] for each in program.receivers if each.is_input)
    frozen = storage in program.parameters and all(view.storage is not storage for view in trained)
    alone = not compat.callers.is_distributed()
    return frozen and alone and storage.nbytes >= _WORTH_BORROWING


def _deferred(program: Program, index: int, ops: list[Op]) -> Program:
    """The product's operands are copied, as an optimizer may have changed them by the time."""
    b, view = Builder(program.device), program.outputs[index]
    b.name, b.origin = "kept", ops[0].origin
    outputs, kept, fingerprints = list(program.outputs), {}, {}
    for each in dict.fromkeys(each.storage.flat(each.dtype) for each in ops[0].operands[:-1]):
        kept[each.storage] = len(outputs)
        if _is_borrowed(program, each.storage):
            fingerprints[each.storage] = len(outputs) + 1
            outputs += [each, b.call(_FINGERPRINT, (each,), b.new((), torch.int64))]
        else:
            outputs.append(b.copy(each, b.like(each)))
    b.assign((number := b.new((), view.dtype), term(0)))
    outputs[index] = dataclasses.replace(number, shape=view.shape, strides=(0,) * len(view.shape))
    forward, backward = program.ops[: program.boundary], program.ops[program.boundary :]
    return dataclasses.replace(
        program,
        ops=(*forward, *b.ops, *backward),
        outputs=tuple(outputs),
        deferred=(*program.deferred, Deferral(index, view, kept, fingerprints, tuple(ops))),
    ).without_unused()
