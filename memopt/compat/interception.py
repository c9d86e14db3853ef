"""Hear of a module's calls, whatever its `forward` is, through the slot of `module.compile()`.

The slot suits: PyTorch leaves it out of copies and pickles, and it is no hook.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

_SLOT = "_compiled_call_impl"
_frames = torch._C._dynamo.eval_frame

Handler = Callable[[nn.Module, Callable[..., Any], Any, Any], Any]  # module, call, args, kwargs


class _Interceptor:
    def __init__(self, handler: Handler) -> None:
        self.handler = handler

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # It holds no module, since `nn.DataParallel` gives each replica the original's attributes.
        module = sys._getframe(1).f_locals["self"]
        if _frames.get_eval_frame_callback():  # a compiler is at work, ours or the user's
            return module._call_impl(*args, **kwargs)
        return self.handler(module, module._call_impl, args, kwargs)

    def __bool__(self) -> bool:
        return False  # PEFT asks the slot whether a model is compiled

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # for modules that copy all their attributes, as `nn.LSTM` does


@functools.cache
def _hide_from_dynamo() -> None:
    """Any trace, the user's too, finds the slot empty. This affects only our own class."""
    from torch._dynamo.guards import GuardBuilder
    from torch._dynamo.variables import ConstantVariable
    from torch._dynamo.variables.builder import VariableBuilder

    def as_none(builder: Any, value: _Interceptor) -> Any:
        builder.install_guards(GuardBuilder.TYPE_MATCH)
        return ConstantVariable(None, source=builder.source)  # `create` gives out a shared one

    for traces_numpy in (False, True):
        VariableBuilder._type_dispatch_impl(traces_numpy)[_Interceptor] = as_none
    skipped = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT)
    _frames.set_code_exec_strategy(_Interceptor.__call__.__code__, skipped)


def intercept(module: nn.Module, handler: Handler) -> None:
    """Send `module(...)` to the handler, unless the user has compiled the module."""
    _hide_from_dynamo()
    if isinstance(vars(module).get(_SLOT), _Interceptor | None):
        vars(module)[_SLOT] = _Interceptor(handler)


def handler_of(module: nn.Module) -> Handler | None:
    found = vars(module).get(_SLOT)
    return found.handler if isinstance(found, _Interceptor) else None


def release(attributes: dict[str, Any]) -> None:
    """Undo `intercept`, given the module's attributes."""
    if isinstance(attributes.get(_SLOT), _Interceptor):
        del attributes[_SLOT]
