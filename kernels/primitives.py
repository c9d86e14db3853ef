"""The elementwise primitives of a fused loop, each in Triton and in PyTorch.

Floats are computed in float32 (or, in the PyTorch body, float64 if an operand is).
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Primitive(NamedTuple):
    triton: str
    reference: Callable[..., Any]
    interpreted: str | None = None  # Triton's interpreter has no libdevice


def _infix(symbol: str, reference: Callable[..., Any]) -> Primitive:
    return Primitive(f"{{0}} {symbol} {{1}}", reference)


# log2 of the normal distribution's tail, fitted so that the tail is within 6e-8 everywhere.
_TAIL = -1.0, -1.15110636, -0.459194094, -0.0525492281, 7.15320837e-3, -2.14502579e-4
_TAIL_END = -1.50840569e-4, 3.13345736e-5, -2.11782776e-6


def _normal_cdf() -> Primitive:
    """Half the instructions of `erf`, and no branch: a tile of those takes minutes to compile."""
    *lower, exponent = map(repr, _TAIL + _TAIL_END)
    for coefficient in reversed(lower):
        exponent = f"({exponent}) * tl.abs({{0}}) + {coefficient}"
    source = f"tl.where({{0}} < 0, tl.exp2({exponent}), 1.0 - tl.exp2({exponent}))"
    return Primitive(source, lambda x: (x * math.sqrt(0.5)).erf_().add_(1).mul_(0.5))


PRIMITIVES = {
    "add": _infix("+", operator.add),
    "sub": _infix("-", operator.sub),
    "mul": _infix("*", operator.mul),
    "div": _infix("/", operator.truediv),
    "exact_div": Primitive("tl.div_rn({0}, {1})", operator.truediv),
    "lt": _infix("<", operator.lt),
    "le": _infix("<=", operator.le),
    "gt": _infix(">", operator.gt),
    "ge": _infix(">=", operator.ge),
    "eq": _infix("==", operator.eq),
    "ne": _infix("!=", operator.ne),
    "and": _infix("&", operator.and_),
    "or": _infix("|", operator.or_),
    "not": Primitive("{0} == 0", torch.logical_not),
    "neg": Primitive("{0} * -1.0", operator.neg),
    "abs": Primitive("tl.abs({0})", torch.abs),
    "maximum": Primitive("tl.maximum({0}, {1}, tl.PropagateNan.ALL)", torch.maximum),
    "minimum": Primitive("tl.minimum({0}, {1}, tl.PropagateNan.ALL)", torch.minimum),
    "where": Primitive("tl.where({0}, {1}, {2})", torch.where),
    "exp": Primitive("tl.exp({0})", torch.exp),
    "log": Primitive("tl.log({0})", torch.log),
    "sqrt": Primitive("tl.sqrt_rn({0})", torch.sqrt),
    "rsqrt": Primitive("tl.rsqrt({0})", torch.rsqrt),
    "normal_cdf": _normal_cdf(),
    "erf": Primitive("tl.erf({0})", torch.erf),
    # As exact as `/` and `exp`, but for denormal results, whose care is a quarter of SiLU's work.
    "sigmoid": Primitive(
        "libdevice.fast_dividef(1.0, 1.0 + libdevice.fast_expf(-{0}))",
        torch.sigmoid,
        "1.0 / (1.0 + tl.exp(-{0}))",
    ),
    "sin": Primitive("libdevice.sin({0})", torch.sin, "tl.sin({0})"),
    "cos": Primitive("libdevice.cos({0})", torch.cos, "tl.cos({0})"),
    "tanh": Primitive("libdevice.tanh({0})", torch.tanh, "2.0 / (1.0 + tl.exp(-2.0 * {0})) - 1.0"),
    "expm1": Primitive("libdevice.expm1({0})", torch.expm1, "tl.exp({0}) - 1.0"),
    "log1p": Primitive("libdevice.log1p({0})", torch.log1p, "tl.log(1.0 + {0})"),
}
