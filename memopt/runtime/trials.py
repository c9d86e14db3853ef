"""Try a library call out on zeros, to see how much memory it takes beyond its results.

Each distinct call is tried once; on the CPU with a few samples only.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import compat
from ..ir import Form, Op, View, map_views, views_in
from ..ir.strides import extent
from ..ops.slices import first_samples

_FEW_SAMPLES = 8
_measured: dict[Any, int | None] = {}


def workspace(op: Op) -> int | None:
    """None if it cannot be tried now."""
    device = op.operands[0].device
    if device.type == "cpu" and compat.profiler.profiling():
        return None
    described = repr(map_views((op.args, op.kwargs, op.results), _geometry))
    key = op.kind.run, described, device, compat.cuda.cudnn_flags(), torch.get_num_threads()
    if key not in _measured:
        with contextlib.suppress(torch.OutOfMemoryError):
            _measured[key] = _on_cuda(op, device) if device.type == "cuda" else _on_cpu(op)
    return _measured.get(key)


@contextlib.contextmanager
def cleaned_up() -> Iterator[None]:
    """Release the blocks of any calls measured meanwhile, which would otherwise stay reserved."""
    before = len(_measured)
    yield
    if len(_measured) > before and torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def _geometry(view: View) -> tuple[Any, ...]:
    return view.dtype, view.shape, view.strides


def _zeros(view: View) -> torch.Tensor:
    flat = torch.zeros(extent(view.shape, view.strides), dtype=view.dtype, device=view.device)
    return flat.as_strided(view.shape, view.strides)


def _bytes_taken(call: Callable[[], Any], device: torch.device) -> int:
    """The peak that the user may be watching stays as it was."""
    if torch.cuda.get_allocator_backend() == "native":
        stats = functools.partial(torch.cuda.memory_stats_as_nested_dict, device)
        before = stats()["requested_bytes"]["all"]["allocated"]
        call()
        return stats()["requested_bytes"]["all"]["allocated"] - before
    # cudaMallocAsync keeps no running total, and its peak can be put back only by reaching it.
    before, watched = torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    call()
    taken = torch.cuda.max_memory_allocated(device) - before
    with contextlib.suppress(torch.OutOfMemoryError):
        torch.empty(max(0, watched - before), dtype=torch.uint8, device=device)
    return taken


@contextlib.contextmanager
def _on_zeros(op: Op, gpus: list[torch.device]) -> Iterator[Callable[[], Any]]:
    with torch.random.fork_rng(gpus), torch.no_grad(), compat.autograd.without_autocast():
        out = {"out": op.results[0]} if op.form is Form.FILLS else {}
        args, kwargs = map_views((op.args, {**op.kwargs, **out}), _zeros)
        yield functools.partial(op.kind.run, *args, **kwargs)


def _beyond_results(op: Op, taken: int) -> int:
    results = views_in(op.results) if op.form is Form.ALLOCATES else []
    return max(0, taken - sum(view.nbytes for view in results))


def _on_cuda(op: Op, device: torch.device) -> int:
    with _on_zeros(op, [device]) as call:
        call()  # the first may try out algorithms
        return _beyond_results(op, _bytes_taken(call, device))


def _on_cpu(op: Op) -> int | None:
    def tried(op: Op) -> int:
        with _on_zeros(op, []) as call:
            return _beyond_results(op, compat.profiler.cpu_peak_bytes(call))

    if (batch := op.operands[0].shape[0]) <= _FEW_SAMPLES:
        return tried(op)
    pieces = [first_samples(op, count) for count in (_FEW_SAMPLES // 2, _FEW_SAMPLES)]
    if None in pieces:
        return None
    half, few = (tried(piece) for piece in pieces if piece)
    return few + max(0, few - half) * 2 * (batch - _FEW_SAMPLES) // _FEW_SAMPLES
