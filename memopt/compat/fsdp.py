"""Whether FSDP shards a model, and what FSDP2 holds during a step beyond the shards."""

import sys
from typing import Any

from torch import nn


def is_sharded(model: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    kinds = (fsdp.FSDPModule, fsdp.FullyShardedDataParallel) if fsdp else ()
    return any(isinstance(each, kinds) for each in model.modules())


def gathered_bytes(model: nn.Module) -> int:
    """The weights that stay gathered, and the buffers of those that take turns.

    In backward one group is gathered, the next is on its way, and the gradients of this one and
    the last are being reduced from copies.
    """
    fsdp = sys.modules.get("torch.distributed.fsdp")
    modules = [m for m in model.modules() if isinstance(m, fsdp.FSDPModule)] if fsdp else []
    groups = dict.fromkeys(group for module in modules for group in _groups(module))
    staying = [_nbytes(group) for group in groups if not group._reshard_after_forward]
    passing = max((_nbytes(group) for group in groups if group._reshard_after_forward), default=0)
    return sum(staying) + max(4 * passing, passing + max(staying, default=0))


def _groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    several = getattr(state, "_fsdp_param_groups", None)  # torch 2.11 has one at most
    return list(filter(None, [state._fsdp_param_group])) if several is None else several


def _nbytes(group: Any) -> int:
    dtypes = (getattr(p, "param_dtype", None) or p.sharded_param.dtype for p in group.fsdp_params)
    return sum(p._orig_size.numel() * dtype.itemsize for p, dtype in zip(group.fsdp_params, dtypes))
