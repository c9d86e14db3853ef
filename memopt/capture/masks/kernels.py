"""The calls that take the place of `scaled_dot_product_attention`, and choose its kernel.

Each takes that function's arguments, and after the values the keys and values with their heads not
repeated. On real tensors, as when a graph is run eagerly, they call that function.
"""

import contextlib
import enum
import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from ... import compat
from ...ops.spans import span_tables
from .terms import positions

_attention: Any = functional.scaled_dot_product_attention
_TRIAL_LENGTH = 16


class Blind(enum.Enum):
    """What becomes of queries from which all keys are hidden, as in a row padded on the left."""

    SEE_NOTHING = enum.auto()
    SEE_ALL = enum.auto()  # where cuDNN is given a finite number for "hidden"


def fastest_attention(*tensors: torch.Tensor, **settings: Any) -> torch.Tensor:
    """With no square mask, and no dropout, whose random numbers would depend on the kernel."""
    query, key, value, *grouped = tensors
    repeated = grouped[0] is not key and settings.get("attn_mask") is None
    with _suitable_kernels(query):
        if repeated and _trial(_takes_groups, [query, *grouped], _dtype_used(query)):
            return _attention(query, *grouped, **settings | {"enable_gqa": True})
        if settings.get("enable_gqa") and _needs_repeating(query, key, value):
            group = query.shape[1] // key.shape[1]
            key, value = (each.repeat_interleave(group, 1) for each in (key, value))
            settings["enable_gqa"] = False
        return _attention(query, key, value, **settings)


def _needs_repeating(*operands: torch.Tensor) -> bool:
    """Whether only their groups keep a fused kernel from taking them, as in float32 on CUDA."""
    plain = (
        all(each.dim() == 4 for each in operands) and operands[1].shape[1] == operands[2].shape[1]
    )
    return plain and _trial(_is_fused_only_repeated, operands, _dtype_used(operands[0]))


def spanned_attention(
    *tensors: torch.Tensor, causal: bool, blind: str, **settings: Any
) -> torch.Tensor:
    """After the keys and values come the mask's `tables`."""
    query, key, value, *grouped, of_queries, of_keys = tensors
    dtype, mask, scale = _dtype_used(query), settings["attn_mask"], settings.get("scale")
    enable_gqa = bool(settings.get("enable_gqa"))
    eagers = blind_queries(tensors[:3], dtype, enable_gqa)  # the model may have chosen a kernel
    if not compat.fake.is_fake(query) or eagers is not Blind[blind]:
        return _attention(query, key, value, **settings)
    if _trial(_is_fused, tensors[:3], dtype, enable_gqa):
        held = [torch.where(mask, query.new_zeros((), dtype=dtype), -torch.inf)]
    else:
        scores = *query.shape[:3], key.shape[2]
        held = [query.new_empty(scores, dtype=torch.promote_types(dtype, torch.float32))]
    held += [each.detach().to(dtype) for each in (key, value) if key is not grouped[0]]
    operands = [each.to(dtype) for each in (query, *grouped)]
    tables = [each.expand(query.shape[0], -1, -1) for each in (of_queries, of_keys)]
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    causal &= eagers is Blind.SEE_NOTHING
    return torch.ops.memopt.attention(*operands, *tables, held, float(scale), causal)[0]


