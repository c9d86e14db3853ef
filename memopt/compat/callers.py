"""Who is calling a model, and in what context."""

import os
import types
from typing import Any

import torch
from torch import fx

# Where the code is not the user's.
MEMOPT = os.path.dirname(os.path.dirname(__file__)) + os.sep
LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, MEMOPT, "<")


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def fx_is_tracing() -> bool:
    if not fx._symbolic_trace.is_fx_symbolic_tracing():
        return False
    from torch._dynamo.convert_frame import compile_lock

    with compile_lock:  # on 2.11 the flag is also up while another thread compiles
        return fx._symbolic_trace.is_fx_symbolic_tracing()


def reason_not_to_trace() -> str | None:
    """What in the caller's context a traced graph would bypass, if anything."""
    hooks = torch.nn.modules.module
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform is active"
    if torch.autograd.forward_ad._current_level >= 0:
        return "forward-mode autograd is active"
    if torch._C._len_torch_dispatch_stack():
        return "a TorchDispatchMode is active"
    if torch._C._is_tracing() or fx_is_tracing():
        return "torch.jit or torch.fx is tracing"
    if (
        hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
    ):
        return "a global module hook is registered"
    return None


def calling_module(frame: types.FrameType | None) -> torch.nn.Module | None:
    """The module whose `__call__` led to this frame, with only memopt and PyTorch in between."""
    while frame is not None and frame.f_code.co_filename.startswith(LIBRARIES):
        if frame.f_code is torch.nn.Module._call_impl.__code__:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def gradient_hooks(module: torch.nn.Module) -> list[int]:
    """The keys of Hugging Face's hooks that make a module's result require a gradient."""
    names = {key: getattr(hook, "__name__", "") for key, hook in module._forward_hooks.items()}
    return [key for key, name in names.items() if name == "make_inputs_require_grads"]


def drop_repeated_hooks(module: torch.nn.Module) -> None:
    """One more is added whenever checkpointing is turned on, which TRL does in every step.

    They all do the same, but each count of them would be traced anew. The oldest is kept: its
    handle has been overwritten, so nobody will remove it.
    """
    for key in gradient_hooks(module)[1:]:
        del module._forward_hooks[key]


def through_pre_hooks(module: torch.nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    """The arguments that `forward` would get from `module(...)`, if there are hooks in between."""
    for key, hook in module._forward_pre_hooks.items():
        if key in module._forward_pre_hooks_with_kwargs:
            args, kwargs = hook(module, args, kwargs) or (args, kwargs)
        elif (changed := hook(module, args)) is not None:
            args = changed if isinstance(changed, tuple) else (changed,)
    return (args, kwargs) if module._forward_pre_hooks else None
