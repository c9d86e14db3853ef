"""Plan the submodules that are called from outside `forward`, as by `decode` or by a trainer."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import jit, nn

from .. import compat
from ..compat.interception import handler_of, intercept, release
from .call import in_a_call, user_line
from .coverage import Visit, bytes_in
from .manager import Manager
from .shares import Outside

BYPASSED = (
    "the model's layers are called without its forward. Give optimize the function that calls "
    "them, or call it again if forward has been replaced"
)


class Owner(Protocol):
    manager: Manager | None

    @property
    def module(self) -> nn.Module: ...


@dataclass(frozen=True)
class _Part:
    """Handles the calls of one submodule."""

    owner: weakref.ref[Owner]
    path: str

    def __call__(self, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        owner = None if in_a_call() else self.owner()
        if owner is None or owner.manager is None or not is_a_real_call():
            return call(*args, **kwargs)
        if not _is_layer(module):
            owner.manager.find_cap(owner.module)
            if cap := owner.manager.cap:
                cap.leave_room(_outside(owner.module, module))
            result = owner.manager.of_part(self.path).call(module, module, args, kwargs)
            owner.manager.ledger.coverage.nodes_made = compat.autograd.nodes_made()
            return result
        # A plan for one layer would cost seconds and save nothing.
        result, ledger = call(*args, **kwargs), owner.manager.ledger
        coverage = ledger.coverage
        coverage.add(self.path, Visit(0, bytes_in(result), is_layer=True))
        coverage.nodes_made = compat.autograd.nodes_made()
        if coverage.layers_in_model is None:
            coverage.layers_in_model = sum(map(_is_layer, owner.module.modules()))
        if coverage.layers == coverage.layers_in_model // 2 + 1:
            ledger.count_eager(BYPASSED, user_line())
        return result


def _outside(model: nn.Module, part: nn.Module) -> Outside:
    """The code round a part may make any other weight's gradient, and sum it in float32.

    If the part has that weight too, autograd holds the gradient until the part's has come.
    """
    inside, shared = set(part.modules()), set(part.parameters())
    others = (each for each in model.modules() if each not in inside)
    trained = [w for each in others for w in each.parameters(recurse=False) if w.requires_grad]
    if not (trained and torch.is_grad_enabled()):
        return Outside(runs=True)
    summed = max(each.nbytes + 4 * each.numel() * (each.itemsize < 4) for each in trained)
    return Outside(True, summed, sum(each.nbytes for each in shared.intersection(trained)))


def is_a_real_call() -> bool:
    """Not a trace, nor a checkpoint that repeats an eager forward during backward."""
    tracing = torch.compiler.is_exporting() or compat.callers.fx_is_tracing()
    return not tracing and compat.autograd.backward_id() == -1


def _is_layer(module: nn.Module) -> bool:
    return not _has(module.children()) and _has(module.parameters())


def _has(items: Iterator[Any]) -> bool:
    return next(items, None) is not None


def found_in(model: nn.Module, is_optimized: Callable[[nn.Module], Any]) -> dict[str, nn.Module]:
    """The model's parts, by path. An optimized model inside it looks after its own."""
    inner = (each for each in model.modules() if each is not model and is_optimized(each))
    taken = {model, *(part for each in inner for part in each.modules())}
    return {
        path: part
        for path, part in model.named_modules()
        if part not in taken and _has(part.parameters()) and not isinstance(part, jit.ScriptModule)
    }


def watch(owner: Owner, parts: dict[str, nn.Module]) -> None:
    for path, part in parts.items():
        intercept(part, _Part(weakref.ref(owner), path))


def watched(owner: Owner) -> dict[str, nn.Module]:
    return {
        path: part
        for path, part in owner.module.named_modules()
        if isinstance(handler := handler_of(part), _Part) and handler.owner() is owner
    }


def unwatch(owner: Owner) -> None:
    for part in watched(owner).values():
        release(vars(part))
