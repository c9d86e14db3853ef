"""cuBLAS scales a product, and adds it to another, for almost nothing.

That spares the passes over memory round a low-rank adapter, and those that sum the gradients of an
input which several layers read.
"""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import fx

from .. import compat
from ..ir import Op, Place, Places, View, hint, views
from ..ir import strides as layouts
from .base.builder import Builder
from .base.registry import rule
from .base.terms import term, varying
from .matmul import MM, Product, Scaled, has_one_reader, multiply

aten = torch.ops.aten
_NEAR = 8  # ops: a product is put off no further, since its operands have to wait with it
_LARGEST_SCALE = 1e4


class _Sum(NamedTuple):
    """Of a storage that holds a sum of products."""

    out: View


def _add_product(addend: Any, left: Any, right: Any, *, alpha: float, out: Any) -> None:
    if out.data_ptr() != addend.data_ptr():
        out.copy_(addend)
    out.addmm_(left, right, alpha=alpha)


def _by_rows(op: Op, operand: View, place: Place) -> Places | None:
    addend, left, right, out = op.operands
    rows = (addend, left, out)
    return None if place.dim or operand not in rows or right in rows else dict.fromkeys(rows, place)


_ADD_PRODUCT = dataclasses.replace(MM, run=_add_product, access=_by_rows)


def _is_whole(view: View) -> bool:
    return view.nbytes == view.storage.size and layouts.is_dense(view.shape, view.strides)


def _product_in(b: Builder, node: Any, view: View) -> Product | None:
    """The product that this is all of, if nothing else reads it."""
    product = b.fact(Product, view.storage)
    ours = product and product.stage == b.stage and _is_whole(view) and has_one_reader(b, node)
    return product if ours else None


def _feeds_only_products(node: fx.Node) -> bool:
    return all(
        _feeds_only_products(user) if compat.operators.is_view(user.target) else _is_mm(user)
        for user in node.users
    )


def _is_mm(node: fx.Node) -> bool:
    return node.target is aten.mm.default


def _is_moderate(scale: Any) -> bool:
    """cuBLAS takes no scale that overflows. Given one that rounds to 0, it would lose NaNs."""
    return type(scale) in (int, float) and 1 / _LARGEST_SCALE <= abs(scale) <= _LARGEST_SCALE


@rule(aten.mul.Tensor, aten.mul.Scalar, first=True)
def scaled(b: Builder, node: fx.Node, x: Any, scale: Any) -> View | None:
    if not (isinstance(x, View) and _is_moderate(scale)):
        return None
    if not b.can_fuse(x) or x.dtype != b.traced(node).dtype:
        return None
    if (product := _product_in(b, node.args[0], x)) and _is_moderate(product.scale * scale):
        out = multiply(b, product.left, product.right, b.like(product.out), product.scale * scale)
        return views.restride(out, x.shape, x.strides)
    if not (b.backward and _is_whole(x) and _feeds_only_products(node)):
        return None
    out = b.new(x.shape, x.dtype, x.strides)
    b.assign((out, term(x) * varying(scale)))  # left out later, unless a product needs a copy
    b.note(out.storage, Scaled(x, scale))
    return out


@rule(aten.add.Tensor, first=True)
def sum_of_products(b: Builder, node: fx.Node, x: Any, y: Any, alpha: Any = 1) -> View | None:
    if not (isinstance(x, View) and isinstance(y, View)) or alpha != 1 or not b.can_fuse(x, y):
        return None
    alike = (x.shape, x.dtype) == (y.shape, y.dtype) and x.storage is not y.storage
    if not (alike and layouts.same_layout(x.shape, x.strides, y.strides)):
        return None
    products = [_product_in(b, *pair) for pair in zip(node.args, (x, y))]
    choices = []
    for product, other, addend, source in zip(products, products[::-1], (y, x), node.args[1::-1]):
        if not product or product.left.strides[1] != 1 or len(b.ops) - product.position > _NEAR:
            continue  # one that sums over the rows is left free to be tiled
        if addend.storage in (product.left.storage, product.right.storage):
            continue  # the sum would overwrite what the product is still reading
        summed = b.fact(_Sum, addend.storage) and _is_whole(addend) and has_one_reader(b, source)
        if other or summed:
            choices.append((product, addend))
    if not choices:
        return None
    # The longer product hides the reading of the addend.
    product, addend = max(choices, key=lambda c: (hint(c[0].left.shape[1]), c[0].position))
    out = b.like(product.out)
    args = views.restride(addend, out.shape, out.strides), product.left, product.right
    reuses = ((out.storage, addend.storage),)
    b.call(_ADD_PRODUCT, args, out, name="addmm", kwargs={"alpha": product.scale}, reuses=reuses)
    b.note(out.storage, _Sum(out))
    return views.restride(out, x.shape, x.strides)
