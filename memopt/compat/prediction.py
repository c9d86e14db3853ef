"""Make a run on fake tensors more like the real one that it stands for."""

import contextlib
import gc
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import in_kernel_invocation_manager
from torch.utils._python_dispatch import TorchDispatchMode

from .checkpoints import _REGION
from .fake import NEEDS_DATA, FakeTensor, is_fake, outside_tracing
from .operators import mutates
from .tensors import is_plain, tensor_leaves

aten = torch.ops.aten
_MOST_VALUES = 1 << 21
# Half of a transformer's calls. The fake mode's cache takes longer than their own kernels do.
_PLAIN_VIEWS = {aten.t.default, aten.view.default, aten._unsafe_view.default, aten.detach.default}


def is_bookkeeping(tensor: torch.Tensor) -> bool:
    """Whether it is like token ids, positions or a padding mask: whole numbers, and few of them."""
    return tensor.dtype in (torch.int64, torch.int32, torch.bool) and tensor.numel() <= _MOST_VALUES


class KeepingValues(TorchDispatchMode):
    """Inside a fake mode: bookkeeping that comes from these tensors, or from `arange`, is real.

    A model reads it to choose its path. Hugging Face's make no square mask if nothing is padded.
    """

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._real = weakref.WeakSet(each.untyped_storage() for each in filter(is_plain, tensors))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op in _PLAIN_VIEWS and type(x := args[0]) is FakeTensor and x.constant is None:
            with in_kernel_invocation_manager(x.fake_mode), outside_tracing():
                return FakeTensor(x.fake_mode, op(*args, **kwargs), x.fake_device)
        if op.namespace != "aten" or (args and is_fake(args[0])):
            return op(*args, **kwargs)
        given = tensor_leaves((args, kwargs))
        storages = [each.untyped_storage() for each in filter(is_plain, given)]
        known = len(storages) == len(given) and all(each in self._real for each in storages)
        drawn = torch.Tag.nondeterministic_seeded in op.tags
        if drawn or not (known and (given or op.overloadpacket is aten.arange)):
            if mutates(op) and storages:
                self._real.discard(storages[0])
            return op(*args, **kwargs)
        with contextlib.suppress(*NEEDS_DATA):
            if not all(map(is_bookkeeping, tensor_leaves(fake := op(*args, **kwargs)))):
                return fake
        with outside_tracing():
            result = op(*args, **kwargs)
        self._real.update(each.untyped_storage() for each in tensor_leaves(result))
        return result


def _dropout(x: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    if is_fake(x) and train and 0 < p < 1:
        return aten.native_dropout(x, p, train)[0]
    return aten.dropout.default.decompose(x, p, train)


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **more: Any,
) -> torch.Tensor:
    plain_mask = attn_mask is None or not attn_mask.requires_grad
    if not (is_fake(query) and dropout_p and query.dim() == 4 and plain_mask):
        operands = query, key, value, attn_mask, dropout_p, is_causal
        return aten.scaled_dot_product_attention.default.decompose(*operands, **more)
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), -torch.inf)
    fused = aten._scaled_dot_product_flash_attention_for_cpu
    settings = {"attn_mask": attn_mask, "scale": more.get("scale")}
    return fused(query, key, value, dropout_p, is_causal, **settings)[0]


@contextlib.contextmanager
def dropout_as_on_a_card() -> Iterator[None]:
    """For fake tensors on the CPU: dropout saves a byte an element, and attention stays fused."""
    kernels = {
        aten.dropout.default: _dropout,
        aten.scaled_dot_product_attention.default: _attention,
    }
    with contextlib.ExitStack() as stack:
        for op in kernels:  # tracing remembers which kernel it found
            stack.callback(op._dispatch_cache.clear)
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        for op, kernel in kernels.items():
            library.impl(op, kernel, "AutogradCPU")
            op._dispatch_cache.clear()
        yield


def trace_like(tensor: torch.Tensor, example: torch.Tensor) -> None:
    """Inside a backend: a tensor that Dynamo has not seen would have all its sizes left open."""
    contexts = torch._guards.TracingContext.get().tensor_to_context
    if example in contexts:
        contexts[tensor] = contexts[example]


def put_in_region(node: torch.fx.Node, number: int) -> None:
    """Of checkpointing, as `region_of` tells them."""
    node.meta["custom"] = node.meta.get("custom", {}) | {_REGION: number}


def skip_last_sweeps() -> None:
    """At exit. Python would spend seconds on what a large capture left, only to free it."""
    from torch._dynamo.utils import CleanupManager

    CleanupManager.instance.clear()  # its callbacks would run after their module is gone
    gc.freeze()


def leave_open(tensor: torch.Tensor, dim: int) -> None:
    """Have Dynamo trace it with this size symbolic, unless the model's code fixes it."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)
