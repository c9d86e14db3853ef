"""What a tensor is beyond its values, and the one walker of nested values."""

import copy
import dataclasses
import operator
from collections import UserDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree as pytree

copy_each = torch._foreach_copy_
add_to_all = torch._foreach_add_


def copy_all(tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """In one launch, and bit for bit: 4-bit weights may be packed in floats that read as NaN."""
    copies = tuple(map(torch.empty_like, tensors))
    copy_each(copies, tuple(tensors))
    return copies


def leaves(value: Any) -> list[Any]:
    """Everything in a pytree, tensor or not."""
    return pytree.tree_leaves(value)


def tensor_leaves(value: Any) -> list[torch.Tensor]:
    """The tensors in a pytree, and in any other mapping, tuple, list or dataclass in it."""
    return list(_walk(value, 0, ()))


def tensors_in(value: Any) -> list[torch.Tensor]:
    """`tensor_leaves`, and the tensors that plain objects hold, such as a distribution's.

    It looks two objects deep, and not into modules. A tensor may be listed more than once.
    """
    return list(_walk(value, 2, ()))


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any, *, share: bool = False) -> Any:
    """A copy of `value`, with `function` applied to its `tensor_leaves`.

    With `share`, a container in which no tensor changed is not copied.
    """
    return _mapped(function, value, share)[0]


def _walk(value: Any, depth: int, parents: tuple[int, ...]) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif id(value) not in parents:
        parents, children = (*parents, id(value)), _children(value).values()
        for child in children:
            yield from _walk(child, depth, parents)
        if depth and hasattr(value, "__dict__") and not isinstance(value, torch.nn.Module):
            walked = {*parents, *map(id, children)}
            others = [each for each in vars(value).values() if id(each) not in walked]
            yield from _walk(others, depth - 1, parents)


def _mapped(function: Callable[[torch.Tensor], Any], value: Any, share: bool) -> tuple[Any, bool]:
    """The new value, and whether it differs. Dynamo cannot compare containers with `is`."""
    if isinstance(value, torch.Tensor):
        return (new := function(value)), new is not value
    changes = {}
    for key, child in _children(value).items():
        new, differs = _mapped(function, child, share)
        if differs:
            changes[key] = new
    if changes or (not share and (_is_dataclass(value) or _pytree_node(value))):
        return _replaced(value, changes), True
    return value, False


def _is_dataclass(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__")


def _pytree_node(value: Any) -> pytree.NodeDef | None:
    """None for a dataclass too, since pytree's copy would lose what was added to it later."""
    return (
        None if _is_dataclass(value) else pytree.SUPPORTED_NODES.get(pytree._get_node_type(value))
    )


def _children(value: Any) -> dict[Any, Any]:
    """What a container holds, by position, key or name."""
    if isinstance(value, PackedSequence):  # its batch_sizes describe it, and stay on the host
        return {index: value[index] for index in (0, 2, 3)}
    if (node := _pytree_node(value)) is not None:
        return dict(enumerate(node.flatten_fn(value)[0]))
    if isinstance(value, (tuple, list)):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return dict(value.items())
    if _is_dataclass(value):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return {}


def _replaced(value: Any, changes: dict[Any, Any]) -> Any:
    """A copy of a container, with some of its `_children` changed."""
    if (node := _pytree_node(value)) is not None:
        items, context = node.flatten_fn(value)
        return node.unflatten_fn([changes.get(n, item) for n, item in enumerate(items)], context)
    if isinstance(value, (tuple, list)):
        return type(value)([changes.get(n, item) for n, item in enumerate(value)])
    # A shallow copy keeps what the constructor would not, but Dynamo cannot trace it.
    compiling = torch.compiler.is_compiling()
    if compiling and _is_dataclass(value):
        return dataclasses.replace(value, **changes)
    if isinstance(value, Mapping) and (compiling or not isinstance(value, (dict, UserDict))):
        return type(value)({**value, **changes})  # type: ignore[call-arg]
    result = copy.copy(value)
    for key, item in changes.items():
        if isinstance(result, (dict, UserDict)):
            result[key] = item
        else:
            object.__setattr__(result, key, item)  # frozen dataclasses too
    return result


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def versions(tensors: Collection[torch.Tensor]) -> list[int]:
    """Of a model's many weights, with no Python for each."""
    try:
        return list(map(operator.attrgetter("_version"), tensors))
    except RuntimeError:  # an inference tensor has none
        return list(map(version, tensors))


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
