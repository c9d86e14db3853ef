"""Numbers that depend on the sizes of a call. They stand wherever an `int` or a `float` does.

Each knows its Python source, and its `hint`: its value at the sizes that are being planned for.

- `==` and truth are about form. They say whether two sizes are equal, or one is zero, for every
  input. So `not size % 8` holds only where that is certain.
- `<`, `int()` and `float()` answer for the hint, and leave a guard: a condition that a call must
  meet to use the program. So code that is right for plain numbers stays right.
- A choice that only costs time or memory when it is wrong reads `hint(size)`, and leaves no guard.
"""

from __future__ import annotations

import contextlib
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

# Real subclasses would let C code read the hint without a guard.
if TYPE_CHECKING:
    from builtins import float as _Float
    from builtins import int as _Int
else:
    _Int = _Float = object

Product = tuple[str, ...]  # of atoms, by their source, in order
Terms = dict[Product, int]
_Number = TypeVar("_Number", int, float)


class Symbols:
    """The sizes that one program leaves open, and its guards."""

    def __init__(self, hints: Mapping[str, int]) -> None:
        self.names = tuple(hints)
        self.atoms = dict(hints)  # symbols and quotients, with their hints
        self.guards: dict[str, None] = {}
        self.pinned: set[str] = set()  # atoms that a guard keeps at their hints
        self.results: dict[tuple[Any, ...], int] = {}
        self._sizes: dict[frozenset[Any], Size] = {}

    def atom(self, source: str, value: int) -> int:
        self.atoms[source] = value
        return value if source in self.pinned else self.sum({(source,): 1})

    def sum(self, terms: Terms) -> int:
        """Equal sums are one object, and a constant is a plain `int`."""
        terms = {product: count for product, count in terms.items() if count}
        if not any(terms):
            return terms.get((), 0)
        if (key := frozenset(terms.items())) not in self._sizes:
            self._sizes[key] = Size(self, terms)
        return self._sizes[key]

    def pin(self, product: Product) -> None:
        if len(product) == 1:
            self.pinned.add(product[0])
            self.results.clear()

    def in_use(self) -> bool:
        return bool(self._sizes)

    @contextlib.contextmanager
    def guards_apart(self) -> Iterator[dict[str, None]]:
        """For a form of the program that may never be used."""
        outer, self.guards = self.guards, {}
        try:
            yield self.guards
        finally:
            self.guards = outer


def _remembered(function: Callable[[Symbols, Any, Any], int], name: str) -> Any:
    """An operator and its reflection. With a float, the result is a `Real`."""

    def apply(symbols: Symbols, a: Any, b: Any) -> Any:
        if not (isinstance(a, int | Size) and isinstance(b, int | Size)):
            return Real.of(name, a, b)
        if (key := (name, a, b)) not in symbols.results:
            symbols.results[key] = function(symbols, a, b)
        return symbols.results[key]

    return (lambda a, b: apply(a.symbols, a, b)), (lambda b, a: apply(b.symbols, a, b))


def _terms(value: int) -> Terms:
    return value.terms if isinstance(value, Size) else {(): value}


def _add(symbols: Symbols, a: int, b: int) -> int:
    total = Counter(_terms(a))
    total.update(_terms(b))
    return symbols.sum(total)


def _multiply(symbols: Symbols, a: int, b: int) -> int:
    total: Counter[Product] = Counter()
    for left, m in _terms(a).items():
        for right, n in _terms(b).items():
            total[tuple(sorted(left + right))] += m * n
    return symbols.sum(total)


