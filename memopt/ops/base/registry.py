"""The table of rules, and the shorthand for elementwise ones."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import fx

from ... import compat
from ...ir import View, views_in
from .builder import FLOATS, Builder
from .terms import Term, rounded, term

RULES: dict[Any, list[Callable[..., Any]]] = {}  # tried in order
_Function = TypeVar("_Function", bound=Callable[..., Any])


def pair(value: Any) -> tuple[int, ...]:
    """An argument for two dimensions, which ATen also takes as one number."""
    return (value,) * 2 if isinstance(value, int) else tuple(value) * (2 // len(value))


def only_backward_reads(node: fx.Node, *results: int) -> bool:
    """Whether these results go nowhere but to its own gradient, so their form is ours to choose."""
    pending = [user for user in node.users if user.args[1] in results]
    while pending:
        for user in pending.pop().users:
            if user.target in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
                pending.append(user)
            elif "_backward" not in str(user.target):
                return False
    return True


class Rounding(NamedTuple):
    """Which arguments ATen rounds to the result's dtype before it computes, by position or name.

    As a rule that is every wider tensor, which can only be a 0-dim one, and no Python number.
    """

    numbers: Collection[int | str] = ()
    except_tensors: Collection[int | str] = ()

    def as_seen(self, place: int | str, value: Any, dtype: torch.dtype) -> Any:
        if isinstance(value, View):
            wider = torch.promote_types(value.dtype, dtype) != dtype
            return (
                rounded(term(value), dtype) if wider and place not in self.except_tensors else value
            )
        if place in self.numbers and dtype.itemsize == 2:
            return torch.tensor(float(value), dtype=torch.float32, device="cpu").to(dtype).item()
        return value


def rule(*ops: Any, first: bool = False) -> Callable[[_Function], _Function]:
    """Each of `ops` is an overload, or a packet for all of its functional overloads."""

    def register(function: _Function) -> _Function:
        for op in ops:
            overloads = (
                [op]
                if isinstance(op, compat.operators.Operator)
                else [getattr(op, n) for n in op.overloads()]
            )
            for each in overloads:
                if not compat.operators.mutates(each):
                    rules = RULES.setdefault(each, [])
                    rules.insert(0 if first else len(rules), function)
        return function

    return register


def elementwise(
    *ops: Any, logical: bool = False, rounding: Mapping[str, Rounding] | None = None
) -> Callable[[_Function], _Function]:
    """Register a formula, which takes the operator's arguments and returns a Term or None.

    `rounding` is by device type.
    """

    def register(formula: _Function) -> _Function:
        @rule(*ops)
        def lowered(b: Builder, node: fx.Node, *args: Any, **kwargs: Any) -> View | None:
            result = b.traced(node)
            if not b.can_fuse(*views_in([args, kwargs])) or result.device != b.device:
                return None
            if not result.numel or not (logical or result.dtype in FLOATS):
                return None
            if not logical:
                seen = (rounding or {}).get(b.device.type, Rounding()).as_seen
                args = tuple(seen(at, arg, result.dtype) for at, arg in enumerate(args))
                kwargs = {name: seen(name, arg, result.dtype) for name, arg in kwargs.items()}
            value: Term | None = formula(*args, **kwargs)
            return None if value is None else b.map(value, result.dtype, result.shape)

        return formula

    return register
