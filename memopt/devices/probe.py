"""Learns what a module does to inputs of given shapes, without disturbing the module."""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import module_state
from ..compat.operators import TorchDispatchMode, argument, mutates
from ..compat.tensors import tensor_leaves
from ..driver import install

Signature = tuple[tuple[tuple[int, ...], torch.dtype], ...]  # each input's shape and dtype


class Writes(NamedTuple):
    arguments: list[bool]  # for each input, then each parameter
    buffers: bool


class _Watcher(TorchDispatchMode):
    """Notes the storages that are written to. Versions would miss what goes through `.data`."""

    def __init__(self) -> None:
        super().__init__()
        self.storages: set[torch.UntypedStorage] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, written = op(*args, **kwargs), list[Any]()
        if mutates(op):
            given = tensor_leaves((args, kwargs))
            written = [x for x in given if x is result] or given
        elif argument(op, args, kwargs, "training"):  # batch norm does not declare its writes
            written = [argument(op, args, kwargs, name) for name in ("running_mean", "running_var")]
        self.storages.update(x.untyped_storage() for x in written if x is not None)
        return result


def signature_of(inputs: Iterable[torch.Tensor]) -> Signature:
    return tuple((tuple(x.shape), x.dtype) for x in inputs)


def as_outputs(result: Any) -> list[torch.Tensor]:
    outputs = list(result) if isinstance(result, (tuple, list)) else [result]
    if not all(isinstance(output, torch.Tensor) for output in outputs):
        kinds = ", ".join(type(output).__name__ for output in outputs)
        raise TypeError(f"The module must return a tensor or a sequence of tensors, not {kinds}.")
    return outputs


def output_shapes(
    module: nn.Module, signature: Signature, device: torch.device
) -> list[tuple[int, ...]]:
    with _stand_ins(module, signature, device) as (twin, inputs), torch.no_grad():
        return [tuple(output.shape) for output in as_outputs(twin(*inputs))]


def writes(module: nn.Module, signature: Signature) -> Writes:
    with _stand_ins(module, signature, torch.device("meta")) as (twin, inputs):
        arguments = [x.untyped_storage() for x in (*inputs, *twin.parameters())]
        buffers = {x.untyped_storage() for x in twin.buffers()}
        states = module_state.random_states(twin)
        with _Watcher() as watcher:
            twin(*inputs)
        # On meta tensors only Python's and NumPy's numbers are drawn, which may choose a branch.
        written = {*arguments, *buffers} if module_state.moved_on(states) else watcher.storages
    now = {x.untyped_storage() for x in twin.buffers()}
    return Writes([storage in written for storage in arguments], now != buffers - written)


@contextlib.contextmanager
def _stand_ins(
    module: nn.Module, signature: Signature, device: torch.device
) -> Iterator[tuple[nn.Module, list[torch.Tensor]]]:
    """A copy of the module, and zeros to run it on. On the meta device they take no memory."""
    twins: dict[int, Any] = {}
    for old in module.parameters():
        twins[id(old)] = nn.Parameter(old.detach().to(device, copy=True), requires_grad=False)
    for buffer in module.buffers():
        twins[id(buffer)] = buffer.detach().to(device, copy=True)
    twin = copy.deepcopy(module, twins)
    for part in twin.modules():  # planning this run would be wasted, and warn on meta
        if (optimized := install.installed(part)) is not None:
            install.uninstall(optimized)
    inputs = [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in signature]
    with module_state.revisiting(twin, (), {}):
        yield twin, inputs
