"""Feed cuBLAS well: aligned rows, without which it takes far slower kernels, and the bias."""

from typing import Any

import torch
from torch import fx

from ... import compat
from ... import strides as layouts
from ...ir import View
from .. import library, views
from ..builder import Builder
from .registry import rule

aten = torch.ops.aten
_ALIGNMENT = 8  # elements of 16 bits
_WORTH_PADDING = 1 << 31  # multiplications


def _round_up(size: int) -> int:
    return size + -size % (8 * _ALIGNMENT) if size % _ALIGNMENT else size


def _with_aligned_rows(b: Builder, shape: tuple[int, ...], dtype: torch.dtype) -> View:
    return views.narrow(b.new((shape[0], _round_up(shape[1])), dtype), 1, 0, shape[1])


def _aligned(b: Builder, x: View) -> View:
    if x.strides[1] != 1:
        return views.permute(_aligned(b, views.permute(x, 1, 0)), 1, 0) if x.strides[0] == 1 else x
    if not x.strides[0] % _ALIGNMENT:
        return x
    if ("aligned", (x, b.backward)) not in b.facts:
        b.facts["aligned", (x, b.backward)] = b.copy(x, _with_aligned_rows(b, x.shape, x.dtype))
    return b.facts["aligned", (x, b.backward)]


def _widens(a: torch.Tensor) -> bool:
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
    elif k < a.shape[1] and _widens(a):
        # Summed in float32: beside a rounded bulk, the remainder would be rounded away every time.
        total = torch.mm(a[:, :k], b[:k], out_dtype=torch.float32)
        total.addmm_(a[:, k:].float(), b[k:].float())
        out.copy_(total.add_(bias[0]) if bias else total)
    else:
        multiply: Any = torch.addmm if bias else torch.mm
        multiply(*bias, a, b, out=out)


@rule(aten.mm.default, aten.addmm.default)
def matmul(b: Builder, node: fx.Node, *operands: View, **scales: Any) -> View | None:
    *bias, left, right = operands
    (m, k), n = left.shape, right.shape[1]
    if b.device.type != "cuda" or left.dtype.itemsize != 2 or not b.can_fuse(*operands):
        return None
    if scales or any(each.shape != (n,) for each in bias) or m * k * n < _WORTH_PADDING:
        return None
    if not any(size % _ALIGNMENT for size in (n, max(left.strides), max(right.strides))):
        return None
    out = _with_aligned_rows(b, (m, n), left.dtype)
    args = (*bias, _aligned(b, left), _aligned(b, right))
    scratch = 4 * m * n if k % _ALIGNMENT else 0
    return b.fill(product_in_parts, args, out, flops=2 * m * k * n, scratch=scratch)


@rule(aten.mm.default)
def plain_product(b: Builder, node: fx.Node, left: View, right: View) -> View:
    out = library.call(b, node, (left, right), {})
    b.facts["product", out.storage] = (out, b.ops[-1])
    return out


@rule(aten.bmm.default)
def shared_weights(b: Builder, node: fx.Node, left: View, right: View) -> View | None:
    """`matmul` expands the weights when its input's leading dimensions are transposed."""
    order = [0, 1, 2] if left.strides[0] >= left.strides[1] else [1, 0, 2]
    rows = views.reshaped(views.permute(left, *order), (-1, left.shape[2])) if left.numel else None
    if right.strides[0] or rows is None or not b.can_fuse(left, right):
        return None
    shape = (*left.shape[:2], right.shape[2])
    out = b.new((rows.shape[0], shape[2]), left.dtype)
    flops = 2 * out.numel * left.shape[2]
    b.fill(torch.mm, (rows, views.permute(right, 1, 2)), out, flops=flops, name="mm")
    b.facts["product", out.storage] = (out, b.ops[-1])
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
    out, op = b.facts.get(("product", x.storage), (None, None))
    if out is None or not (out.shape[1:] == x.shape[-1:] == bias.shape and x.dtype == bias.dtype):
        return None
    if x.numel != out.numel or x.strides[-1] != 1 or not layouts.is_dense(x.shape, x.strides):
        return None
    source = node.all_input_nodes[0]
    while len(source.users) == 1 and compat.operators.is_view(source.target):
        source = source.all_input_nodes[0]
    if len(source.users) > 1:
        return None
    total = b.fill(torch.addmm, (bias, *op.args), b.like(out), flops=op.flops, name="addmm")
    return views.restride(total, x.shape, x.strides)
