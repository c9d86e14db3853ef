"""Any operator that no rule rewrites runs as ATen runs it, on the layouts it was traced with."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils.flop_counter import flop_registry

from .. import compat
from .. import strides as layouts
from ..errors import Unsupported
from ..ir import Form, View, views_in
from .builder import Builder, accumulator

aten = torch.ops.aten

# Other `out=` variants allocate a result and then copy it, which raises the peak.
_FILLING = {
    aten.mm.default: torch.mm,
    aten.addmm.default: torch.addmm,
    aten.bmm.default: torch.bmm,
    aten.baddbmm.default: torch.baddbmm,
}
_IN_PLACE_ACTIVATIONS = (
    "relu",
    "silu",
    "hardtanh",
    "leaky_relu",
    "elu",
    "hardswish",
    "hardsigmoid",
)
FUSED_LAYERS = ("transformer_encoder_layer_fwd", "native_multi_head_attention")
_ATTENTION = "_scaled_dot_product_"
_ANY_LAYOUT = ("avg_pool", "_adaptive_avg_pool", "upsample_", "_upsample_", "constant_pad_nd")
_DWARFS_CUBLAS = 128 << 20  # bytes in one tensor; its workspaces take 65 MiB on an H100


def affords_cublas(nodes: Sequence[fx.Node]) -> bool:
    """Whether a graph pays for cuBLAS's workspaces anyway, or is large enough to bear them."""
    values = (node.meta.get("val") for node in nodes)
    return any(node.target in _FILLING for node in nodes) or any(
        isinstance(value, torch.Tensor) and value.numel() * value.itemsize >= _DWARFS_CUBLAS
        for value in values
    )


def is_random(op: Any, args: Any, kwargs: Any) -> bool:
    if torch.Tag.nondeterministic_seeded not in op.tags or "backward" in op.__name__:
        return False
    return (
        compat.operators.argument(op, args, kwargs, "dropout_p") != 0
    )  # attention always has the tag


def _accepts(op: Any, view: View, traced: torch.Tensor, paired: bool) -> bool:
    """Whether the operator takes this layout as happily as the one it was traced with."""
    name = op.__name__
    if name.startswith(_ATTENTION) and not paired and len(view.shape) == 4:
        aligned = not any(n % 8 for n in (*view.strides[:-1], view.offset))
        return aligned and view.strides[-1] == 1 == traced.stride(-1) and all(view.strides)
    if name.startswith("avg_pool") and "backward" in name:
        return False  # channels-last is wrong on CUDA with padding: pytorch/pytorch#188344
    if op in _FILLING:
        return 1 in view.strides[-2:]
    return name.startswith(_ANY_LAYOUT) and layouts.is_dense(view.shape, view.strides)


def as_traced(b: Builder, view: View, traced: torch.Tensor) -> View:
    strides = traced.stride()
    if not layouts.same_layout(view.shape, view.strides, strides):
        strides = layouts.dense_like(view.shape, strides)
    return b.in_layout(view, strides)


def _pairs(traced: Any, lowered: Any, change: Callable[[View, torch.Tensor], View]) -> Any:
    if isinstance(lowered, View):
        return change(lowered, traced.meta["val"])
    if isinstance(lowered, list | tuple) and not isinstance(traced, fx.Node):
        return [_pairs(t, item, change) for t, item in zip(traced, lowered)]
    if isinstance(lowered, dict):
        return {key: _pairs(traced[key], item, change) for key, item in lowered.items()}
    return lowered


def materialize(value: Any, make: Callable[[View], Any]) -> Any:
    """A call's arguments, with a tensor for each view."""
    if isinstance(value, View):
        return make(value)
    if isinstance(value, list) or type(value) is tuple:  # a named tuple is a plain argument
        return [materialize(item, make) for item in value]
    if isinstance(value, dict):
        return {key: materialize(item, make) for key, item in value.items()}
    return value


def _empty(view: View) -> torch.Tensor:
    return torch.empty_strided(view.shape, view.strides, dtype=view.dtype, device=view.device)


