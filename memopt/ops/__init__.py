"""One file for each family of operators, with its rules, its kinds and their run-time bodies.

A rule takes the builder, the fx node and the operator's arguments, with views for tensors. It emits
ops and returns the operator's results, or returns None to leave the call to ATen. An `OpKind` tells
the planner and the runtime all that they know of an op. `base/` has what the families build with.
"""

from . import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    batch_norm,
    concatenation,
    convolution,
    copies,
    cross_entropy,
    dropout,
    embedding,
    experts,
    group_norm,
    halves,
    layer_norm,
    matmul,
    max_pool,
    pooling,
    product_sums,
    quantised,
    reductions,
    routing,
    slice_sums,
    spans,
)
