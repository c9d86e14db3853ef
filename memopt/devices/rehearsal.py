"""Learns what a module does to inputs of given shapes, without disturbing the module."""

import copy
import itertools
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import torch_internals as internals
from ..driver import install

Signature = tuple[tuple[tuple[int, ...], torch.dtype], ...]  # each input's shape and dtype


class Rehearsal(NamedTuple):
    shapes: list[tuple[int, ...]]
    overwrites: list[bool]  # for each input, then each parameter


def as_outputs(result: Any) -> list[torch.Tensor]:
    outputs = list(result) if isinstance(result, (tuple, list)) else [result]
    if not all(isinstance(output, torch.Tensor) for output in outputs):
        kinds = ", ".join(type(output).__name__ for output in outputs)
        raise TypeError(f"The module must return a tensor or a sequence of tensors, not {kinds}.")
    return outputs


def rehearse(module: nn.Module, signature: Signature, device: torch.device) -> Rehearsal:
    """Run a copy of the module on zeros. On the meta device that takes no memory."""
    with torch.inference_mode(False), torch.no_grad():  # inference tensors count no versions
        twins: dict[int, Any] = {}
        for old in module.parameters():
            twins[id(old)] = nn.Parameter(old.to(device, copy=True), requires_grad=False)
        for buffer in module.buffers():
            twins[id(buffer)] = buffer.to(device, copy=True)
        twin = copy.deepcopy(module, twins)
        for part in twin.modules():  # planning a rehearsal would be wasted, and warn on meta
            if (optimized := install.installed(part)) is not None:
                install.uninstall(optimized)
        inputs = [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in signature]
        watched = list(itertools.chain(inputs, twin.parameters()))
        before = [internals.version(tensor) for tensor in watched]
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            outputs = as_outputs(twin(*inputs))
    return Rehearsal(
        [tuple(output.shape) for output in outputs],
        [internals.version(tensor) != old for tensor, old in zip(watched, before)],
    )
