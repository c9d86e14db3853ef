"""Matrix products. They stay with cuBLAS, which gets aligned rows and adds the bias."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from .. import compat
from ..ir import Form, Measured, Op, OpKind, Place, Places, View, hint, views
from ..ir import strides as layouts
from .base import library
from .base.builder import Builder, Stage
from .base.kinds import leading
from .base.library import describe
from .base.registry import rule

aten = torch.ops.aten
_ALIGNMENT = 8  # elements of 16 bits
_WORTH_PADDING = 1 << 31  # multiplications
_DWARFS_CUBLAS = 128 << 20  # bytes in one tensor; its workspaces take 65 MiB on an H100
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)


def _flops(op: Op) -> int:
    *_, left, _, out = op.operands
    return 2 * math.prod(out.shape) * left.shape[-1]


def _copied_operands(op: Op, measured: Measured) -> int:
    matrices = (view for view in op.operands[:-1] if len(view.shape) > 1)
    return sum(view.nbytes for view in matrices if 1 not in view.strides[-2:])


def _access(op: Op, operand: View, place: Place) -> Places | None:
    *bias, left, right, out = op.operands
    by_rows = operand in (left, out) and place.dim == 0
    if by_rows and left != right and all(len(b.shape) < 2 for b in bias):
        return {left: place, out: place}
    if (operand, place.dim) in ((left, 1), (right, 0)) and left != right and not bias:
        return {left: Place(1, place.inner), right: Place(0, place.inner), out: None}
    return None


def _product(name: str, **fields: Any) -> OpKind:
    """Of ATen's `out=` variants only these are real. Others allocate a result and then copy it."""
    fields |= {"flops": _flops, "workspace": _copied_operands}
    kind = OpKind(Form.FILLS, getattr(torch, name), graph_safe=True, uses_cublas=True, **fields)
    describe(name, kind, accepts=lambda node, view, traced: 1 in view.strides[-2:])
    return kind


MM, _ADDMM = _product("mm", access=_access), _product("addmm", access=_access)
_product("bmm", access=leading(2))
_product("baddbmm")
describe(".*(addbmm|mv|._mm|linalg).*", dataclasses.replace(library.ATEN, uses_cublas=True))


def affords_cublas(nodes: Sequence[fx.Node]) -> bool:
    """Whether a graph pays for cuBLAS's workspaces anyway, or is large enough to bear them."""
    values = (node.meta.get("val") for node in nodes)
    return any(node.target in _PRODUCTS for node in nodes) or any(
        isinstance(value, torch.Tensor)
        and compat.symbolic.example(value.numel()) * value.itemsize >= _DWARFS_CUBLAS
        for value in values
    )


class _Aligned(NamedTuple):
    """Of a matrix and a phase: its copy with aligned rows."""

    view: View


class Product(NamedTuple):
    """Of a storage that holds `scale * left @ right`."""

    left: View
    right: View
    out: View
    stage: Stage
    position: int  # among the ops
    scale: float = 1.0


class Scaled(NamedTuple):
    """Of a storage that is another, with the same strides, times a number."""

    source: View
    scale: float


def _scaled_product(left: torch.Tensor, right: torch.Tensor, *, alpha: float, out: Any) -> None:
    out.addmm_(left, right, beta=0, alpha=alpha)


_SCALED = dataclasses.replace(MM, run=_scaled_product)


def multiply(b: Builder, left: View, right: View, out: View, scale: float = 1.0) -> View:
    if scale == 1:
        b.call(MM, (left, right), out, name="mm")
    else:
        b.call(_SCALED, (left, right), out, name="mm", kwargs={"alpha": scale})
    b.note(out.storage, Product(left, right, out, b.stage, len(b.ops), scale))
    return out


def has_one_reader(b: Builder, node: Any) -> bool:
    """Whether that is so of this node, and of all that it is a view of."""
    while len(node.users) == 1:
        source = b.values[node.all_input_nodes[0]] if node.all_input_nodes else None
        if not isinstance(source, View) or source.storage is not b.values[node].storage:
            return True
        node = node.all_input_nodes[0]
    return False


def _round_up(size: int) -> int:
    return size + -size % (8 * _ALIGNMENT) if size % _ALIGNMENT else size


def _with_aligned_rows(b: Builder, shape: tuple[int, ...], dtype: torch.dtype) -> View:
    return views.narrow(b.new((shape[0], _round_up(shape[1])), dtype), 1, 0, shape[1])


def _aligned(b: Builder, x: View) -> View:
    if x.strides[1] != 1:
        return views.permute(_aligned(b, views.permute(x, 1, 0)), 1, 0) if x.strides[0] == 1 else x
    if not x.strides[0] % _ALIGNMENT:
        return x
    if (made := b.fact(_Aligned, (x, b.backward))) is None:
        b.note(
            (x, b.backward), made := _Aligned(b.copy(x, _with_aligned_rows(b, x.shape, x.dtype)))
        )
    return made.view


