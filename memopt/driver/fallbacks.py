"""Why a call cannot be planned, whatever its graphs are."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .. import compat

DECODING = "decoding with a key-value cache has new shapes at every token"


def is_lazy(module: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers())))


def reason_not_to_plan() -> str | None:
    """What in the caller's context rules a plan out, if anything."""
    if torch.is_grad_enabled() and compat.autograd.saved_tensor_hooks_active():
        return "saved-tensor hooks (an outer checkpoint or save_on_cpu) manage this call's memory"
    return compat.callers.reason_not_to_trace()


def reason_in(kwargs: Mapping[str, Any]) -> str | None:
    decodes = not torch.is_grad_enabled() and any(map(_is_filled_cache, kwargs.values()))
    return DECODING if decodes else None


def _is_filled_cache(value: Any) -> bool:
    """Hugging Face's caches come under several keywords, so they are known by a method."""
    try:
        return hasattr(value, "get_seq_length") and bool(value.get_seq_length() > 0)
    except ValueError:  # one that holds only recurrent states has no length
        return True
