"""Moves every tensor in a nested value to a device, differentiably."""

from typing import Any

import torch

from ..compat.tensors import map_tensors
from .addresses import addressable
from .transfer import copy_


def move(value: Any, device: torch.device) -> Any:
    """Return `value` with its tensors on `device`. What is there already is not copied."""
    moved: dict[torch.Tensor, torch.Tensor] = {}

    def bring(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device == device or tensor.is_meta:
            return tensor
        if tensor not in moved:  # a tensor given twice stays one tensor
            moved[tensor] = _move_tensor(tensor, device)
        return moved[tensor]

    return map_tensors(bring, value, share=True)


def _move_tensor(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return tensor.to(device)
    if not addressable(tensor) or tensor.is_quantized:
        return tensor.to(device)
    if tensor.requires_grad and torch.is_grad_enabled():
        return Move.apply(tensor, device)
    return Move.forward(tensor, device)


class Move(torch.autograd.Function):
    """Copies a tensor to a device, and its gradient back to where the tensor is."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        return copy_(torch.empty_like(tensor, device=device), tensor)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[torch.Tensor, torch.device], output: Any) -> None:
        ctx.source, ctx.target = inputs[0].device, inputs[1]

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _move_tensor(grads[0], ctx.source), None

    @staticmethod
    def jvp(ctx: Any, *tangents: torch.Tensor) -> torch.Tensor:
        return _move_tensor(tangents[0], ctx.target)
