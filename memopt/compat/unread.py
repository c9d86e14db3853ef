"""A tensor whose values are computed when they are first read."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_map_only

_Tensor: Any = torch.Tensor
# These would reach for memory that the tensor itself does not have.
_NEED_MEMORY = {
    *(_Tensor.data_ptr, _Tensor.untyped_storage, _Tensor.storage, _Tensor.numpy, _Tensor.tolist),
    *(_Tensor.__array__, _Tensor.__dlpack__, _Tensor.__cuda_array_interface__.__get__),
    *(_Tensor.__reduce_ex__, _Tensor.__deepcopy__, _Tensor.__repr__, _Tensor.__format__),
    *(_Tensor.share_memory_, _Tensor.is_shared, _Tensor.record_stream),
}


class _Values:
    def __init__(self, make: Callable[[], torch.Tensor]) -> None:
        self.make: Any = make

    @functools.cached_property
    def tensor(self) -> torch.Tensor:
        tensor, self.make = self.make(), None
        return tensor


class Unread(torch.Tensor):
    """To autograd it is a tensor like any other. Below autograd, operators get its values."""

    _source: _Values

    def __new__(
        cls,
        make: Callable[[], torch.Tensor] | _Values,
        shape: Sequence[int],
        strides: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> "Unread":
        tensor = _Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)
        tensor._source = make if isinstance(make, _Values) else _Values(make)
        return tensor

    def __init__(self, *_: Any) -> None:
        pass

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if function in _NEED_MEMORY:
                args = (_read(args[0]).detach().requires_grad_(args[0].requires_grad), *args[1:])
            return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if op is torch.ops.aten.detach.default:
            return cls(first._source, first.shape, first.stride(), first.dtype, first.device)
        # accelerate asks this of every output.
        widens = op is torch.ops.aten._to_copy.default and kwargs.get("dtype") is torch.float32
        if widens and first._source.make and kwargs.keys() <= {"dtype"}:
            make = functools.partial(_widened, first._source.make)
            return cls(make, first.shape, first.stride(), torch.float32, first.device)
        args, kwargs = tree_map_only(cls, _read, (args, kwargs))
        if torch.Tag.inplace_view not in op.tags or not isinstance(first, cls):
            return op(*args, **kwargs)
        first._source = _Values(functools.partial(op, args[0].detach(), *args[1:], **kwargs))
        with no_dispatch():
            changed = _read(first)
            return first.as_strided_(changed.shape, changed.stride(), changed.storage_offset())


def _read(tensor: Unread) -> torch.Tensor:
    return tensor._source.tensor


def _widened(make: Callable[[], torch.Tensor]) -> torch.Tensor:
    with torch.inference_mode(False):
        return make().float()
