"""Give nested values, whose numbers may be symbolic, their numbers for one call."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .symbolic import Symbols, is_symbolic

Values = tuple[int, ...]  # one for each of a program's symbols
_Value = TypeVar("_Value")


def _parts(value: Any) -> tuple[Callable[..., Any], Sequence[Any]] | None:
    """How a record or a sequence is made, and from what. One with an identity is left whole."""
    make, names = _anatomy(type(value))  # type: ignore[arg-type]
    if make is None:
        return None
    return make, [getattr(value, name) for name in names] if names else value


@functools.cache
def _anatomy(kind: type) -> tuple[Callable[..., Any] | None, tuple[str, ...]]:
    if issubclass(kind, tuple | list):
        return kind if hasattr(kind, "_fields") else _tuple, ()
    if dataclasses.is_dataclass(kind) and kind.__eq__ is not object.__eq__:
        return kind, tuple(each.name for each in dataclasses.fields(kind))
    return None, ()


def _tuple(*items: Any) -> tuple[Any, ...]:
    return items


def at_hints(value: _Value, other: Callable[[Any], Any] = lambda leaf: leaf) -> _Value:
    """With plain numbers, and `other` applied to the other leaves. Itself, if nothing changes."""
    if type(value) is int:
        return value
    if is_symbolic(value):
        return value.hint  # type: ignore[attr-defined]
    if (parts := _parts(value)) is None:
        return other(value)
    changed = [item if type(item) is int else at_hints(item, other) for item in parts[1]]
    return value if all(map(operator.is_, changed, parts[1])) else parts[0](*changed)


def varies(value: Any) -> bool:
    return at_hints(value) is not value


class Formulas:
    """A table of values, and the one function that works them all out. Equal ones are one entry."""

    def __init__(self, symbols: Symbols) -> None:
        self.symbols = symbols
        self._entries: dict[str, int] = {}
        self._constants: dict[Any, str] = {}
        self._names: dict[str, Any] = {"math": math}

    def add(self, value: Any) -> int:
        """Its place in the table."""
        return self.add_source(self._source(value) or self._constant(value))

    def add_source(self, source: str) -> int:
        return self._entries.setdefault(source, len(self._entries))

    def _source(self, value: Any) -> str | None:
        """None for a constant."""
        if is_symbolic(value):
            return f"n[{self.add_source(repr(value))}]" if len(repr(value)) > 8 else repr(value)
        make, items = _parts(value) or (None, ())
        if not any(sources := [self._source(item) for item in items]):
            return None
        listed = "".join(f"{text or self._constant(item)}, " for text, item in zip(sources, items))
        return f"{'' if make is _tuple else self._constant(make)}({listed})"

    def _constant(self, value: Any) -> str:
        if type(value) is int:
            return repr(value)
        # 0 and 0.0 are equal, and things with an identity may look alike.
        key = repr(value), id(value) if type(value).__hash__ is None else value
        try:
            name = self._constants.setdefault(key, f"c{len(self._names)}")
        except TypeError:  # a tuple that holds a list
            name = f"c{len(self._names)}"
        self._names[name] = value
        return name

    def source(self) -> str:
        lines = [f"[{', '.join(self.symbols.names)}], n = values, []"]
        lines += [f"n.append({text})  # {place}" for text, place in self._entries.items()]
        return "\n    ".join(["def table(values):", *lines, "return n"]) + "\n"

    def compiled(self) -> Callable[[Values], list[Any]]:
        names = dict(self._names)
        exec(compile(self.source(), "<memopt sizes>", "exec"), names)
        return names.pop("table")


def formula(symbols: Symbols, value: _Value) -> Callable[[Values], _Value]:
    if not varies(value):
        return lambda values: value
    formulas = Formulas(symbols)
    place, table = formulas.add(value), formulas.compiled()
    return lambda values: table(values)[place]


class Guards:
    """Whether a call meets a program's guards, which grow while its plans are compiled."""

    def __init__(self, symbols: Symbols) -> None:
        self.symbols, self._count = symbols, 0
        self._check: Callable[..., bool] = lambda *values: True

    def hold(self, values: Values) -> bool:
        if self._count != len(self.symbols.guards):
            guards = list(self.symbols.guards)
            # In their order: a later one may divide by what an earlier one keeps from zero.
            source = f"lambda {', '.join(self.symbols.names)}: {' and '.join(guards)}"
            check = eval(compile(source, "<memopt guards>", "eval"), {"math": math})
            self._check = functools.lru_cache(1)(check)
            self._count = len(guards)
        return self._check(*values)
