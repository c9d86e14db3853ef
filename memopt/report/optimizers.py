"""The memory that an optimizer takes, found by stepping a copy of it on the meta device."""

import reprlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from ..compat.tensors import tensor_leaves
from ..errors import BadInput, first_line
from .recorder import Recorder
from .subject import storage_bytes
from .trace import Step, Trace

OptimizerLike = Optimizer | Callable[[Iterable[nn.Parameter]], Optimizer]
_META = torch.device("meta")


class OptimizerMemory(NamedTuple):
    state_sizes: tuple[int, ...]
    step: Trace  # of the temporaries of `step()`

    @property
    def state(self) -> int:
        return sum(self.state_sizes)


NONE = OptimizerMemory((), Trace((Step("step", 0),), (), 1))


def memory_of(optimizer: Any, model: nn.Module, on_card: bool) -> OptimizerMemory:
    if optimizer is None:
        return NONE
    twin = _on_meta(optimizer, model)
    parameters = [p for group in twin.param_groups for p in group["params"] if p.requires_grad]
    for parameter in parameters:
        parameter.grad = torch.empty_like(parameter)
    fused = any(group.get("fused") for group in twin.param_groups)
    for group in twin.param_groups:
        group.update({name: False for name in ("fused", "capturable") if name in group})
        if "foreach" in group and group["foreach"] is None:  # PyTorch decides by the device
            group["foreach"] = on_card and not fused
    try:
        twin.step()
        with Recorder(_META, on_card=False) as recorder:
            twin.step()
    except (RuntimeError, TypeError) as error:
        raise BadInput(
            f"The state of the optimizer, a {type(twin).__name__}, cannot be sized without "
            f"data: {first_line(error)}. Leave optimizer out, and allow for its state yourself"
        ) from error
    state = tuple(storage_bytes([t]) for t in tensor_leaves(twin.state) if t.is_meta)
    return OptimizerMemory(state, NONE.step if fused else recorder.trace(0, {}))


def _stand_ins(parameters: Iterable[torch.Tensor]) -> list[nn.Parameter]:
    return [nn.Parameter(torch.empty_like(p, device=_META), p.requires_grad) for p in parameters]


def _on_meta(optimizer: Any, model: nn.Module) -> Optimizer:
    if isinstance(optimizer, Optimizer):
        twin = object.__new__(type(optimizer))
        # Not `step`: a scheduler wraps it on the instance, bound to the original. Nor the hooks.
        for name, value in vars(optimizer).items():
            if name != "step":
                vars(twin)[name] = type(value)() if name.endswith("_hooks") else value
        twin.state = defaultdict(dict)
        twin.param_groups = [
            group | {"params": _stand_ins(group["params"])} for group in optimizer.param_groups
        ]
        return twin
    made = optimizer(_stand_ins(model.parameters())) if callable(optimizer) else optimizer
    if not isinstance(made, Optimizer):
        raise TypeError(
            "optimizer must be a torch.optim.Optimizer, or a class or function that makes one "
            f"from parameters, such as torch.optim.AdamW; got {reprlib.repr(optimizer)}"
        )
    return _on_meta(made, model)  # a closure may have ignored the stand-ins
