"""Arithmetic, comparisons and selection."""

from typing import Any

import torch

from ..ir import View
from .base.registry import Rounding, elementwise
from .base.terms import Term, apply, clamp, raw, rounded, term, varying, where

aten = torch.ops.aten


def _operand(value: Any) -> Term:
    """Factors such as keep rates and pool areas differ by layer; compile one kernel for all."""
    return term(value) if isinstance(value, View | Term) else varying(value)


def _scaled(value: Any, factor: Any) -> Term:
    return _operand(value) if factor == 1 else _operand(value) * varying(factor)


def as_dtype_of(view: View, value: Any) -> Term:
    """ATen rounds a number to the tensor's dtype before comparing them."""
    return rounded(term(value), view.dtype) if view.dtype.is_floating_point else term(value)


_UNARY = "abs cos erf exp expm1 log log1p neg rsqrt sigmoid sin sqrt tanh"
for _name in _UNARY.split():
    elementwise(getattr(aten, _name).default)(lambda x, op=_name: apply(op, x))
for _name in ("maximum", "minimum"):
    elementwise(getattr(aten, _name).default)(lambda a, b, op=_name: apply(op, a, b))

_SUM = {"cpu": Rounding(numbers=(0, 1, 2, "alpha"))}
_PRODUCT = {"cpu": Rounding(numbers=(0,), except_tensors=(1,))}
elementwise(aten.add, rounding=_SUM)(lambda a, b, alpha=1: _operand(a) + _scaled(b, alpha))
elementwise(aten.sub, rounding=_SUM)(lambda a, b, alpha=1: _operand(a) - _scaled(b, alpha))
elementwise(aten.rsub, rounding=_SUM)(lambda a, b, alpha=1: _operand(b) - _scaled(a, alpha))
elementwise(aten.mul, rounding=_PRODUCT)(lambda a, b: _operand(a) * _operand(b))
elementwise(aten.reciprocal)(lambda x: 1 / term(x))
elementwise(aten.addcmul)(lambda x, a, b, value=1: term(x) + _scaled(a, value) * b)
elementwise(aten.where.self)(lambda condition, a, b: where(raw(condition), a, b))
elementwise(aten.masked_fill)(lambda x, mask, value: where(raw(mask), value, x))
elementwise(aten.clamp)(lambda x, min=None, max=None: clamp(x, min, max))
elementwise(aten.clamp_min)(lambda x, min: clamp(x, min, None))
elementwise(aten.clamp_max)(lambda x, max: clamp(x, None, max))


@elementwise(aten.div.Tensor, aten.div.Scalar, rounding=_PRODUCT | {"cuda": Rounding((0,))})
def divide(a: Any, b: Any) -> Term:
    """Rounded as ATen does, since `floor` would show it: CUDA uses a number's reciprocal."""
    if isinstance(b, int | float) and b and isinstance(a, View) and a.device.type == "cuda":
        return _operand(a) * varying(1 / b)
    return apply("exact_div", _operand(a), _operand(b))


@elementwise(aten.pow.Tensor_Scalar)
def power(base: View, exponent: Any) -> Term | None:
    x = term(base)
    powers = {1: x, 2: x * x, 3: x * x * x, -1: 1 / x, -2: 1 / (x * x)}
    return (powers | {0.5: apply("sqrt", x), -0.5: apply("rsqrt", x)}).get(exponent)


for _name in ("lt", "le", "gt", "ge", "eq", "ne"):

    @elementwise(getattr(aten, _name).Scalar, getattr(aten, _name).Tensor, logical=True)
    def compare(a: View, b: Any, op: str = _name) -> Term | None:
        if not isinstance(b, View):
            return apply(op, a, as_dtype_of(a, b))
        return apply(op, a, b) if a.dtype == b.dtype else None


def _truth(view: View) -> Term:
    return rounded(raw(view), torch.bool)


elementwise(aten.logical_not, logical=True)(lambda x: apply("not", _truth(x)))
elementwise(aten.logical_and, logical=True)(lambda a, b: _truth(a) & _truth(b))
elementwise(aten.logical_or, logical=True)(lambda a, b: _truth(a) | _truth(b))
