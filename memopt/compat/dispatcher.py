"""Stand in front of an ATen operator's kernels, below autograd, autocast and all modes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

# Every call has this key, on any thread, and only factories have a kernel for it.
_KEY = torch._C.DispatchKey.BackendSelect
_BELOW = torch._C._dispatch_keyset_full_after(_KEY)  # type: ignore[attr-defined]

Handler = Callable[[Callable[..., Any], Sequence[Any], dict[str, Any]], Any]


@functools.cache
def _library() -> torch.library.Library:
    return torch.library.Library("aten", "IMPL")


def stand_before(name: str, handler: Handler) -> None:
    """For good. The handler gets the device's own kernel, its arguments and its keywords."""
    packet = getattr(torch.ops.aten, name)
    for overload in packet.overloads():
        operator = getattr(packet, overload)
        _library().impl(operator, _kernel(operator, handler), _KEY.name, with_keyset=True)


def _kernel(operator: Any, handler: Handler) -> Callable[..., Any]:
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return handler(functools.partial(operator.redispatch, keys & _BELOW), args, kwargs)

    # Compiled code runs its products with Dynamo still watching for new frames.
    frames = torch._C._dynamo.eval_frame
    skipped = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(kernel.__code__, skipped)
    return kernel