def _floor_divide(symbols: Symbols, a: int, b: int) -> int:
    if (exact := _exactly(symbols, a, b)) is not None:
        return exact
    if isinstance(b, Size) or b < 0:
        return symbols.atom(f"(({a!r}) // ({b!r}))", hint(a) // hint(b))
    # With the whole part taken out, (n - 1) // 2 + 1 is one atom, and its products stay short.
    whole = {p: count // b for p, count in _terms(a).items() if not (p and count % b)}
    rest = a - b * symbols.sum(whole)
    if not isinstance(rest, Size):
        return symbols.sum(whole)
    common = factor(rest, b)
    rest, b = rest // common, b // common
    return symbols.sum(whole) + symbols.atom(f"(({rest!r}) // {b})", hint(rest) // b)


def _exactly(symbols: Symbols, a: int, b: int) -> int | None:
    """`a / b` by long division, if it leaves nothing."""

    def leading(value: int) -> tuple[Counter[str], int]:
        product = max(_terms(value), key=lambda product: (len(product), product[::-1]))
        return Counter(product), _terms(value)[product]

    (divisor, scale), quotient = leading(b), 0
    while a != 0:
        product, count = leading(a)
        if count % scale or divisor - product:
            return None
        part = symbols.sum({tuple(sorted((product - divisor).elements())): count // scale})
        quotient, a = quotient + part, a - part * b
    return quotient


class _Symbolic:
    symbols: Symbols
    source: str
    hint: Any

    def __repr__(self) -> str:
        return self.source

    def _compared(self, compare: Callable[[Any, Any], bool], sign: str, other: Any) -> bool:
        holds = compare(self.hint, hint(other))
        if other is not self and not (isinstance(other, float) and math.isinf(other)):
            self.symbols.guards[f"{'' if holds else 'not '}{self!r} {sign} {other!r}"] = None
        return holds

    def pin(self) -> Any:
        self._compared(operator.eq, "==", self.hint)
        return self.hint

    def __lt__(self, other: Any) -> bool:
        return self._compared(operator.lt, "<", other)

    def __gt__(self, other: Any) -> bool:
        return self._compared(operator.gt, ">", other)

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __float__(self) -> float:
        return float(self.pin())

    def __truediv__(self, other: Any) -> float:
        return Real.of("/", self, other)

    def __rtruediv__(self, other: Any) -> float:
        return Real.of("/", other, self)


class Size(_Symbolic, _Int):
    """A sum of products of atoms."""

    def __init__(self, symbols: Symbols, terms: Terms) -> None:
        self.symbols, self.terms = symbols, terms
        self.hint = sum(n * math.prod(map(symbols.atoms.__getitem__, p)) for p, n in terms.items())
        self.source = " + ".join(
            "*".join([str(count)] * (count != 1 or not product) + list(product))
            for product, count in sorted(terms.items(), reverse=True)
        ).replace("+ -", "- ")

    __add__, __radd__ = _remembered(_add, "+")
    __sub__, __rsub__ = _remembered(lambda _, a, b: a + -1 * b, "-")
    __mul__, __rmul__ = _remembered(_multiply, "*")
    __floordiv__, __rfloordiv__ = _remembered(_floor_divide, "//")
    __mod__, __rmod__ = _remembered(lambda _, a, b: a - a // b * b, "%")

    def __neg__(self) -> int:
        return self * -1

    def __abs__(self) -> int:
        return -self if self < 0 else self

    def __index__(self) -> int:
        return self.pin()


_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


class Real(_Symbolic, _Float):
    """Such as the share of one element in a mean."""

    def __new__(cls, *_: Any) -> Real:  # type: ignore[misc]
        return super().__new__(cls)

    def __init__(self, symbols: Symbols, source: str, value: float) -> None:
        self.symbols, self.source, self.hint = symbols, source, value

    @staticmethod
    def of(sign: str, a: Any, b: Any) -> float:
        symbols = (a if is_symbolic(a) else b).symbols
        return Real(symbols, f"(({a!r}) {sign} ({b!r}))", _ARITHMETIC[sign](hint(a), hint(b)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Real) and (self.symbols, self.source) == (
            other.symbols,
            other.source,
        )

    def __hash__(self) -> int:
        return hash(self.source)

    def __mul__(self, other: Any) -> float:
        return Real.of("*", self, other)

    def __rsub__(self, other: Any) -> float:
        return Real.of("-", other, self)


def is_symbolic(value: object) -> bool:
    return isinstance(value, _Symbolic)


def hint(value: _Number) -> _Number:
    return value.hint if isinstance(value, _Symbolic) else value


def pinned(value: int) -> int:
    """`int`. If that fixes an atom, the atom is a plain number from then on."""
    if isinstance(value, Size) and len(products := [p for p in value.terms if p]) == 1:
        value.symbols.pin(products[0])
    return int(value)


def real(value: Any) -> float:
    """`float`, without a guard."""
    return value * 1.0 if is_symbolic(value) else float(value)


def factor(value: int, limit: int) -> int:
    """The largest divisor of `limit` that divides the value for every input."""
    return math.gcd(limit, *_terms(value).values())


def split(a: int, b: int) -> tuple[int, int]:
    """`divmod`. Where the division is not exact, a guard keeps the quotient what it is."""
    if not a % b:
        return a // b, 0
    quotient = hint(a) // hint(b)
    rest = a - quotient * b
    require(0 <= rest < b)
    return quotient, rest


def require(condition: bool) -> None:
    """For comparisons that the hints are known to meet, made only for their guards."""
    if not condition:
        raise AssertionError("a size does not meet a condition that was made for it")
