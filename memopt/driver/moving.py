"""Bring a model under its cap, and back, one module at a time: there are never two copies of it."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import nn

from .. import compat
from ..errors import BadInput
from ..host import blocks
from ..host.residence import move


def weights_of(model: nn.Module, recurse: bool = True) -> list[torch.Tensor]:
    """The tensors that hold the data of its parameters and buffers."""
    every = compat.memory.held_by(model, recurse)
    return [each for tensor in every for each in data_of(tensor)]


def data_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    parts = compat.subclasses.parts(tensor) if compat.subclasses.is_wrapper(tensor) else [tensor]
    return [each for each in parts if each.layout == torch.strided]


def check_movable(model: nn.Module) -> None:
    if compat.fsdp.is_sharded(model):
        raise BadInput(
            "memory= does not work under FSDP, which places the weights itself. Give budget="
        )
    if any(nn.parameter.is_lazy(each) or each.is_meta for each in model.parameters()):
        raise BadInput(
            "memory= needs the model's weights: load them, or run its lazy modules, first"
        )


class Leaving(NamedTuple):
    """Weights that are to get host memory. Holding a quantised one's parts would keep its old."""

    ids: set[int]  # with their gradients'
    least: int | None  # bytes

    @classmethod
    def of(cls, weights: Collection[torch.Tensor]) -> "Leaving":
        plain = [each for each in weights if compat.tensors.is_plain(each)]
        ids = {id(each) for weight in plain for each in (weight, weight.grad) if each is not None}
        return cls(ids, min((each.nbytes for each in weights), default=None))


def bring(model: nn.Module, device: torch.device, leaving: Leaving) -> None:
    """Like `model.to(device)`, but some weights, and their gradients, get host memory."""
    ids, least = leaving

    def placed(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in ids or tensor.is_sparse:
            return _ordinary(tensor, device)
        if blocks.on_host(tensor):
            return tensor.to(device)
        return blocks.empty_like(tensor, device).copy_(tensor)

    for module in model.modules():
        compat.memory.convert_own(module, placed)
        # Quantised weights move themselves, and some are only packed as they do.
        packed = not all(map(compat.tensors.is_plain, module.parameters(recurse=False)))
        for each in weights_of(module, recurse=False) if packed and least else ():
            if each.nbytes >= (least or 0) // 4:
                move([each], to_host=True)


def take_back(model: nn.Module, device: torch.device) -> None:
    """Into ordinary memory of that device."""
    for module in model.modules():
        compat.memory.convert_own(module, lambda tensor: _ordinary(tensor, device))
        for each in weights_of(module, recurse=False):
            move([each], to_host=False)
        blocks.release_idle()


def _ordinary(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if compat.tensors.is_plain(tensor) and blocks.on_host(tensor):
        return tensor.to(device, copy=True)
    return tensor.to(device)  # quantised weights take no `copy`
