"""Any operator that no rule rewrites runs as ATen runs it, on the layouts it was traced with.

A family can `describe` its operators, and so say more than the safe defaults do.
"""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils.flop_counter import flop_registry

from ... import compat
from ...errors import Unsupported
from ...ir import Form, Op, OpKind, View, at_hints, map_views, varies, views_in
from ...ir import strides as layouts
from .builder import Builder

_IN_PLACE_ACTIVATIONS = re.compile("relu|silu|hardtanh|leaky_relu|elu|hardswish|hardsigmoid")


def _counted_flops(op: Op) -> int:
    """By PyTorch's own formula, if it has one."""
    formula = flop_registry.get(getattr(op.kind.run, "overloadpacket", None))
    if formula is None:
        return 0
    args, kwargs, results = map_views((op.args, op.kwargs, op.results), _on_meta)
    return int(formula(*args, **kwargs, out_val=results if len(results) > 1 else results[0]))


ATEN = OpKind(Form.ALLOCATES, flops=_counted_flops)


class Description(NamedTuple):
    kind: OpKind = ATEN  # without a `run`, the operator itself is called
    # Whether a node takes a view's layout as happily as that of the tensor it was traced with.
    accepts: Callable[[fx.Node, View, View], bool] = lambda node, view, traced: False
    corrected: Callable[[Any], Any] = lambda results: results  # where tracing gets them wrong


_UNKNOWN = Description()
_descriptions: dict[str, Description] = {}


def describe(pattern: str, kind: OpKind = ATEN, **more: Any) -> None:
    """For the operators whose names match in full. An exact name wins, and then the first match.

    A custom operator is named as `library::name`. Its schema cannot show that it keeps no state and
    draws no random numbers, so it is recomputed only if it is described: read its source first.
    """
    _descriptions[pattern] = Description(kind, **more)


def any_dense_layout(node: fx.Node, view: View, traced: View) -> bool:
    return layouts.is_dense(view.shape, view.strides)


@functools.cache
def _description(op: Any) -> Description:
    name = op.overloadpacket.__name__
    if op.namespace != "aten":
        return _descriptions.get(f"{op.namespace}::{name}", _UNKNOWN)
    matches = (each for pattern, each in _descriptions.items() if re.fullmatch(pattern, name))
    return _descriptions.get(name) or next(matches, _UNKNOWN)


def is_described(op: Any) -> bool:
    """Whether a custom operator is known to depend on its arguments alone."""
    return isinstance(op, compat.operators.Operator) and _description(op) is not _UNKNOWN


def _kind(op: Any, node: fx.Node, backward: bool, run: Any) -> OpKind:
    kind, random = _description(op).kind, _is_random(node)
    foreign = op.namespace != "aten" and not is_described(op)  # it may keep state
    always = op.namespace.startswith("_c10d") or node.meta.get("val") is None
    return dataclasses.replace(
        kind,
        run=run or kind.run or op,
        recomputable=kind.recomputable and not (random or foreign),
        effect=random or always or (foreign and not backward),
        graph_safe=kind.graph_safe and not random,
    )


def _is_random(node: fx.Node) -> bool:
    op: Any = node.target
    if torch.Tag.nondeterministic_seeded not in op.tags or "backward" in op.__name__:
        return False
    # Attention has the tag even if it drops nothing.
    return compat.operators.argument(op, node.args, node.kwargs, "dropout_p") != 0


def as_traced(b: Builder, view: View, traced: View) -> View:
    strides = traced.strides
    if not layouts.same_layout(view.shape, view.strides, strides):
        strides = layouts.dense_like(view.shape, strides)
    return b.in_layout(view, strides)


def _on_meta(view: View) -> torch.Tensor:
    return torch.empty(view.shape, dtype=view.dtype, device="meta")


def _empty(view: View) -> torch.Tensor:
    return torch.empty_strided(view.shape, view.strides, dtype=view.dtype, device=view.device)


def call(b: Builder, node: fx.Node, run: Any = None) -> Any:
    """Emit the node's operator as it is, or `run` in its place, and return its results."""
    op: Any = node.target
    if not isinstance(op, compat.operators.Operator) or compat.operators.mutates(op):
        raise Unsupported(f"the graph calls {op}, which is not a functional operator")
    if compat.operators.updates_statistics(op, node.args, node.kwargs):
        raise Unsupported(f"the graph calls {op}, which updates statistics without saying so")
    description, changed = _description(op), []

    def operand(source: Any) -> Any:
        if not isinstance(source, fx.Node):
            return b.number(source)
        view, traced = b.values[source], b.traced(source)
        if not (isinstance(view, View) and isinstance(traced, View)):
            return view
        if _is_random(node) or not description.accepts(node, view, traced):
            view = as_traced(b, view, traced)
        if not layouts.same_layout(view.shape, view.strides, traced.strides):
            changed.append(source.meta["val"])
        return view

    args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), operand)
    value = b.traced(node)
    if changed and description.kind.form is Form.ALLOCATES:  # the results' layouts may follow
        given = at_hints((args, list(kwargs.items())))
        value = _laid_out(value, compat.fake.call(changed[0], op, lambda: _fakes(*given)))
    value = description.corrected(value)
    several = isinstance(value, list | tuple)
    results = [_result(b, item) for item in (value if several else [value])]
    if several and len(results) == 1:
        run = _first_of(run or op)
    listed = [item if isinstance(item, View) else None for item in results]
    kind = _kind(op, node, b.backward, run)
    b.emit(kind, args, listed, kwargs=kwargs, reuses=_in_place(node, args, listed))
    return results if several else results[0]


def _fakes(args: Any, kwargs: Any) -> Any:
    return map_views((args, dict(kwargs)), _empty)


def _laid_out(traced: Any, fake: Any) -> Any:
    if isinstance(traced, list):
        return list(map(_laid_out, traced, fake))
    if not isinstance(traced, View):
        return traced
    strides = layouts.dense(traced.shape, layouts.order_of(fake.stride()))
    return dataclasses.replace(traced, strides=strides if varies(traced.shape) else fake.stride())


def _result(b: Builder, item: Any) -> Any:
    if not isinstance(item, View):
        return item
    strides = item.strides if layouts.is_dense(item.shape, item.strides) else None
    strides = strides or layouts.dense(item.shape, layouts.order_of(item.strides))
    return b.new(item.shape, item.dtype, strides, item.device)


def _first_of(op: Any) -> Callable[..., torch.Tensor]:
    return lambda *args, **kwargs: op(*args, **kwargs)[0]


def written_as(node: fx.Node) -> str:
    """The name of the function or method that the model called; empty if that is not known."""
    source = (node.meta.get("source_fn_stack") or [(None, "")])[-1][1]
    return getattr(source, "__name__", str(source))


def _in_place(node: fx.Node, args: Any, results: Any) -> Any:
    """What eager may have done in place. Only the estimate of eager's memory relies on this."""
    op: Any = node.target
    name = op.overloadpacket.__name__
    if not _IN_PLACE_ACTIVATIONS.fullmatch(name):
        written = written_as(node) or f"{name}_"
        in_place = written.endswith("_") or written == f"i{name}" or written == "itruediv"
        if torch.Tag.pointwise not in op.tags or "backward" in name or not in_place:
            return ()
        if name == "add" and not written_as(node) and _is_a_view(node.args[0]):
            return ()  # autograd adds in place only to a gradient that has its memory to itself
    out = results[0].storage
    return tuple((out, v.storage) for v in views_in(args) if v.storage.size == out.size)


def _is_a_view(value: Any) -> bool:
    return isinstance(value, fx.Node) and compat.operators.is_view(value.target)
