"""Drop a constant attention mask that hides nothing, and turn a causal one into `is_causal=True`.

While it is being traced, Hugging Face's code builds a mask where it would otherwise pass none.
That is twice as slow, takes more memory, and draws dropout from another kernel than eager does.
"""

import functools
from collections.abc import Callable

import torch
from torch import fx

from .. import compat
from ..compat.symbolic import NUMBERS
from ..ir import Values

_CPU_VECTOR = 16  # floats
_SIZES_REMEMBERED = 4096
_READINGS = (torch.Tensor, torch.Size, *NUMBERS)


def simplify_masks(graph: fx.GraphModule) -> None:
    flags: dict[fx.Node, bool | None] = {}
    attention = torch.nn.functional.scaled_dot_product_attention
    for node in graph.graph.find_nodes(op="call_function", target=attention):
        mask = node.kwargs.get("attn_mask")
        if not isinstance(mask, fx.Node) or len(node.args) != 3 or node.kwargs.get("is_causal"):
            continue
        if mask not in flags:
            flags[mask] = _flag(graph, mask)
        if flags[mask] is None:
            continue
        query, key, mask_like = (n.meta["example_value"] for n in (*node.args[:2], mask))  # type: ignore[union-attr]
        if key.is_cpu and key.shape[-2] < _CPU_VECTOR:
            continue  # without a mask, the kernel turns NaN in such a short row into 0
        if not flags[mask] or (query.shape[-2], key.shape[-2]) == mask_like.shape[-2:]:
            node.kwargs = {**node.kwargs, "attn_mask": None, "is_causal": flags[mask]}
    if flags:
        graph.recompile()


def _flag(graph: fx.GraphModule, mask: fx.Node) -> bool | None:
    """The `is_causal` that does the same as this mask, if either does.

    A sliding window is causal only up to some length, so the mask is tested at every new size.
    """
    if (nodes := _made_from_sizes(graph, mask)) is None:
        return None
    piece, copies, numbers = fx.Graph(), dict[fx.Node, fx.Node](), []
    for node in (node for node in graph.graph.nodes if node in nodes):
        if isinstance(value := node.meta["example_value"], NUMBERS):
            copies[node] = piece.placeholder(node.name)
            numbers.append(value)
        else:
            copies[node] = piece.node_copy(node, copies.__getitem__)
    piece.output(copies[mask])
    make, device = fx.GraphModule({}, piece), mask.meta["example_value"].device
    examples, evaluate = compat.symbolic.as_function(numbers)

    @functools.lru_cache(_SIZES_REMEMBERED)
    def flag_at(values: Values) -> bool | None:
        with torch.no_grad():
            return _as_flag(_without_chance(functools.partial(make, *evaluate(values)), device))

    if (flag := flag_at(tuple(examples.values()))) is not None and examples:
        says = "the attention mask is what it was"
        compat.variants.guard_on_sizes(list(examples), lambda at: flag_at(at) is flag, says)
    return flag


def _made_from_sizes(graph: fx.GraphModule, node: fx.Node) -> set[fx.Node] | None:
    """All that it is made from. None if that has an input, or if part of it is ever written to."""
    needed, pending = {node}, [node]
    while pending:
        current = pending.pop()
        if isinstance(value := current.meta.get("example_value"), NUMBERS):
            continue
        if not current.op.startswith("call") or not isinstance(value, torch.Tensor):
            return None
        if compat.operators.is_custom_operator(current.target):  # it may keep state
            return None
        pending += [each for each in current.all_input_nodes if each not in needed]
        needed.update(current.all_input_nodes)
    return None if _may_be_written(graph, needed) else needed


def _without_chance(make: Callable[[], torch.Tensor], device: torch.device) -> torch.Tensor | None:
    gpus = [device] * (device.type == "cuda")

    def random_state() -> list[torch.Tensor]:
        return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]

    with torch.random.fork_rng(gpus):
        before, value = random_state(), make()
        return value if all(map(torch.equal, before, random_state())) else None


def _may_be_written(graph: fx.GraphModule, nodes: set[fx.Node]) -> bool:
    """Through any alias: `.data` has a version of its own, and `_foreach_` calls leave none."""
    values = {node: node.meta.get("example_value") for node in graph.graph.nodes}
    tensors = {node: value for node, value in values.items() if isinstance(value, torch.Tensor)}
    homes = {
        node: v.untyped_storage() for node, v in tensors.items() if compat.tensors.has_storage(v)
    }
    watched = {homes[node] for node in nodes if node in homes}
    return any(
        tensors[node].is_inference()  # those have no version to tell by
        or compat.tensors.version(tensors[node])
        or any(
            not isinstance(values[user], _READINGS) and user.op != "output" for user in node.users
        )
        for node in tensors
        if node in nodes or homes.get(node) in watched
    )


def _as_flag(mask: torch.Tensor | None) -> bool | None:
    if mask is None or mask.dim() < 2:
        return None
    visible = mask if mask.dtype == torch.bool else mask == 0
    if visible.all():
        return False
    hidden = ~mask if mask.dtype == torch.bool else mask <= torch.finfo(mask.dtype).min
    causal = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).tril()
    square = mask.shape[-1] == mask.shape[-2]
    return True if square and torch.where(causal, visible, hidden).all() else None
