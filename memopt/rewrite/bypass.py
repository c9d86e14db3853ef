"""Pass a returned feature's gradient straight on, instead of through autograd and back.

A language model returns its logits beside the loss. Handing their gradient over would store it
twice more, where it could be written once, over the logits themselves.
"""

import dataclasses
from collections.abc import Collection

from ..ir import Form, Op, Program
from ..ops.base.builder import Builder
from .fuse import fuse


def bypass(program: Program, features: Collection[int]) -> Program:
    if not features:
        return program
    tangents, b = dict(program.tangents), Builder(program.device)
    b.backward, b.name = True, "bypass"
    for op in program.ops[program.boundary :]:
        receiver = program.receivers[op.receiver] if op.form is Form.DELIVERS else None
        if receiver is None or receiver.is_input or receiver.position not in features:
            b.ops.append(_storing_all(op))
        else:
            b.origin = op.origin
            b.copy(op.args[0], tangents[receiver.position])
            tangents[receiver.position] = program.partial_tangents[receiver.position]
    backward = fuse(dataclasses.replace(program, ops=tuple(b.ops))).ops
    ops = program.ops[: program.boundary] + backward
    return dataclasses.replace(program, ops=ops, tangents=tangents)


def _storing_all(op: Op) -> Op:
    return op.with_nest(op.nest) if op.form is Form.LOOP else op
