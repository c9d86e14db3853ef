"""Rearrange the end of a model, so that its logits can be made some rows at a time.

A head is a linear layer that widens its rows, with any scaling, capping and casting after it.
"""

import operator
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from .. import compat
from ..compat.symbolic import example

_WIDENING = 16  # times, which the layers of an MLP stay below
_ELEMENTWISE = {
    *(operator.mul, operator.truediv, torch.mul, torch.div, torch.tanh, functional.tanh),
    *("mul", "div", "tanh", "float", "to", "contiguous"),
}


def rearrange_heads(module: fx.GraphModule) -> None:
    graph = module.graph
    products = graph.find_nodes(op="call_function", target=functional.linear)
    sliced = [_slice_first(node) for node in products if not node.kwargs and _is_wide(node)]
    losses = graph.find_nodes(op="call_function", target=functional.cross_entropy)
    for node in (transposed := list(filter(_has_classes_between, losses))):
        node.target = _cross_entropy_of_rows
    if any(sliced) or transposed:
        module.recompile()


def _value(node: Any) -> Any:
    return node.meta["example_value"]


def _is_wide(linear: fx.Node) -> bool:
    rows, weight = map(_value, linear.args[:2])
    plain = weight.dim() == 2 and rows.dim() > 1 and not rows.is_nested
    return plain and example(weight.shape[0]) >= _WIDENING * example(weight.shape[1])


def _head(linear: fx.Node) -> list[fx.Node]:
    """The layer, and the steps after it that go element by element, while each has one user."""
    chain = [linear]
    while len(users := list(chain[-1].users)) == 1 and users[0].target in _ELEMENTWISE:
        if len(users[0].all_input_nodes) > 1:
            break
        chain += users
    return chain


def _slice_first(linear: fx.Node) -> bool:
    """A loss that skips each sequence's last row would otherwise tie the rows to their places."""
    chain = _head(linear)
    if [user.target for user in chain[-1].users] != [operator.getitem]:
        return False
    (piece,) = chain[-1].users
    index: Any = piece.args[1]
    if not (isinstance(index, tuple) and _keeps_columns(index, _value(linear).dim())):
        return False
    written = any(compat.tensors.version(_value(node)) for node in chain)
    if written or len(piece.all_input_nodes) > 1 or any(u.op == "output" for u in piece.users):
        return False
    with linear.graph.inserting_before(linear):
        rows = linear.graph.call_function(operator.getitem, (linear.args[0], index))
    with _value(piece).fake_mode:
        rows.meta = linear.meta | {"example_value": _value(linear.args[0])[index]}
        for node in chain:
            node.meta["example_value"] = _value(node)[index]
    linear.update_arg(0, rows)
    piece.replace_all_uses_with(chain[-1])
    linear.graph.erase_node(piece)
    return True


def _keeps_columns(index: tuple[Any, ...], rank: int) -> bool:
    if not all(each is ... or isinstance(each, slice) for each in index):
        return False
    sliced = [each for each in index if each is not ...]
    reaches_them = len(sliced) == rank or ... in index[:-1]
    return bool(sliced) and (not reaches_them or sliced[-1] == slice(None))


def _has_classes_between(node: fx.Node) -> bool:
    """As in `cross_entropy(logits.transpose(1, 2), labels)`."""
    if len(node.args) < 2 or _value(node).dim():
        return False
    logits, target = map(_value, node.args[:2])
    return logits.dim() == 3 and example(logits.stride(1)) == 1 and target.dim() == 2


def _cross_entropy_of_rows(
    logits: torch.Tensor, target: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    rows = logits.transpose(1, 2).flatten(0, 1)
    return functional.cross_entropy(rows, target.flatten(), *args, **kwargs)
