"""cuBLAS's workspaces, which it takes for good at its first call on each thread and stream."""

import functools

import torch

from .. import compat
from ..plan.machine import CUBLAS_BYTES


def cublas_bytes(device: torch.device, backward: bool) -> int:
    """What cuBLAS allocates for good on first use; 0 if it already has."""
    try:
        return _measured(device, backward)
    except torch.OutOfMemoryError:  # no plan will fit either, and the planner says what would
        return CUBLAS_BYTES * (1 + backward)


@functools.cache
def _measured(device: torch.device, backward: bool) -> int:
    """Backward has a thread, and so a workspace, of its own.

    Making that one now also keeps it out of the middle of a large block.
    """
    forward = _measured(device, False) if backward else 0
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
