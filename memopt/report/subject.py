"""A stand-in for the user's model and inputs, which can be run and changed freely."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..compat.fake import FakeTensorMode
from ..compat.prediction import KeepingValues
from ..compat.subclasses import is_packed_weight, is_wrapper, parts
from ..compat.tensors import map_tensors, tensor_leaves

Convert = Callable[[torch.Tensor], torch.Tensor]


@dataclass
class Subject:
    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    device: torch.device
    training: bool  # whether a step has gradients enabled
    fake_mode: FakeTensorMode | None  # set where the tensors have shapes but no memory
    only_read: set[int] = field(default_factory=set)  # parameters that a recorded step left alone
    likes: list[tuple[int, int]] = field(default_factory=list)  # its layers that did the same

    @property
    def inputs(self) -> list[torch.Tensor]:
        return tensor_leaves((self.args, self.kwargs))

    @contextlib.contextmanager
    def faking(self) -> Iterator[None]:
        """Where the tensors are fake, new ones are made so too."""
        if self.fake_mode is None:
            yield
            return
        with self.fake_mode, KeepingValues(self.inputs):
            yield

    def forward(self) -> list[torch.Tensor]:
        try:
            with torch.set_grad_enabled(self.training):
                return tensor_leaves(self.model(*self.args, **self.kwargs))
        finally:
            torch.clear_autocast_cache()  # as leaving the caller's `autocast` would

    def backward(self, outputs: list[torch.Tensor]) -> None:
        """From the losses, or else from all."""
        roots = losses(outputs) or [output for output in outputs if output.requires_grad]
        if not roots:
            return
        with torch.autocast(self.device.type, enabled=False), torch.enable_grad():
            # Unlike `sum`, `mean` sends back a dense gradient, as a real loss does.
            torch.autograd.backward([root.mean().real for root in roots])

    def step(self) -> None:
        try:
            self.backward(self.forward())
        finally:
            for tensor in (*self.model.parameters(), *self.inputs):
                tensor.grad = None


def losses(outputs: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Presumably: the scalars that have a backward."""
    return [output for output in outputs if output.requires_grad and output.dim() == 0]


def storage_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """The bytes of their storages, each counted once."""
    plain = (part for t in tensors for part in (parts(t) if is_wrapper(t) else [t]))
    storages = [t.untyped_storage() for t in plain if t.layout == torch.strided]
    return sum({id(storage): storage.nbytes() for storage in storages}.values())


def _like(tensor: torch.Tensor, convert: Convert) -> torch.Tensor:
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(convert(tensor), tensor.requires_grad)
    return convert(tensor).requires_grad_(tensor.requires_grad)


def keeps_data_aside(weight: torch.Tensor) -> bool:
    """Such as its scales, which a plain or a fake copy would lose."""
    in_8_bits = type(weight) is not nn.Parameter and weight.dtype is torch.int8
    return in_8_bits or (is_packed_weight(weight) and is_wrapper(weight))


def _quantised_in(module: nn.Module) -> Iterator[tuple[int, torch.Tensor]]:
    """By id: what a twin gets for weights that keep data aside. It shares their memory."""
    for weight in filter(keeps_data_aside, module.parameters(recurse=False)):
        if is_wrapper(weight):
            yield id(weight), weight
            continue
        # An 8-bit layer's first call moves tensors from the weight to an object beside it.
        yield id(weight), (twin := weight.as_subclass(type(weight)))
        vars(twin).update(vars(weight))
        beside = (getattr(each, "__dict__", {}).values() for each in vars(module).values())
        yield from ((id(x), x) for x in itertools.chain(*beside) if isinstance(x, torch.Tensor))


def converted(value: Any, convert: Convert) -> Any:
    """A copy with converted tensors. One that is given twice, as tokens and labels, stays one."""
    return map_tensors(functools.cache(lambda tensor: _like(tensor, convert)), value)


def twin_of(model: nn.Module, convert: Convert) -> nn.Module:
    """A deep copy with converted tensors. An attribute that cannot be copied is shared."""
    modules = list(model.modules())
    held = [v for m in modules for v in vars(m).values() if isinstance(v, torch.Tensor)]
    tensors = [*model.parameters(), *model.buffers(), *held]
    memo: dict[int, Any] = {key: each for m in modules for key, each in _quantised_in(m)}
    memo |= {id(tensor): _like(tensor, convert) for tensor in tensors if id(tensor) not in memo}
    plain = [module for module in modules if not isinstance(module, torch.jit.ScriptModule)]
    memo |= {id(module): object.__new__(type(module)) for module in plain}
    for module in plain:
        attributes = vars(memo[id(module)])
        for name, value in vars(module).items():
            attributes[name] = value
            with contextlib.suppress(TypeError, RuntimeError):  # a lock, say, or a process group
                attributes[name] = copy.deepcopy(value, memo)
        attributes.pop("_compiled_call_impl", None)  # from `model.compile()`; calls the original
    return copy.deepcopy(model, memo)
