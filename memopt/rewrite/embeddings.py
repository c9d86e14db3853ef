"""Give large embeddings' gradients to our own kernel. Without Triton that would save nothing."""

from ..ir import Op, Program
from ..ops import embedding
from ..ops.base.builder import Builder


def with_embedding_kernels(program: Program) -> Program:
    b, replaced = Builder(program.device), dict[Op, list[Op]]()
    for op in program.ops[program.boundary :]:
        emitted = b.in_place_of(op)
        if embedding.emit_gradient(b, op):
            replaced[op] = emitted
    return program.with_replaced(replaced)
