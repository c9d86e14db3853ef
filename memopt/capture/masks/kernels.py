"""Attention's kernels, where memopt chooses them: for changing sizes, and for padded rows.

`scaled_dot_product_attention` refuses a mask beside `is_causal`, but the fused kernels behind it
take both, with a bias of one number a key. One is used only if, in a small trial, it gives what
the square mask gives.
"""

import contextlib
import functools
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from ... import compat

aten = torch.ops.aten
_attention: Any = functional.scaled_dot_product_attention
_ALIGNMENT = 16  # of a bias's rows
_TRIAL_LENGTH = 150  # several of a kernel's tiles, and a ragged end


def _on_cpu(*tensors: torch.Tensor, scale: Any) -> torch.Tensor:
    *operands, bias = tensors
    attend = aten._scaled_dot_product_flash_attention_for_cpu
    return attend(*operands, 0.0, True, attn_mask=bias, scale=scale)[0]


def _on_cuda(attend: Any, *tensors: torch.Tensor, scale: Any) -> torch.Tensor:
    *operands, bias = tensors
    trains = torch.is_grad_enabled() and any(each.requires_grad for each in operands)
    length = bias.shape[-1]
    bias = functional.pad(bias, (0, _ALIGNMENT - length % _ALIGNMENT))[..., :length]
    bias = bias.expand(*operands[0].shape[:3], length)
    return attend(*operands, bias, trains, 0.0, True, scale=scale)[0]


_KERNELS: dict[tuple[str, str], Any] = {
    ("cpu", "FLASH_ATTENTION"): _on_cpu,
    ("cuda", "CUDNN_ATTENTION"): functools.partial(
        _on_cuda, aten._scaled_dot_product_cudnn_attention
    ),
    ("cuda", "EFFICIENT_ATTENTION"): functools.partial(
        _on_cuda, aten._scaled_dot_product_efficient_attention
    ),
}


def padded_causal_attention(*tensors: torch.Tensor, scale: Any = None) -> torch.Tensor:
    """Takes queries, keys, values, the keys that may be seen, and the whole square mask."""
    *operands, keys, mask = tensors
    device = mask.device
    if torch.is_autocast_enabled(device.type) and operands[0].dtype != torch.float64:
        operands = [each.to(torch.get_autocast_dtype(device.type)) for each in operands]
    heads = tuple(tuple(map(compat.symbolic.example, each.shape[1::2])) for each in operands)
    with compat.fake.outside_tracing(), compat.autograd.without_autocast():
        enabled, changing = compat.attention.enabled_kernels(), _changes(operands[0])
        kernel = _kernel_for(device, operands[0].dtype, heads, enabled, changing)
    if kernel is None or any(each.stride(-1) != 1 for each in operands):
        return _attention(*operands, mask, scale=scale)
    return kernel(*operands, _as_bias(keys, operands[0]), scale=scale)


def unmasked_attention(query: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Without dropout, whose random numbers would depend on the kernel."""
    with _suitable_kernels(_changes(query)):
        return _attention(query, *args, **kwargs)


def _changes(query: torch.Tensor) -> bool:
    return query.is_cuda and any(isinstance(size, torch.SymInt) for size in query.shape)


def _suitable_kernels(changing: bool) -> contextlib.AbstractContextManager[Any]:
    """cuDNN builds its kernel anew for each shape, which takes longer than a step."""
    enabled = compat.attention.enabled_kernels()
    if not changing or SDPBackend.EFFICIENT_ATTENTION not in enabled:
        return contextlib.nullcontext()
    return sdpa_kernel([each for each in enabled if each != SDPBackend.CUDNN_ATTENTION])


def _as_bias(keys: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    keys = keys.expand(query.shape[0], 1, 1, query.shape[2])
    return query.new_zeros(keys.shape).masked_fill(~keys, -torch.inf)


@functools.cache
def _kernel_for(
    device: torch.device, dtype: torch.dtype, heads: Any, enabled: Any, changing: bool
) -> Any:
    """The kernel that suits the square mask, if it passes the trial against eager's own."""
    with torch.inference_mode(False), torch.enable_grad():
        draw, steps = torch.Generator().manual_seed(0), torch.arange(_TRIAL_LENGTH, device=device)
        shapes = [(2, count, _TRIAL_LENGTH, width) for count, width in (*heads, heads[2])]
        *operands, slope = (torch.randn(s, generator=draw, device="cpu") for s in shapes)
        operands = [each.to(device, dtype).requires_grad_() for each in operands]
        keys = torch.stack([steps >= 70, steps < 70])[:, None, None]  # padded on either side
        mask = keys & (steps <= steps[:, None])

        def outcome(result: torch.Tensor) -> torch.Tensor:
            gradients = torch.autograd.grad(result, operands, slope.to(result))
            return torch.cat([each.flatten() for each in (result.detach(), *gradients)]).float()

        with _suitable_kernels(changing):
            kernel = _KERNELS.get((device.type, compat.attention.kernel_for(*operands, mask)))
        if kernel is None:
            return None
        expected = outcome(_attention(*operands, mask))
        try:
            got = outcome(kernel(*operands, _as_bias(keys, operands[0]), scale=None))
        except RuntimeError:
            return None
    tolerance = max(1e-4, 4 * torch.finfo(dtype).eps)
    return kernel if torch.allclose(got, expected, tolerance, tolerance) else None
