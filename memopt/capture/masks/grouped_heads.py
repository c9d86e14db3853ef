"""Find keys and values as they were before their heads were repeated, which a fused kernel can do.

Hugging Face's code repeats them whenever it passes a mask, and so always while it is traced.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from .recipe import may_be_written
from .terms import name_of, value_of


def grouped_operands(graph: fx.Graph, calls: Sequence[fx.Node]) -> list[tuple[Any, ...]]:
    """The keys and values for each call of attention: with their heads once, or as it has them."""
    found = [[_repetition(operand, call) for operand in call.args[1:]] for call in calls]
    nodes = {node for pair in found for chain in pair for node in chain}
    intact = bool(nodes) and not may_be_written(graph, nodes)
    return [
        (key[-1], value[-1]) if intact and key and value and _alike(key, value) else call.args[1:]
        for call, (key, value) in zip(calls, found)
    ]


def _alike(key: list[fx.Node], value: list[fx.Node]) -> bool:
    return value_of(key[-1]).shape[1] == value_of(value[-1]).shape[1]


def _repetition(node: Any, call: fx.Node) -> list[fx.Node]:
    """The steps of `x[:, :, None].expand(...).reshape(...)` from last to first, and then `x`."""
    chain = [node]
    for names in (("reshape", "flatten"), ("expand",), ("getitem", "unsqueeze")):
        if name_of(chain[-1]) not in names:
            return []
        chain.append(chain[-1].args[0] if chain[-1].args else None)
        if not isinstance(value_of(chain[-1]), torch.Tensor):
            return []
    repeated, expanded, spread, source = map(value_of, chain)
    if (source.dim(), expanded.dim()) != (4, 5) or not _only_spreads(chain[2]):
        return []
    (batch, heads, *rest), group = source.shape, expanded.shape[2]
    shapes = (batch, heads, 1, *rest), (batch, heads, group, *rest), (batch, heads * group, *rest)
    fits = shapes == (spread.shape, expanded.shape, repeated.shape)
    # Its gradient must be wanted for nothing but the source's.
    others = (user for step in chain[:3] for user in step.users if user not in (call, *chain))
    private = all(isinstance(value_of(user), torch.Size | torch.SymInt) for user in others)
    return chain if fits and private and repeated.requires_grad == source.requires_grad else []


def _only_spreads(node: fx.Node) -> bool:
    """An index of tensors or lists could give the same shape, in another order."""
    index = node.args[-1] if isinstance(node.args[-1], tuple) else ()
    whole = bool(index) and all(each in (None, ..., slice(None)) for each in index)
    return whole or name_of(node) == "unsqueeze"