def widens(a: torch.Tensor | View) -> bool:
    """Whether `mm` gives a float32 result for such operands."""
    in_half = a.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation
    return not in_half and torch.cuda.get_device_capability(a.device) >= (8, 0)


def product_in_parts(*operands: torch.Tensor, out: torch.Tensor) -> None:
    """`mm`, or with a bias first `addmm`, as an aligned bulk and a thin remainder."""
    *bias, a, b = operands
    m, k, n = (size - size % _ALIGNMENT or size for size in (*a.shape, b.shape[1]))
    if n < b.shape[1]:
        for part in (slice(n), slice(n, None)):
            product_in_parts(*(each[part] for each in bias), a, b[:, part], out=out[:, part])
    elif m < a.shape[0] and a.stride(0) == 1:
        for part in (slice(m), slice(m, None)):
            product_in_parts(*bias, a[part], b, out=out[part])
    elif k < a.shape[1] and widens(a):
        # Summed in float32: beside a rounded bulk, the remainder would be rounded away every time.
        total = torch.mm(a[:, :k], b[:k], out_dtype=torch.float32)
        total.addmm_(a[:, k:].float(), b[k:].float())
        out.copy_(total.add_(bias[0]) if bias else total)
    else:
        product: Any = torch.addmm if bias else torch.mm
        product(*bias, a, b, out=out)


def _float32_total(op: Op) -> int:
    *_, left, _, out = op.operands
    return 4 * out.numel if left.shape[1] % _ALIGNMENT else 0


_IN_PARTS = dataclasses.replace(MM, run=product_in_parts, scratch=_float32_total)


@rule(aten.mm.default, aten.addmm.default)
def matmul(b: Builder, node: fx.Node, *operands: View, **scales: Any) -> View | None:
    """Without aligned rows cuBLAS takes far slower kernels."""
    *bias, left, right = operands
    (m, k), n = left.shape, right.shape[1]
    if b.device.type != "cuda" or left.dtype.itemsize != 2 or not b.can_fuse(*operands):
        return None
    if scales or any(each.shape != (n,) for each in bias) or hint(m * k * n) < _WORTH_PADDING:
        return None
    if not any(
        size % _ALIGNMENT for size in (n, *(max(x.strides, key=hint) for x in (left, right)))
    ):
        return None
    out = _with_aligned_rows(b, (m, n), left.dtype)
    args = (*bias, _aligned(b, left), _aligned(b, right))
    return b.call(_IN_PARTS, args, out)


@rule(aten.mm.default)
def plain_product(b: Builder, node: fx.Node, left: View, right: View) -> View:
    out = library.call(b, node)
    operands, scale = b.ops.pop().operands[:2], 1.0
    for at, operand in enumerate(operands):
        if scaled := b.fact(Scaled, operand.storage):
            operands[at] = views.restride(
                scaled.source, operand.shape, operand.strides, operand.offset
            )
            scale *= scaled.scale
    return multiply(b, operands[0], operands[1], out, scale)


@rule(aten.bmm.default)
def shared_weights(b: Builder, node: fx.Node, left: View, right: View) -> View | None:
    """`matmul` expands the weights when its input's leading dimensions are transposed."""
    order = [0, 1, 2] if hint(left.strides[0]) >= hint(left.strides[1]) else [1, 0, 2]
    rows = views.reshaped(views.permute(left, *order), (-1, left.shape[2])) if left.numel else None
    if right.strides[0] or rows is None or not b.can_fuse(left, right):
        return None
    shape = (*left.shape[:2], right.shape[2])
    out = b.new((rows.shape[0], shape[2]), left.dtype)
    multiply(b, rows, views.permute(right, 1, 2), out)
    return views.restride(out, shape, layouts.dense(shape, order))


@rule(aten.add.Tensor, first=True)
def add_bias(b: Builder, node: fx.Node, x: Any, bias: Any, alpha: Any = 1) -> View | None:
    """`linear` adds its bias separately when its input is not contiguous."""
    if (
        not (isinstance(x, View) and isinstance(bias, View))
        or alpha != 1
        or not b.can_fuse(x, bias)
    ):
        return None
    if (product := b.fact(Product, x.storage)) is None or product.scale != 1:
        return None
    left, right, out = product[:3]
    if not (out.shape[1:] == x.shape[-1:] == bias.shape and x.dtype == bias.dtype):
        return None
    if x.numel != out.numel or x.strides[-1] != 1 or not layouts.is_dense(x.shape, x.strides):
        return None
    if not has_one_reader(b, node.all_input_nodes[0]):
        return None
    total = b.call(_ADDMM, (bias, left, right), b.like(out), name="addmm")
    return views.restride(total, x.shape, x.strides)
