"""Tensors with no values: fake ones, and plain ones with no memory."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch.utils import _python_dispatch

from .autograd import without_autocast
from .patching import replaced

FakeTensor = fake_tensor.FakeTensor
FakeTensorMode = fake_tensor.FakeTensorMode
NEEDS_DATA = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedFakeTensorException,
    fake_tensor.UnsupportedOperatorException,
    NotImplementedError,
)
is_fake = fake_tensor.is_fake


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """Operators run their own kernels on real tensors, with none of tracing's stand-ins."""
    with _python_dispatch._disable_current_modes(), torch._C._DisablePythonDispatcher():
        yield


@contextlib.contextmanager
def quiet(logger: str = fake_tensor.__name__) -> Iterator[None]:
    """An operator that fails on fake tensors would log its traceback, as well as raise."""
    with replaced(logging.getLogger(logger), "disabled", True):
        yield


def call(like: Any, op: Any, build: Callable[[], tuple[Any, Any]]) -> Any:
    """Call `op` on the fake arguments that `build` makes, in the mode of the fake tensor `like`."""
    with like.fake_mode, torch.no_grad(), without_autocast():
        args, kwargs = build()
        return op(*args, **kwargs)


class _Computed(torch.autograd.Function):
    """Makes a tensor a non-leaf, which a graph may change in place, without reading it."""

    @staticmethod
    def forward(context: Any, anchor: torch.Tensor, boxed: list[torch.Tensor]) -> torch.Tensor:
        return boxed[0]


@functools.cache
def _anchor(device: torch.device) -> torch.Tensor:
    return torch.empty(1, device=device)


def _over_nothing(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    # A storage of no bytes would be traced as one, so this claims a size, at a dummy's address.
    address, nbytes = _anchor(device).data_ptr(), like.untyped_storage().nbytes()
    storage = torch._C._construct_storage_from_data_pointer(address, device, nbytes)
    tensor = torch.empty(0, dtype=like.dtype, device=device)
    return tensor.set_(storage, int(like.storage_offset()), like.shape, like.stride())


def hollow(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A plain tensor with no memory behind it. It can be traced, and to read it raises."""
    tensor = _over_nothing(like, device)
    storage = tensor.untyped_storage()._cdata
    torch._C._set_storage_data_ptr_access_error_msg(storage, "memopt's example has no values")
    return tensor


def hollow_example(fake: torch.Tensor) -> torch.Tensor:
    """Inside a Dynamo backend: a plain tensor like this input, with no memory behind it.

    It can be traced. To read it is to crash.
    """
    tensor = _over_nothing(fake, fake.device)
    if isinstance(fake, torch.nn.Parameter):
        tensor = torch.nn.Parameter(tensor, fake.requires_grad)
    elif fake.is_leaf:
        tensor.requires_grad_(fake.requires_grad)
    else:
        with torch.enable_grad():
            tensor = _Computed.apply(torch.empty(0, requires_grad=True), [tensor])
    contexts = torch._guards.TracingContext.get().tensor_to_context
    if fake in contexts:
        contexts[tensor] = contexts[fake]  # which says that its shape is static
    return tensor
