"""Formulas over views, written with Python's operators, from which rules build statements."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ...ir import View, is_symbolic
from ...ir.symbolic import real


def _binary(op: str, swap: bool = False) -> Callable[[Term, Any], Term]:
    return lambda a, b: apply(op, b, a) if swap else apply(op, a, b)


class Term:
    def __init__(self, op: str, args: tuple[Term, ...] = (), detail: Any = None) -> None:
        self.op, self.args, self.detail = op, args, detail

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")
    __and__, __or__ = _binary("and"), _binary("or")

    def __neg__(self) -> Term:
        return apply("neg", self)

    def views(self) -> list[View]:
        if self.op == "load":
            return [self.detail]
        return [view for arg in self.args for view in arg.views()]

    def ops(self) -> set[str]:
        return {self.op}.union(*(arg.ops() for arg in self.args))

    def reading(self, replacement: Callable[[View], Term]) -> Term:
        """The same formula, with another in place of each view."""
        if self.op == "load":
            return replacement(self.detail)
        return Term(self.op, tuple(arg.reading(replacement) for arg in self.args), self.detail)


def raw(view: View) -> Term:
    """A view's values as they are: bools stay bools, and integers integers."""
    return Term("load", detail=view)


def term(value: Any) -> Term:
    """A view or a number, as a float."""
    if isinstance(value, Term):
        return value
    if isinstance(value, View):
        return raw(value) if value.dtype.is_floating_point else rounded(raw(value), torch.float32)
    return varying(value) if is_symbolic(value) else Term("literal", detail=float(value))


def integer(value: int) -> Term:
    return (
        Term("scalar", detail=value) if is_symbolic(value) else Term("literal", detail=int(value))
    )


def varying(value: float) -> Term:
    """A number that differs between layers or batch sizes, and so is not compiled in."""
    return Term("scalar", detail=real(value))


def index(dim: int) -> Term:
    """The position along one dimension of the statement."""
    return Term("index", detail=dim)


def rounded(value: Term, dtype: torch.dtype) -> Term:
    return Term("cast", (value,), dtype)


def apply(op: str, *args: Any) -> Term:
    return Term(op, tuple(map(term, args)))


def where(condition: Term, a: Any, b: Any) -> Term:
    return apply("where", condition, a, b)


def clamp(x: Any, low: Any, high: Any) -> Term:
    x = term(x) if low is None else apply("maximum", x, low)
    return x if high is None else apply("minimum", x, high)