def _flops(op: Any, node: fx.Node) -> int:
    formula = flop_registry.get(op.overloadpacket)
    if formula is None:
        return 0
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
    if op.__name__.startswith(_ATTENTION):  # torch 2.11's formula refuses grouped queries
        query, key, value = (
            compat.operators.argument(op, args, kwargs, name) for name in ("query", "key", "value")
        )
        scores = math.prod(query.shape[:-1]) * key.shape[-2]
        like_keys, like_values = (3, 2) if "backward" in op.__name__ else (1, 1)  # products
        return 2 * scores * (like_keys * key.shape[-1] + like_values * value.shape[-1])
    return int(formula(*args, **kwargs, out_val=node.meta["val"]))


def call(b: Builder, node: fx.Node, args: Any, kwargs: Any, body: Any = None) -> Any:
    op: Any = node.target
    if not isinstance(op, compat.operators.Operator) or compat.operators.mutates(op):
        raise Unsupported(f"the graph calls {op}, which is not a functional operator")
    if compat.operators.updates_statistics(op, args, kwargs):
        raise Unsupported(f"the graph calls {op}, which updates statistics without saying so")
    random, changed = is_random(op, args, kwargs), []

    # cuDNN's attention expects in backward the layouts that its forward saw.
    trains = compat.operators.argument(op, args, kwargs, "compute_log_sumexp") is not False
    paired = "cudnn" in op.__name__ and trains

    def conform(view: View, traced: torch.Tensor) -> View:
        if random or not _accepts(op, view, traced, paired):
            view = as_traced(b, view, traced)
        if not layouts.same_layout(view.shape, view.strides, traced.stride()):
            changed.append(traced)
        return view

    args, kwargs = _pairs((node.args, node.kwargs), (args, dict(kwargs)), conform)
    value: Any = node.meta.get("val")
    if changed and op not in _FILLING:
        value = compat.fake.call(changed[0], op, lambda: materialize((args, kwargs), _empty))

    if op.__name__.startswith(f"{_ATTENTION}flash_attention_for_cpu."):
        # torch 2.11 traces the log-sum-exp as float32 even where the real one is float64.
        value = value[0], value[1].to(accumulator(value[0].dtype))

    def result(item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            return item
        if item.layout != torch.strided or not all(isinstance(n, int) for n in item.shape):
            raise Unsupported(f"{op} gives a sparse tensor, or one whose shape depends on data")
        strides = item.stride() if layouts.is_dense(item.shape, item.stride()) else None
        strides = strides or layouts.dense(item.shape, layouts.order_of(item.stride()))
        return b.new(item.shape, item.dtype, strides, item.device)

    several = isinstance(value, list | tuple)
    results = [result(item) for item in value] if several else [result(value)]
    foreign = op.namespace != "aten"  # a collective, or a custom operator: it may keep state
    fields: dict[str, Any] = {
        "kwargs": kwargs,
        "flops": _flops(op, node),
        "once": random or foreign,
    }
    collective = op.namespace.startswith("_c10d")
    fields["effect"] = random or collective or (foreign and not b.backward) or value is None
    if op in _FILLING and results[0].numel:
        b.emit(Form.FILLS, _FILLING[op], args, results, **fields)
    else:
        if several and len(results) == 1:
            body = _first_of(body or op)
        listed = [item if isinstance(item, View) else None for item in results]
        b.emit(
            Form.ALLOCATES, body or op, args, listed, **fields, reuses=_in_place(node, args, listed)
        )
    return results if several else results[0]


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
    if name not in _IN_PLACE_ACTIVATIONS:
        written = written_as(node) or f"{name}_"
        in_place = written.endswith("_") or written == f"i{name}" or written == "itruediv"
        if torch.Tag.pointwise not in op.tags or "backward" in name or not in_place:
            return ()
    out = results[0].storage
    return tuple((out, v.storage) for v in views_in(args) if v.storage.nbytes == out.nbytes)
