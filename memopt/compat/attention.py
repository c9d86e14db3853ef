"""Which of its kernels `scaled_dot_product_attention` takes."""

from typing import Any

import torch
from torch.nn import attention


def enabled_kernels() -> tuple[Any, ...]:
    return tuple(attention._cur_sdpa_kernel_backends(with_priority=True))


def is_fused(*operands: Any, **settings: Any) -> bool:
    """Whether one kernel takes these queries, keys, values and mask."""
    try:
        choice = torch._fused_sdp_choice(*operands, **settings)
    except RuntimeError:  # none does, and the unfused one is turned off
        return False
    return attention.SDPBackend(choice) != attention.SDPBackend.MATH
