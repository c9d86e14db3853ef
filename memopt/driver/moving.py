"""Bring a model under its cap, and back, one module at a time: there are never two copies of it."""

from collections.abc import Collection

import torch
from torch import nn

from .. import compat
from ..errors import BadInput
from ..host import blocks
from ..host.residence import move


def weights_of(model: nn.Module, recurse: bool = True) -> list[torch.Tensor]:
    """The tensors that hold the data of its parameters and buffers."""
    every = (*model.parameters(recurse), *model.buffers(recurse))
    parts = (compat.subclasses.parts(t) if compat.subclasses.is_wrapper(t) else [t] for t in every)
    return [each for group in parts for each in group if each.layout == torch.strided]


def check_movable(model: nn.Module) -> None:
    if compat.fsdp.is_sharded(model):
        raise BadInput(
            "memory= does not work under FSDP, which places the weights itself. Give budget="
        )
    if any(nn.parameter.is_lazy(each) or each.is_meta for each in model.parameters()):
        raise BadInput(
            "memory= needs the model's weights: load them, or run its lazy modules, first"
        )


def bring(model: nn.Module, device: torch.device, leaving: Collection[torch.Tensor]) -> None:
    """Like `model.to(device)`, but these weights, and their gradients, get host memory."""
    plain = [each for each in leaving if compat.tensors.is_plain(each)]
    ids = {id(each) for weight in plain for each in (weight, weight.grad) if each is not None}
    least = min((each.nbytes for each in leaving), default=None)

    def placed(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in ids or blocks.on_host(tensor) or tensor.is_sparse:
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

    def ordinary(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(device, copy=compat.tensors.is_plain(tensor) and blocks.on_host(tensor))

    for module in model.modules():
        compat.memory.convert_own(module, ordinary)
        for each in weights_of(module, recurse=False):
            move([each], to_host=False)
        blocks.release_idle()
