"""A tensor that stands for another, and notices when that is used."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._foreach_utils import _foreach_supported_types
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from .dynamo import disable

multiply_all, norm_of_each = torch._foreach_mul_, torch._foreach_norm

_Tensor: Any = torch.Tensor
_PROPERTIES = (
    "shape dtype device layout ndim nbytes itemsize is_sparse is_cuda requires_grad grad_fn"
)
_METHODS = "size stride dim numel element_size is_contiguous is_floating_point is_complex"
_READ_NO_VALUES = {
    *(getattr(_Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(_Tensor, name) for name in _METHODS.split()),
}


class Proxy(torch.Tensor):
    """Every function gets `used()` in its place, unless it is `intercepted`."""

    target: torch.Tensor

    def __new__(cls, target: torch.Tensor, *_: Any) -> Any:
        form = {"dtype": target.dtype, "device": target.device}
        proxy = _Tensor._make_wrapper_subclass(cls, target.shape, target.stride(), **form)
        proxy.target = target
        return proxy

    def __init_subclass__(cls) -> None:
        _foreach_supported_types.append(cls)  # or clipping would take another path than usual

    def used(self) -> torch.Tensor:
        raise NotImplementedError

    @classmethod
    def intercepted(cls, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        return NotImplemented

    @classmethod
    @disable
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _READ_NO_VALUES:
            return function(args[0].target, *args[1:], **(kwargs or {}))
        result = NotImplemented if kwargs else cls.intercepted(function, args)
        return _forwarded(function, args, kwargs) if result is NotImplemented else result

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _forwarded(op, args, kwargs)


def _forwarded(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with _disable_current_modes():  # it may be a tracer that asks
        args, kwargs = tree_map_only(Proxy, lambda each: each.used(), (args, kwargs or {}))
    return function(*args, **kwargs)
