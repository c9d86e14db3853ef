"""Drop a constant attention mask that hides nothing, and turn a causal one into `is_causal=True`.

While it is being traced, Hugging Face's code builds a mask where it would otherwise pass none.
That is twice as slow, takes more memory, and draws dropout from another kernel than eager does.
"""

import torch
from torch import fx

from .. import compat

_CPU_VECTOR = 16  # floats


def simplify_masks(graph: fx.GraphModule) -> None:
    flags: dict[fx.Node, bool | None] = {}
    attention = torch.nn.functional.scaled_dot_product_attention
    for node in graph.graph.find_nodes(op="call_function", target=attention):
        mask = node.kwargs.get("attn_mask")
        if not isinstance(mask, fx.Node) or len(node.args) != 3 or node.kwargs.get("is_causal"):
            continue
        if mask not in flags:
            flags[mask] = _as_flag(_constant_value(graph, mask))
        query, key, mask_like = (n.meta["example_value"] for n in (*node.args[:2], mask))  # type: ignore[union-attr]
        whole = (query.shape[-2], key.shape[-2]) == mask_like.shape[-2:]
        if key.is_cpu and key.shape[-2] < _CPU_VECTOR:
            continue  # without a mask, the kernel turns NaN in such a short row into 0
        if flags[mask] is False or (flags[mask] and whole):
            node.kwargs = {**node.kwargs, "attn_mask": None, "is_causal": flags[mask]}
    if flags:
        graph.recompile()


def _constant_value(graph: fx.GraphModule, node: fx.Node) -> torch.Tensor | None:
    """None if it depends on an input or on chance, or if part of it is ever written to."""
    needed, pending = {node}, [node]
    while pending:
        current = pending.pop()
        value = current.meta.get("example_value")
        if not current.op.startswith("call") or not isinstance(value, torch.Tensor):
            return None
        if compat.operators.is_custom_operator(current.target):  # it may keep state
            return None
        pending += [each for each in current.all_input_nodes if each not in needed]
        needed.update(current.all_input_nodes)
    if _may_be_written(graph, needed):
        return None

    interpreter, device = fx.Interpreter(graph), node.meta["example_value"].device
    gpus = [device] * (device.type == "cuda")

    def random_state() -> list[torch.Tensor]:
        return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]

    with torch.random.fork_rng(gpus):
        before = random_state()
        for each in graph.graph.nodes:
            if each in needed:
                interpreter.env[each] = interpreter.run_node(each)
        repeatable = all(map(torch.equal, before, random_state()))
    return interpreter.env[node] if repeatable else None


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
        or any(user not in tensors and user.op != "output" for user in node.users)
        for node in tensors
        if node in nodes or homes.get(node) in watched
    )


def _as_flag(mask: torch.Tensor | None) -> bool | None:
    """The `is_causal` that does the same as this mask, if either does."""
    if mask is None or mask.dim() < 2:
        return None
    visible = mask if mask.dtype == torch.bool else mask == 0
    if visible.all():
        return False
    hidden = ~mask if mask.dtype == torch.bool else mask <= torch.finfo(mask.dtype).min
    causal = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).tril()
    square = mask.shape[-1] == mask.shape[-2]
    return True if square and torch.where(causal, visible, hidden).all() else None
