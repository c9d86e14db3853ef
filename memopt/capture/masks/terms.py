"""Take a mask apart into the terms that are and-ed, and tell what each hides in one call.

A term that compares positions of keys with positions of queries is judged from those alone, so no
test makes a tensor that grows with the square of the length.
"""

import enum
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

_ANDS = (operator.and_, torch.logical_and, torch.bitwise_and, "logical_and", "__and__")
_MIRRORED = {
    **{operator.le: operator.ge, operator.lt: operator.gt, operator.eq: operator.eq},
    **{operator.ge: operator.le, operator.gt: operator.lt},
}


class Hides(enum.Enum):
    NOTHING = enum.auto()
    THE_FUTURE = enum.auto()
    SOMETHING = enum.auto()


class Term(NamedTuple):
    node: fx.Node
    operands: tuple[fx.Node, ...]  # the keys' and the queries' positions; or else the node
    compare: Callable[[Any, Any], Any] | None = None

    @property
    def is_square(self) -> bool:
        """Whether it could be judged only by making all of it."""
        return self.compare is None and all(varies(self.node))

    def hides(self, values: Sequence[torch.Tensor]) -> Hides:
        """`values` are its operands'."""
        return _compared(self.compare, *values) if self.compare else _whole(*values)


def varies(node: fx.Node) -> tuple[bool, bool]:
    """From query to query, and from key to key. A symbolic size is never 1."""
    queries, keys = (type(n) is not int or n != 1 for n in (1, 1, *_value(node).shape)[-2:])
    return queries, keys


def _value(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def _is_flags(node: Any) -> bool:
    return getattr(_value(node), "dtype", None) is torch.bool


def parts_of(mask: fx.Node) -> Iterator[tuple[fx.Node, Term | None]]:
    """The nodes that join a mask up, and the terms that they end in."""
    sources: Any = mask.args if mask.target in _ANDS else ()
    if mask.target in ("expand", "to") and _value(mask.args[0]).device == _value(mask).device:
        sources = mask.args[:1]
    if sources and all(map(_is_flags, (mask, *sources))):
        yield mask, None
        for source in sources:
            yield from parts_of(source)
    else:
        yield mask, _comparison(mask) or Term(mask, (mask,))


def _comparison(node: fx.Node) -> Term | None:
    sides: Any = node.args
    name = getattr(node.target, "__name__", node.target)  # an operator, a function or a method
    compare: Any = getattr(operator, str(name).strip("_"), None)
    if (
        compare not in _MIRRORED
        or len(sides) != 2
        or not all(map(torch.is_tensor, map(_value, sides)))
    ):
        return None
    if varies(sides[0]) == (True, False):
        sides, compare = sides[::-1], _MIRRORED[compare]
    apart = [varies(each) for each in sides] == [(False, True), (True, False)]
    return Term(node, sides, compare) if apart else None


def _compared(compare: Callable[[Any, Any], Any], keys: Any, queries: Any) -> Hides:
    queries = queries.mT
    ends = keys.amin(-1, True), keys.amax(-1, True)
    if (compare(ends[0], queries) & compare(ends[1], queries)).all():
        return Hides.NOTHING
    if compare not in (operator.le, operator.lt) or keys.shape[-1] != queries.shape[-1]:
        return Hides.SOMETHING
    # Among keys that rise, a query that sees its own and not the next sees just those so far.
    later = keys[..., 1:]
    borders = ~compare(later, queries[..., :-1]) & (keys[..., :-1] <= later)
    return Hides.THE_FUTURE if compare(keys, queries).all() & borders.all() else Hides.SOMETHING


def _whole(mask: torch.Tensor) -> Hides:
    visible = mask if mask.dtype == torch.bool else mask == 0
    if visible.all():
        return Hides.NOTHING
    if mask.dim() < 2 or mask.shape[-1] != mask.shape[-2] or mask.shape[-1] == 1:
        return Hides.SOMETHING
    hidden = ~mask if mask.dtype == torch.bool else mask <= torch.finfo(mask.dtype).min
    causal = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).tril()
    return Hides.THE_FUTURE if torch.where(causal, visible, hidden).all() else Hides.SOMETHING
