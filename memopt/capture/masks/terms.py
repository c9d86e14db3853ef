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
    ALL_BUT_A_SPAN = enum.auto()  # for each query, one run of keys is left
    SOMETHING = enum.auto()


class Term(NamedTuple):
    node: fx.Node
    operands: tuple[fx.Node, ...]  # what `positions` takes; or else the node
    compare: Callable[[Any, Any], Any] | None = None
    shift: int = 0  # that is added to the queries' positions

    @property
    def is_square(self) -> bool:
        """Whether it could be judged only by making all of it."""
        return self.compare is None and all(varies(self.node))

    def hides(self, values: Sequence[torch.Tensor]) -> Hides:
        """`values` are its operands'."""
        if self.compare is None:
            return _whole(*values)
        return _compared(self.compare, *positions(values, self.shift))


def positions(operands: Sequence[torch.Tensor], shift: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The keys' and the queries', from those and perhaps the numbers of their segments.

    Where positions start again in each segment of a packed row, these go on rising.
    """
    keys, queries, *segments = operands
    if segments:
        keys, queries = (x + (segment.long() << 32) for x, segment in zip(operands, segments))
    return keys, queries + shift if shift else queries


def within_segments(terms: Sequence[Term]) -> list[Term]:
    """If one term keeps segments apart, the others need hold only within a segment."""
    whole = [t for t in terms if t.compare and not any(map(_is_floats, t.operands))]
    segments = next((t.operands for t in whole if t.compare is operator.eq and not t.shift), ())
    return [
        term._replace(operands=term.operands + segments)
        if term in whole and term.compare is not operator.eq
        else term
        for term in terms
    ]


def varies(node: fx.Node) -> tuple[bool, bool]:
    """From query to query, and from key to key. A symbolic size is never 1."""
    queries, keys = (type(n) is not int or n != 1 for n in (1, 1, *value_of(node).shape)[-2:])
    return queries, keys


def value_of(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def _is_flags(node: Any) -> bool:
    return getattr(value_of(node), "dtype", None) is torch.bool


def _is_floats(node: fx.Node) -> bool:
    return value_of(node).is_floating_point()


def parts_of(mask: fx.Node) -> Iterator[tuple[fx.Node, Term | None]]:
    """The nodes that join a mask up, and the terms that they end in."""
    sources: Any = mask.args if mask.target in _ANDS else ()
    if mask.target in ("expand", "to") and value_of(mask.args[0]).device == value_of(mask).device:
        sources = mask.args[:1]
    if sources and all(map(_is_flags, (mask, *sources))):
        yield mask, None
        for source in sources:
            yield from parts_of(source)
    else:
        yield from _distance(mask) or [(mask, _comparison(mask, mask.args) or Term(mask, (mask,)))]


def name_of(node: Any) -> str:
    """Of the operator, the function or the method that it calls."""
    called = node.target if getattr(node, "op", "").startswith("call") else ""
    return str(getattr(called, "__name__", called)).removeprefix("__").removesuffix("__")


def _comparison(node: fx.Node, sides: Any, shift: int = 0) -> Term | None:
    """The term for the node's comparison of `sides[0]` with `sides[1] + shift`."""
    compare: Any = getattr(operator, name_of(node), None)
    if compare not in _MIRRORED or len(sides) != 2:
        return None
    if not all(torch.is_tensor(value_of(each)) for each in sides):
        return None
    if varies(sides[0]) == (True, False):
        sides, compare, shift = sides[::-1], _MIRRORED[compare], -shift
    apart = [varies(each) for each in sides] == [(False, True), (True, False)]
    return Term(node, sides, compare, shift) if apart else None


def _distance(node: fx.Node) -> list[tuple[fx.Node, Term | None]]:
    """The parts of a window that is written as `a - b < width`, or as `abs(a - b) < width`."""
    if len(node.args) != 2 or type(width := node.args[1]) is not int:
        return []
    steps: Any = node.args[:1]
    if both_ways := name_of(steps[0]) == "abs" and name_of(node) in ("le", "lt"):
        steps += steps[0].args[:1]
    if name_of(steps[-1]) != "sub" or steps[-1].kwargs:
        return []
    sides = steps[-1].args
    if any(getattr(value_of(each), "dtype", None) is not torch.int64 for each in sides):
        return []
    found = [_comparison(node, each, width) for each in (sides, sides[::-1])[: 1 + both_ways]]
    parts = [(node, term) for term in found] + [(step, None) for step in steps]
    return parts if all(found) else []


def _compared(compare: Callable[[Any, Any], Any], keys: Any, queries: Any) -> Hides:
    queries = queries.mT
    ends = keys.amin(-1, True), keys.amax(-1, True)
    if (compare(ends[0], queries) & compare(ends[1], queries)).all():
        return Hides.NOTHING
    if not _never_falls(keys):
        return Hides.SOMETHING
    # A query that sees its own key and not the next sees just those so far.
    paired = compare in (operator.le, operator.lt) and keys.shape[-1] == queries.shape[-1]
    if paired and compare(keys, queries).all() & ~compare(keys[..., 1:], queries[..., :-1]).any():
        return Hides.THE_FUTURE
    whole = not (keys.is_floating_point() or queries.is_floating_point())
    return Hides.ALL_BUT_A_SPAN if whole and _never_falls(queries) else Hides.SOMETHING


def _never_falls(positions: torch.Tensor) -> bool:
    return bool((positions[..., :-1] <= positions[..., 1:]).all())


def _whole(mask: torch.Tensor) -> Hides:
    visible = mask if mask.dtype == torch.bool else mask == 0
    if visible.all():
        return Hides.NOTHING
    if mask.dim() < 2 or mask.shape[-1] != mask.shape[-2] or mask.shape[-1] == 1:
        return Hides.SOMETHING
    hidden = ~mask if mask.dtype == torch.bool else mask <= torch.finfo(mask.dtype).min
    causal = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).tril()
    return Hides.THE_FUTURE if torch.where(causal, visible, hidden).all() else Hides.SOMETHING
