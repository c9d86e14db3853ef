"""PyTorch's symbolic numbers, which are sympy expressions."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..errors import Unsupported
from ..ir import Values
from ..ir.symbolic import Real, Symbols, is_symbolic
from .patching import replaced

NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_REMEMBERED = ("_add", "_sub", "_mul", "_int_floordiv", "_mod", "_eq", "_ne", "_lt", "_gt", "_ge")
_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": max,
    "Min": min,
    "Identity": lambda value: value,
}


@contextlib.contextmanager
def arithmetic_remembered() -> Iterator[None]:
    """Each layer works out the same few sizes, which is a sixth of the time that tracing takes."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode
    from torch.fx.experimental.sym_node import SymNode

    def remembering(stock: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        results: dict[tuple[Any, ...], Any] = {}

        def method(a: Any, b: Any) -> Any:
            if type(b) is not SymNode or get_proxy_mode():  # a graph would record the call
                return stock(a, b)
            if (key := (a._expr, b._expr, a.pytype, b.pytype, id(a.shape_env))) not in results:
                results[key] = stock(a, b)
            return results[key]

        return method

    with contextlib.ExitStack() as stack:
        for name in _REMEMBERED:
            stack.enter_context(replaced(SymNode, name, remembering(getattr(SymNode, name))))
        yield


def example(number: Any) -> Any:
    """Its value in the call that is traced. Unlike `int`, this leaves no guard."""
    return number.node.hint if isinstance(number, NUMBERS) else number


def symbol_name(number: Any) -> str | None:
    """If it was made as a symbol, whatever guards have since made of it."""
    expr: Any = number.node._expr if isinstance(number, torch.SymInt) else None
    return expr.name if expr is not None and expr.is_Symbol else None


def as_function(numbers: list[Any]) -> tuple[dict[str, int], Callable[[Values], list[Any]]]:
    """The symbols in these numbers, each with its example, and the numbers for any values."""
    found = {symbol: n.node.shape_env for n in numbers for symbol in n.node.expr.free_symbols}
    examples = {symbol.name: int(env.backed_var_to_val[symbol]) for symbol, env in found.items()}
    expressions = [number.node.expr for number in numbers]

    def evaluate(values: Values) -> list[Any]:
        given = dict(zip(examples, values))
        return list(map(Translator(Symbols(given), given.__getitem__).expression, expressions))

    return examples, evaluate


class Translator:
    """Into memopt's own numbers. `symbol` says what each of PyTorch's symbols becomes."""

    def __init__(self, symbols: Symbols, symbol: Callable[[str], int]) -> None:
        self.symbols, self.symbol = symbols, symbol
        self._known: dict[Any, Any] = {}

    def __call__(self, number: Any) -> Any:
        if not isinstance(number, NUMBERS):
            return number
        return self.expression(number.node.expr)

    def expression(self, expr: Any) -> Any:
        if (key := (expr, len(self.symbols.pinned))) not in self._known:
            self._known[key] = self._translate(expr)
        return self._known[key]

    def _translate(self, expr: Any) -> Any:
        if expr.is_Symbol:
            if expr.name not in self.symbols.names:
                raise Unsupported("the graph has a size that depends on data")
            return self.symbol(expr.name)
        if expr.is_Integer:
            return int(expr)
        kind = type(expr).__name__
        if expr.is_integer and all(each.is_integer for each in expr.args):
            parts = functools.cache(lambda: [self.expression(each) for each in expr.args])
            if kind in _OPERATORS:
                return _OPERATORS[kind](*parts())
            if kind in ("Pow", "PowByNatural") and expr.args[1].is_Integer:
                return math.prod(parts()[:1] * parts()[1])
        return self._as_python(expr)

    def _as_python(self, expr: Any) -> Any:
        """Anything else is known by its source alone."""
        import sympy
        from torch.utils._sympy.printers import PythonPrinter

        values = {symbol: self.expression(symbol) for symbol in expr.free_symbols}

        class Printer(PythonPrinter):
            def _print_Symbol(self, symbol: sympy.Symbol) -> str:
                return f"({values[symbol]!r})"

        source = f"({Printer().doprint(expr)})".replace("torch._sym_", "math.")
        source = source.replace("torch.sym_float", "float")
        value = eval(source, {"math": math}, {n: self.symbols.atoms[n] for n in self.symbols.names})
        if not any(map(is_symbolic, values.values())):
            return value
        if isinstance(value, bool):
            self.symbols.guards[f"{source} == {value}"] = None
            return value
        if isinstance(value, float):
            return Real(self.symbols, source, value)
        return self.symbols.atom(source, value)
