"""Give results the layouts that eager gives them, where tracing would not.

The layout of a tensor decides which of its elements gets which random number in a later dropout.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from .. import compat
from ..compat.symbolic import example
from ..ir import strides as layouts

# Found by running PyTorch's operator samples on real and on fake tensors, in several layouts.
_MISTRACED = {
    *(functional.batch_norm, functional.group_norm, functional.instance_norm),
    *(torch.batch_norm, torch.group_norm, torch.instance_norm),
    *(functional.interpolate, functional.pad, torch._C._nn.pad, torch.channel_shuffle),
    *(torch.roll, "roll"),
}
_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
_TRIAL_BATCH, _TRIAL_SIDE = 2, 16


def follow_eager_layouts(graph: fx.GraphModule) -> None:
    for module in graph.modules():
        if isinstance(module, fx.GraphModule):
            calls = (n for n in module.graph.nodes if n.op in ("call_function", "call_method"))
            nodes = [node for node in calls if node.target in _MISTRACED]
            for node in nodes:
                function = getattr(torch, node.target) if node.op == "call_method" else node.target
                node.op, node.target = "call_function", _in_eager_layout(function)
            if nodes:
                module.recompile()


@functools.cache
def _in_eager_layout(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def in_eager_layout(*args: Any, **kwargs: Any) -> torch.Tensor:
        result, x = function(*args, **kwargs), args[0] if args else kwargs["input"]
        if not compat.fake.is_fake(x) or x.is_contiguous():
            return result
        layout = _trial(function, x, args, kwargs)
        return result if layout is None else result.contiguous(memory_format=layout)

    return in_eager_layout


def _trial(
    function: Callable[..., torch.Tensor], x: torch.Tensor, args: Any, kwargs: Any
) -> torch.memory_format | None:
    """The format of the real function's result, for a small input that is laid out like `x`."""

    def real(tensor: torch.Tensor) -> torch.Tensor:
        shape = list(map(example, tensor.shape))
        if tensor is x:
            shape[:1] = [min(shape[0], _TRIAL_BATCH)]
            shape[2:] = [min(side, _TRIAL_SIDE) for side in shape[2:]]
        strides = layouts.dense(shape, layouts.order_of(list(map(example, tensor.stride()))))
        return torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)

    with compat.fake.outside_tracing(), torch.no_grad():
        args, kwargs = fx.node.map_aggregate(
            compat.tensors.map_tensors(real, (args, kwargs)), example
        )
        try:
            result = function(*args, **kwargs)
        except RuntimeError:  # say, a padding wider than the small input
            return None
    fitting = [each for each in _FORMATS if result.is_contiguous(memory_format=each)]
    return fitting[0] if len(fitting) == 1 else None  # a result of one pixel fits several
