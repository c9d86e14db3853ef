"""Which of its kernels `scaled_dot_product_attention` takes."""

from typing import Any

import torch
from torch.nn import attention


def enabled_kernels() -> tuple[Any, ...]:
    return tuple(attention._cur_sdpa_kernel_backends(with_priority=True))


def kernel_for(*operands: torch.Tensor) -> str:
    """Its name, for these queries, keys, values and mask."""
    return attention.SDPBackend(torch._fused_sdp_choice(*operands)).name  # type: ignore[arg-type]
