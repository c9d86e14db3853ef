"""Activations and their backward, with ATen's choices at the kinks."""

import math
from typing import Any

import torch

from ..ir import View
from .base.registry import Rounding, elementwise
from .base.terms import Term, apply, clamp, term, where

aten = torch.ops.aten
_TANH_SCALE, _TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715

elementwise(aten.relu)(lambda x: clamp(x, 0, None))
elementwise(aten.threshold, rounding={"cuda": Rounding((1,))})(
    lambda x, threshold, value: where(term(x) <= threshold, value, x)
)
elementwise(aten.threshold_backward, rounding={"cuda": Rounding((2,))})(
    lambda g, x, threshold: where(term(x) <= threshold, 0, g)
)
elementwise(aten.hardtanh)(lambda x, low=-1, high=1: clamp(x, low, high))
elementwise(aten.hardsigmoid)(lambda x: clamp(term(x) + 3, 0, 6) * (1 / 6))
elementwise(aten.hardswish)(lambda x: term(x) * clamp(term(x) + 3, 0, 6) * (1 / 6))
elementwise(aten.silu)(lambda x: term(x) * apply("sigmoid", x))
elementwise(aten.mish)(lambda x: term(x) * apply("tanh", _softplus(term(x))))
elementwise(aten.leaky_relu)(lambda x, slope=0.01: where(term(x) > 0, x, term(x) * slope))
elementwise(aten.sigmoid_backward)(lambda g, y: term(g) * (1 - term(y)) * y)
elementwise(aten.tanh_backward)(lambda g, y: term(g) * (1 - term(y) * y))


def _softplus(x: Term) -> Term:
    return apply("log1p", apply("exp", x))


@elementwise(aten.hardtanh_backward)
def hardtanh_backward(g: View, x: View, low: float, high: float) -> Term:
    return where((term(x) <= low) | (term(x) >= high), 0, g)


@elementwise(aten.hardsigmoid_backward)
def hardsigmoid_backward(g: View, x: View) -> Term:
    return where((term(x) > -3) & (term(x) < 3), term(g) * (1 / 6), 0)


@elementwise(aten.hardswish_backward)
def hardswish_backward(g: View, x: View) -> Term:
    return where(term(x) <= -3, 0, where(term(x) < 3, term(g) * (term(x) * (1 / 3) + 0.5), g))


@elementwise(aten.leaky_relu_backward)
def leaky_relu_backward(g: View, x: View, slope: float, is_result: bool) -> Term:
    return where(term(x) > 0, g, term(g) * slope)


@elementwise(aten.silu_backward)
def silu_backward(g: View, x: View) -> Term:
    s = apply("sigmoid", x)
    return term(g) * s * (1 + term(x) * (1 - s))


@elementwise(aten.mish_backward)
def mish_backward(g: View, x: View) -> Term:
    t = apply("tanh", _softplus(term(x)))
    return term(g) * (t + term(x) * apply("sigmoid", x) * (1 - t * t))


@elementwise(aten.softplus)
def softplus(x: View, beta: float = 1, threshold: float = 20) -> Term:
    z = term(x) * beta
    return where(z > threshold, x, _softplus(z) / beta)


@elementwise(aten.softplus_backward)
def softplus_backward(g: View, x: View, beta: float, threshold: float) -> Term:
    z = term(x) * beta
    return where(z > threshold, g, term(g) * apply("sigmoid", z))


@elementwise(aten.elu)
def elu(x: View, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Term:
    negative = apply("expm1", term(x) * input_scale) * (alpha * scale)
    return where(term(x) > 0, term(x) * scale, negative)


@elementwise(aten.elu_backward)
def elu_backward(
    g: View, alpha: Any, scale: Any, input_scale: Any, is_result: bool, x: View
) -> Term:
    top = alpha * scale
    slope = term(x) + top if is_result else apply("exp", term(x) * input_scale) * top
    return where(term(x) <= 0, term(g) * input_scale * slope, term(g) * scale)


def _gelu_tanh(x: Term) -> Term:
    return apply("tanh", _TANH_SCALE * (x + _TANH_CUBIC * x * x * x))


@elementwise(aten.gelu)
def gelu(view: View, approximate: str = "none") -> Term:
    x = term(view)
    return 0.5 * x * (1 + _gelu_tanh(x)) if approximate == "tanh" else x * apply("normal_cdf", x)


@elementwise(aten.gelu_backward)
def gelu_backward(g: View, view: View, approximate: str = "none") -> Term:
    x = term(view)
    if approximate == "tanh":
        t = _gelu_tanh(x)
        inner_slope = _TANH_SCALE * (1 + 3 * _TANH_CUBIC * x * x)
        return term(g) * (0.5 * (1 + t) + 0.5 * x * (1 - t * t) * inner_slope)
    density = apply("exp", -0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
    return term(g) * (apply("normal_cdf", x) + x * density)
