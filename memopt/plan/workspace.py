"""The memory that a library call takes for itself, beyond its results.

Each distinct convolution or attention call is tried out on zeros to see; on the CPU with a few
samples only. Where nothing may be run, it is estimated from the operands.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import compat
from ..ir import Form, Op, Program, View, views_in
from ..rewrite.builder import copy_into
from ..rewrite.library import FUSED_LAYERS, materialize
from ..rewrite.sliced_calls import Sliced, in_slices
from ..strides import extent

_measured: dict[Any, int] = {}
_MEASURED_KINDS = ("convolution", "scaled_dot_product", *FUSED_LAYERS)
_FEW_SAMPLES = 8
_MATMULS = (torch.mm, torch.addmm, torch.bmm, torch.baddbmm)
_OTHER_CUBLAS_KINDS = ("addbmm", "mv", "_mm", "linalg", *FUSED_LAYERS)


def of(op: Op, device: torch.device, measure: bool) -> int:
    if op.form not in (Form.ALLOCATES, Form.FILLS):
        return 0
    if isinstance(op.body, Sliced):
        piece = op.body.piece
        results = sum(
            view.nbytes * (4 if at in op.body.summed else piece.form is Form.ALLOCATES)
            for at, view in enumerate(piece.results)
            if view is not None
        )
        return of(piece, device, measure) + results
    named = any(kind in op.name for kind in _MEASURED_KINDS)
    if op.body in _MATMULS or op.body is copy_into or not named:
        return _other_calls(op)
    if op.name in FUSED_LAYERS and not (measure and device.type == "cuda"):
        source, heads = op.args[0], op.args[2 if "layer" in op.name else 4]
        return 8 * source.nbytes + 2 * heads * source.nbytes * source.shape[1] // source.shape[2]
    estimate = _unmeasured_on_cuda if device.type == "cuda" else _unmeasured_on_cpu
    if not measure or (device.type == "cpu" and compat.profiler.profiling()):
        return estimate(op)
    described = materialize((op.args, dict(op.kwargs), op.results), _geometry)
    key = (op.body, repr(described), device, compat.cuda.cudnn_flags(), torch.get_num_threads())
    if key not in _measured:
        try:
            _measured[key] = _on_cuda(op, device) if device.type == "cuda" else _on_cpu(op)
        except torch.OutOfMemoryError:
            return estimate(op)
    return _measured[key]


def calls_cublas(program: Program) -> bool:
    calls = (op for op in program.ops if op.form in (Form.ALLOCATES, Form.FILLS))
    return any(
        op.body in _MATMULS or any(kind in op.name for kind in _OTHER_CUBLAS_KINDS) for op in calls
    )


@functools.cache
def of_cublas(device: torch.device, backward: bool) -> int:
    """What cuBLAS allocates for good on first use; 0 if it already has.

    Backward has a thread, and so a workspace, of its own. Making that one now also keeps it out of
    the middle of a large block.
    """
    forward = of_cublas(device, False) if backward else 0
    before = torch.cuda.memory_allocated(device) - forward
    start_cublas(device, backward)
    return max(0, torch.cuda.memory_allocated(device) - before)


def start_cublas(device: torch.device, backward: bool = False) -> None:
    """Have cuBLAS and cuBLASLt make their workspaces for the current stream."""
    with torch.inference_mode(False), torch.enable_grad(), compat.autograd.without_autocast():
        square = torch.zeros(64, 64, dtype=torch.float16, device=device, requires_grad=backward)
        product = torch.addmm(square[0], square, square).mm(square)
        if backward:
            # cuBLAS warns if it is a thread's first CUDA call, so a plain kernel goes before it.
            torch.autograd.grad(-product, square, torch.zeros_like(product))


@contextlib.contextmanager
def trials() -> Iterator[None]:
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


def _on_cuda(op: Op, device: torch.device) -> int:
    with torch.random.fork_rng([device]), torch.no_grad(), compat.autograd.without_autocast():
        args, kwargs = materialize((op.args, dict(op.kwargs)), _zeros)
        if "scaled_dot_product" in op.name and "backward" in op.name:
            # With dropout it reads the forward's seed, and tracing mistakes its device.
            args = compat.operators.with_argument(op.body, args, "dropout_p", 0.0)
        if op.form is Form.FILLS:
            kwargs["out"] = materialize(op.results[0], _zeros)
        op.body(*args, **kwargs)  # the first call may try out algorithms
        taken = _bytes_taken(lambda: op.body(*args, **kwargs), device)
    results = sum(v.nbytes for v in views_in(op.results)) if op.form is Form.ALLOCATES else 0
    return max(0, taken - results)


def _on_cpu(op: Op) -> int:
    batch = next(views_in(op.args)).shape[0]
    if batch > _FEW_SAMPLES:
        pieces = [in_slices(op, size) for size in (_FEW_SAMPLES // 2, _FEW_SAMPLES)]
        if None in pieces:
            return _unmeasured_on_cpu(op)
        half, few = (_on_cpu(piece.body.piece) for piece in pieces if piece)
        return few + max(0, few - half) * 2 * (batch - _FEW_SAMPLES) // _FEW_SAMPLES
    with torch.random.fork_rng([]), torch.no_grad(), compat.autograd.without_autocast():
        args, kwargs = materialize((op.args, dict(op.kwargs)), _zeros)
        peak = compat.profiler.cpu_peak_bytes(lambda: op.body(*args, **kwargs))
    return max(0, peak - sum(view.nbytes for view in views_in(op.results)))


def _unmeasured_on_cuda(op: Op) -> int:
    operands = [view.nbytes for view in views_in([op.args, op.results])]
    if "convolution" in op.name:
        return 2 * min(operands)
    return 2 * operands[0] if "backward" in op.name else 0  # float32 sums of the query's gradient


def _unmeasured_on_cpu(op: Op) -> int:
    operands = list(views_in([op.args, op.results]))
    sizes = sorted(view.nbytes for view in operands)
    if "convolution" not in op.name:
        return operands[0].nbytes // 2 if "backward" in op.name else 0
    if operands[0].dtype == torch.float64:  # unfolds the input, once for each tap of a 3x3 window
        return 9 * operands[0].nbytes
    return 2 * sizes[0] + (
        sizes[1] if op.body is torch.ops.aten.convolution_backward.default else 0
    )


def _other_calls(op: Op) -> int:
    if op.body in _MATMULS:  # an operand with neither stride 1 is copied
        operands = [view for view in views_in(op.args) if len(view.shape) > 1]
        return sum(view.nbytes for view in operands if 1 not in view.strides[-2:])
    return 0
