"""Follow the batch through a graph, to prove that samples are independent.

A storage's `step` is the distance in elements between neighbouring samples. From it, any view of
the storage can tell which of its dimensions holds the batch, even after merging it with others.
"""

from collections.abc import Mapping

from ...ir import Form, Op, Place, Places, Ref, Storage, View, hint, views_in
from ...ir.symbolic import require, split


def view_of(op: Op, operand: View | Ref) -> View:
    return operand.view(op.nest.shape) if isinstance(operand, Ref) else operand


def locate(view: View, step: int, batch: int) -> Place | None:
    """None unless one dimension runs over all samples, and nothing else moves between them."""
    holders = [
        dim
        for dim, (size, stride) in enumerate(zip(view.shape, view.strides))
        if hint(stride) > 0 and not step % stride and not size % (step // stride * batch)
    ]
    if len(holders) != 1:
        return None
    (dim,), period = holders, step * batch
    inner = step // view.strides[dim]
    others = [(n, s) for d, (n, s) in enumerate(zip(view.shape, view.strides)) if d != dim]
    reach = split(view.offset, period)[1] + (inner - 1) * view.strides[dim]
    reach += sum((size - 1) * abs(stride) for size, stride in others if stride % period)
    if hint(reach) >= hint(step):
        return None
    require(reach < step)
    return Place(dim, inner)


def places(op: Op, steps: Mapping[Storage, int], batch: int) -> Places | None:
    """Where the batch is in each operand that has it; None if the op may mix samples."""
    if op.effect or not op.kind.recomputable:
        return None
    if op.form is Form.LOOP:
        refs = (ref for each in op.nest.statements for ref in (*each.inputs, each.out))
        operands = [ref.view(op.nest.shape) for ref in refs if ref.storage in steps]
    else:
        operands = [v for v in views_in([op.args, op.kwargs, op.results]) if v.storage in steps]
    found = {view: locate(view, steps[view.storage], batch) for view in operands}
    if not operands or (first := found[operands[0]]) is None:
        return None
    result = op.kind.access(op, operands[0], first) or {}
    # A loop's operands all have the loop's dimensions.
    expected: Places = dict.fromkeys(found, first) if op.form is Form.LOOP else result
    agrees = all(place and expected.get(view) == place for view, place in found.items())
    return result if result and agrees else None
