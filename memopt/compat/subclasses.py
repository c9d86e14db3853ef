"""Weights that are tensor subclasses, as quantised ones are, and the plain tensors inside them."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

is_wrapper: Callable[[Any], bool] = is_traceable_wrapper_subclass
without_overrides = torch._C.DisableTorchFunctionSubclass


def acts_plainly(tensor: torch.Tensor) -> bool:
    """Whether operators treat it as any other tensor."""
    kind: Any = type(tensor)
    if kind is torch.Tensor:
        return True
    disabled = kind.__torch_function__ is torch._C._disabled_torch_function_impl
    return issubclass(kind, torch.nn.Parameter) and disabled and not _dispatches(tensor)


def _dispatches(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl  # type: ignore[attr-defined]


def is_packed_weight(value: Any) -> bool:
    """Whether it is a frozen weight that its `parts` can stand for. A shard is not."""
    return (
        isinstance(value, torch.nn.Parameter)
        and not (value.requires_grad or acts_plainly(value))
        and not type(value).__module__.startswith("torch.distributed")
        and (is_wrapper(value) or not _dispatches(value))
    )


def parts(tensor: Any) -> list[torch.Tensor]:
    """The tensors that hold its data. Those of a wrapper may be of any class."""
    if is_wrapper(tensor):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for each in inner for part in parts(each)]
    if type(tensor) is torch.Tensor or _dispatches(tensor):
        return [tensor]
    # Dynamo has traced its `__torch_function__`, which must not apply a second time.
    with without_overrides():
        plain = tensor.detach()
    if (tracing := torch._guards.TracingContext.try_get()) and tensor in tracing.tensor_to_context:
        tracing.tensor_to_context[plain] = tracing.tensor_to_context[tensor]  # its sizes are fixed
    return [plain]


def assembler(tensor: Any) -> Callable[[Iterator[torch.Tensor]], torch.Tensor]:
    """A function that makes a tensor like this from the next `parts`. It holds none of them."""
    if not is_wrapper(tensor):
        return next
    names, context = tensor.__tensor_flatten__()
    inner = {name: assembler(getattr(tensor, name)) for name in names}
    make, geometry = type(tensor).__tensor_unflatten__, (tensor.shape, tensor.stride())
    return lambda given: make({n: each(given) for n, each in inner.items()}, context, *geometry)
