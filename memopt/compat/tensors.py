"""What a tensor is beyond its values, and the one walker of nested values."""

from collections.abc import Callable
from typing import Any

import torch

copy_all = torch._foreach_mul
copy_each = torch._foreach_copy_
add_to_all = torch._foreach_add_


def leaves(value: Any) -> list[Any]:
    return torch.utils._pytree.tree_leaves(value)


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    return torch.utils._pytree.tree_map_only(torch.Tensor, function, value)


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def has_storage(tensor: torch.Tensor) -> bool:
    return torch._C._has_storage(tensor)


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def alias(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, in a tensor that autograd does not take for a view."""
    return torch.ops.aten._unsafe_view.default(tensor, tensor.shape)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is no more than its strides and its memory."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and has_storage(tensor)  # under vmap it has none
        and not (tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor())
    )