def tables(
    mask: torch.Tensor,
    shown: Sequence[torch.Tensor],
    compares: str,
    sides: Sequence[tuple[Sequence[torch.Tensor], int]],
    causal: bool,
    blind_see_all: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The spans of a mask that is the and of these terms. Only its shape is read."""
    batch, _, queries, keys = (1, 1, *mask.shape)[-4:]

    def rows(term: torch.Tensor, length: int) -> torch.Tensor:
        return term.reshape(-1, length).expand(batch, length)

    if causal:
        steps = torch.arange(keys, device=mask.device)
        compares, sides = f"{compares} le", [*sides, ((steps, steps), 0)]
    shown = shown or [torch.ones(keys, dtype=torch.bool, device=mask.device)]
    flags = functools.reduce(operator.and_, shown)
    pairs = [positions(*each) for each in sides]
    of_keys = [rows(each, keys) for each, _ in pairs]
    of_queries = [rows(each, queries) for _, each in pairs]
    return span_tables(rows(flags, keys), compares, of_keys, of_queries, blind_see_all)


def blind_queries(
    operands: Sequence[torch.Tensor], dtype: torch.dtype, enable_gqa: bool
) -> Blind | None:
    """In eager, given a mask. None if no fused kernel takes such heads, or for any other result."""
    return _trial(_blind_queries, operands, dtype, enable_gqa)


def _dtype_used(query: torch.Tensor) -> torch.dtype:
    cast = torch.is_autocast_enabled(query.device.type) and query.dtype != torch.float64
    return torch.get_autocast_dtype(query.device.type) if cast else query.dtype


def _suitable_kernels(query: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """cuDNN builds its kernel anew for each shape, which takes longer than a step."""
    enabled = compat.attention.enabled_kernels()
    changing = query.is_cuda and any(isinstance(size, torch.SymInt) for size in query.shape)
    if not changing or SDPBackend.EFFICIENT_ATTENTION not in enabled:
        return contextlib.nullcontext()
    return sdpa_kernel([each for each in enabled if each != SDPBackend.CUDNN_ATTENTION])


def _trial(test: Any, operands: Sequence[torch.Tensor], dtype: torch.dtype, *settings: Any) -> Any:
    """The outcome of a test on small real tensors with the same heads."""
    heads = tuple(tuple(map(compat.symbolic.example, each.shape[1::2])) for each in operands)
    trains = torch.is_grad_enabled() and any(each.requires_grad for each in operands)
    kind = operands[0].device, dtype, heads, trains, compat.attention.enabled_kernels()
    return _outcome(test, kind, settings)


@functools.cache
def _outcome(test: Any, kind: tuple[Any, ...], settings: tuple[Any, ...]) -> Any:
    device, dtype, heads, trains, _ = kind
    shapes = ((1, count, _TRIAL_LENGTH, width) for count, width in heads)
    with (
        compat.fake.outside_tracing(),
        compat.autograd.without_autocast(),
        torch.inference_mode(False),
    ):
        operands = (torch.ones(shape, dtype=dtype, device=device) for shape in shapes)
        return test(*(each.requires_grad_(trains) for each in operands), *settings)


def _takes_groups(*operands: torch.Tensor) -> bool:
    return compat.attention.is_fused(*operands, enable_gqa=True)


def _is_fused_only_repeated(query: torch.Tensor, *grouped: torch.Tensor) -> bool:
    repeated = (each.repeat(1, query.shape[1] // each.shape[1], 1, 1) for each in grouped)
    return not _takes_groups(query, *grouped) and compat.attention.is_fused(query, *repeated)


def _all_hidden(query: torch.Tensor) -> torch.Tensor:
    return query.new_zeros(1, 1, _TRIAL_LENGTH, _TRIAL_LENGTH, dtype=torch.bool)


def _is_fused(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, gqa: bool) -> bool:
    return compat.attention.is_fused(query, key, value, _all_hidden(query), enable_gqa=gqa)


def _blind_queries(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, enable_gqa: bool
) -> Blind | None:
    group = query.shape[1] // key.shape[1]
    if not _is_fused(query, key.repeat(1, group, 1, 1), value.repeat(1, group, 1, 1), False):
        return None
    result = _attention(query, key, value, _all_hidden(query), enable_gqa=enable_gqa).detach()
    if not result.any():
        return Blind.SEE_NOTHING
    return Blind.SEE_ALL if ((result - 1).abs() < 0.1).all() else None  # the values' mean is 1
