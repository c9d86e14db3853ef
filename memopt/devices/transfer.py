"""`copy_`: checks a copy, and sends it by the way that `routes` chooses."""

import functools
from types import ModuleType

import torch
from torch.autograd import forward_ad

from .. import streams
from . import affine, routes, staging
from .addresses import addressable, check_writable, is_read_only, overlap
from .routes import Way

_Operands = list[torch.Tensor | None]


def copy_(
    dst: torch.Tensor,
    src: torch.Tensor,
    *,
    scale: affine.Coefficients = None,
    shift: affine.Coefficients = None,
    non_blocking: bool = False,
) -> torch.Tensor:
    """Write `src * scale + shift` into `dst`, converting device, dtype and layout in one pass.

    `scale` and `shift` are each a number, one number for each channel (dimension 1), or a tensor
    that broadcasts to `dst`. Without them the values are those of `Tensor.copy_`. With
    `non_blocking`, a copy to or from pinned memory may still be running on return.
    """
    if not isinstance(dst, torch.Tensor) or not isinstance(src, torch.Tensor):
        raise TypeError(
            f"copy_ takes two tensors, not {type(dst).__name__} and {type(src).__name__}. "
            "memopt.borrow(array) gives a tensor over an array."
        )
    operands: _Operands = []
    as_is = scale is None and shift is None
    plain = as_is and _evidently_valid(dst, src)
    if not plain:
        src, plain = _checked(dst, src, scale, shift)
    if not as_is:
        operands = affine.prepare(scale, shift, dst, src, src.device if src.is_cuda else dst.device)

    # No route takes a smaller plain copy, so it is spared the lookup.
    if plain and (operands or max(dst.nbytes, src.nbytes) >= routes.MIN_DIRECT_BYTES):
        way, way_if_pinned, wire = routes.choose(
            dst.shape,
            (dst.stride(), dst.dtype, dst.device),
            (src.stride(), src.dtype, src.device),
            bool(operands),
            non_blocking,
            torch.get_num_threads(),
        )
        if way is not way_if_pinned and (src if src.is_cpu else dst).is_pinned():
            way = way_if_pinned
        if way is not Way.TORCH and not _needs_torch(way, dst, src, *operands):
            return _copy_with_kernels(way, dst, src, operands, wire, non_blocking)
    return _copy_with_torch(dst, src, operands, non_blocking)


def _evidently_valid(dst: torch.Tensor, src: torch.Tensor) -> bool:
    """Whether this is the usual copy over the host link, which can skip most of `_checked`."""
    if not type(dst) is type(src) is torch.Tensor or torch.compiler.is_compiling():
        return False
    try:
        return (
            dst.is_cuda != src.is_cuda
            and dst.shape == src.shape
            and dst.is_contiguous()
            and src.data_ptr() != 0
            and not is_read_only(dst)
        )
    except RuntimeError:  # sparse tensors, and others without an address
        return False


def _checked(
    dst: torch.Tensor, src: torch.Tensor, scale: affine.Coefficients, shift: affine.Coefficients
) -> tuple[torch.Tensor, bool]:
    """`src` in `dst`'s shape, and whether a kernel could address both."""
    shape = dst.shape
    if src.shape != shape:
        if not affine.broadcasts(src.shape, shape):
            raise ValueError(
                f"Cannot copy shape {tuple(src.shape)} into shape {tuple(shape)}: "
                "src must have dst's shape, or broadcast to it."
            )
        src = src.expand(shape)
    if torch.compiler.is_compiling() or not addressable(dst):
        return src, False
    check_writable(dst, "dst")
    if not addressable(src):
        return src, False
    _check_apart(dst, src, "src")
    for name, x in (("scale", scale), ("shift", shift)):
        if isinstance(x, torch.Tensor) and addressable(x):
            _check_apart(dst, x, name)
    return src, True


def _check_apart(dst: torch.Tensor, other: torch.Tensor, name: str) -> None:
    if overlap(dst, other):
        raise ValueError(f"{name} and dst overlap in memory. Pass {name}.clone() instead.")


def _needs_torch(way: Way, *tensors: torch.Tensor | None) -> bool:
    for x in tensors:
        if x is not None and (
            (x.requires_grad and torch.is_grad_enabled())  # autograd does not see a kernel
            or forward_ad.unpack_dual(x).tangent is not None
            or x.is_neg()
        ):
            return True
    # A CUDA graph can neither wait for staging nor keep pinned memory alive.
    return way is not Way.LOCAL and torch.cuda.is_current_stream_capturing()


def _copy_with_torch(
    dst: torch.Tensor, src: torch.Tensor, operands: _Operands, non_blocking: bool
) -> torch.Tensor:
    if operands:
        scale, shift = operands
        like = shift if scale is None else scale
        assert like is not None
        src = src.to(like.device, non_blocking=non_blocking).to(like.dtype)
        src = src if scale is None else src * scale
        src = src if shift is None else src + shift
    return dst.copy_(src, non_blocking)


@functools.cache
def _kernels() -> ModuleType:
    from ..kernels import copy

    return copy


def _copy_with_kernels(
    way: Way,
    dst: torch.Tensor,
    src: torch.Tensor,
    operands: _Operands,
    wire: torch.dtype,
    non_blocking: bool,
) -> torch.Tensor:
    gpu, other = (src, dst) if src.is_cuda else (dst, src)
    if gpu.get_device() != torch.cuda.current_device():
        with torch.cuda.device(gpu.device):
            return _copy_with_kernels(way, dst, src, operands, wire, non_blocking)

    if way is Way.LOCAL:
        _kernels().copy(dst, src, *operands)
    elif way is Way.PEER:
        _push_to_peer(dst, src, operands)
    elif way is Way.DIRECT:
        _kernels().copy(dst, src, *operands, remote="src" if other is src else "dst")
        if non_blocking:
            streams.keep_alive(other, streams.current(gpu.device))
    else:
        stage = staging.upload if other is src else staging.download
        stage(dst, src, operands, wire, _send_staged)
    torch.autograd.graph.increment_version(dst)
    if other.is_cpu and not non_blocking:
        torch.cuda.current_stream(gpu.device).synchronize()
    return dst


def _send_staged(dst: torch.Tensor, src: torch.Tensor, *operands: torch.Tensor | None) -> None:
    verbatim = not operands and dst.dtype == src.dtype
    if verbatim and routes.same_order(dst.shape, dst.stride(), src.stride()):
        dst.copy_(src, non_blocking=True)
    else:
        _kernels().copy(dst, src, *operands, remote="src" if src.is_cpu else "dst")


@functools.cache
def _open_peer(device: torch.device, peer: torch.device) -> None:
    """Let kernels on `device` address `peer`'s memory."""
    # PyTorch opens the destination to the source on their first copy, and has no call for it.
    torch.empty(1, device=peer).copy_(torch.empty(1, device=device))


def _push_to_peer(dst: torch.Tensor, src: torch.Tensor, operands: _Operands) -> None:
    _open_peer(src.device, dst.device)
    # dst belongs to its own device's stream: write after that stream's earlier work, and
    # before its later work, which includes any reuse of the memory.
    here, there = torch.cuda.current_stream(src.device), torch.cuda.current_stream(dst.device)
    here.wait_stream(there)
    _kernels().copy(dst, src, *operands, remote="dst")
    there.wait_stream(here)
