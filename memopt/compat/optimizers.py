"""What `torch.optim` does round an optimizer's own code."""

import contextlib
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils import _python_dispatch

from .patching import wrap

Mode = _python_dispatch.TorchDispatchMode
Around = Callable[[Any], contextlib.AbstractContextManager[Any]]


def without_hooks(optimizer: Optimizer) -> Callable[..., Any]:
    """The class's `step`, which takes the optimizer."""
    step: Any = type(optimizer).step
    return step.__wrapped__ if getattr(step, "hooked", False) else step


def stand_in(optimizer: Optimizer, groups: list[dict[str, Any]], state: Any) -> Optimizer:
    """With the same settings. Copying would go through `__setstate__`, and lose a loss scale."""
    other = object.__new__(type(optimizer))
    vars(other).update(vars(optimizer), param_groups=groups, state=state)
    return other


class RunningStep:
    """Made in a hook before a step. Calling it tells whether this thread is still in that step."""

    def __init__(self) -> None:
        self._frame = next(_steps())

    def __call__(self) -> bool:
        return self._frame in _steps()

    def is_ending(self) -> bool:
        """In a hook after a step: whether it is that one, and not one of a base class within it."""
        return next(_steps()) is self._frame


def _steps() -> Iterator[FrameType]:
    source = Optimizer.profile_hook_step.__code__.co_filename
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return (f for f in frames if f.f_code.co_filename == source and f.f_code.co_name == "wrapper")


def is_innermost(mode: Any) -> bool:
    return _python_dispatch._get_current_dispatch_mode() is mode


@contextlib.contextmanager
def suspended(mode: Any) -> Iterator[None]:
    with (
        _python_dispatch._pop_mode_temporarily() if is_innermost(mode) else contextlib.nullcontext()
    ):
        yield


def wrap_loading(around: Around) -> None:
    """For good. `load_state_dict` has hooks only for one optimizer, which may not exist yet."""
    _wrap(Optimizer, "load_state_dict", lambda optimizer, *_, **__: around(optimizer))


def wrap_making(around: Around) -> None:
    """Round the constructor of each optimizer's class, also of those that are yet to be defined."""
    seen = weakref.WeakSet[type]()

    def include(kind: type[Optimizer]) -> None:
        if "__init__" in vars(kind) and kind not in seen:
            seen.add(kind)
            _wrap(kind, "__init__", lambda optimizer, *_, **__: around(optimizer))
        for subclass in kind.__subclasses__():
            include(subclass)

    def defined(kind: Any, **options: Any) -> None:
        super(Optimizer, kind).__init_subclass__(**options)
        include(kind)

    for each in Optimizer.__subclasses__():
        include(each)
    Optimizer.__init_subclass__ = classmethod(defined)  # type: ignore[assignment, method-assign]


def wrap_bucketing(around: Around, piece: Callable[[Any], int | None]) -> None:
    """DistributedDataParallel makes buckets as large as all gradients, and later once again.

    Before that it broadcasts the module's weights, joined in pieces of the size that `piece` gives.
    """
    parallel: Any = torch.nn.parallel.distributed
    for name in ("_ddp_init_helper", "_pre_forward"):
        _wrap(parallel.DistributedDataParallel, name, lambda ddp, *_, **__: around(ddp.module))
    stock = parallel._sync_module_states

    def broadcast(*, module: Any, broadcast_bucket_size: int, **options: Any) -> None:
        size = min(broadcast_bucket_size, piece(module) or broadcast_bucket_size)
        stock(module=module, broadcast_bucket_size=size, **options)

    parallel._sync_module_states = broadcast


def _wrap(kind: type, name: str, context: Callable[..., Any]) -> None:
    def within(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with context(*args, **kwargs):
            return stock(*args, **kwargs)

    wrap(kind, name, within)
