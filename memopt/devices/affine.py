"""Turns the `scale` and `shift` of a copy into tensors that line up with its destination."""

import functools
import reprlib
from collections.abc import Sequence

import numpy as np
import torch

from .. import streams

Coefficients = float | Sequence[float] | np.ndarray | torch.Tensor | None

_NEED_FLOAT64 = (torch.float64, torch.int32, torch.int64)


def prepare(
    scale: Coefficients,
    shift: Coefficients,
    dst: torch.Tensor,
    src: torch.Tensor,
    device: torch.device,
) -> list[torch.Tensor | None]:
    """Return both on `device`, in the arithmetic's dtype, with dst's shape and equal strides."""
    if dst.is_complex() or src.is_complex():
        raise TypeError("scale and shift need real tensors, but dst or src is complex.")
    wide = dst.dtype in _NEED_FLOAT64 or src.dtype in _NEED_FLOAT64
    dtype = torch.float64 if wide else torch.float32
    a = None if scale is None else _align("scale", _tensor("scale", scale, dtype, device), dst)
    b = None if shift is None else _align("shift", _tensor("shift", shift, dtype, device), dst)
    if a is not None and b is not None and a.shape != b.shape:
        a, b = torch.broadcast_tensors(a, b)
    return [x if x is None else x.contiguous().expand(dst.shape) for x in (a, b)]


def _tensor(
    name: str, values: Coefficients, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    if isinstance(values, torch.Tensor):
        return values.to(device, dtype, non_blocking=device.type == "cuda" and _pageable(values))
    if torch.compiler.is_compiling():
        return torch.as_tensor(values, dtype=dtype, device=device)
    array = np.asarray(values)
    if array.dtype.kind not in "fiu":
        raise TypeError(
            f"{name} must be a number, or one number a channel, not {reprlib.repr(values)}."
        )
    if device.type != "cuda":
        return torch.tensor(array.astype(np.float64), dtype=dtype, device=device)
    if torch.cuda.is_current_stream_capturing():  # a CUDA graph cannot hold an upload's source
        numbers = [torch.full((), float(x), dtype=dtype, device=device) for x in array.flat]
        return torch.stack(numbers).view(array.shape)
    raw = array.astype(np.float64).tobytes()
    return _constant(raw, array.shape, dtype, torch.cuda.current_stream(device))


def _pageable(tensor: torch.Tensor) -> bool:
    """Whether CUDA reads it before a copy returns, so that the copy need not block."""
    return not torch.compiler.is_compiling() and not tensor.is_pinned()


@functools.lru_cache(maxsize=64)
def _constant(
    raw: bytes, shape: tuple[int, ...], dtype: torch.dtype, stream: streams.Stream
) -> torch.Tensor:
    """The values, uploaded once for each stream, which then orders their use and release."""
    assert stream is not None
    with torch.inference_mode(False):
        values = torch.tensor(np.frombuffer(raw).reshape(shape), dtype=dtype, device="cpu")
        return values.to(stream.device, non_blocking=True)


def _align(name: str, values: torch.Tensor, dst: torch.Tensor) -> torch.Tensor:
    given = tuple(values.shape)
    if values.numel() == 1:
        return values.reshape(())
    if values.dim() == 1 and dst.dim() > 2:
        values = values.reshape(-1, *[1] * (dst.dim() - 2))
    if not broadcasts(values.shape, dst.shape):
        raise ValueError(
            f"{name} has shape {given}, which does not fit dst's shape {tuple(dst.shape)}. "
            "A flat sequence needs one value for each channel, in dimension 1. For another "
            "dimension, pass a shape that broadcasts, such as (C, 1, 1) for one image."
        )
    return values


def broadcasts(shape: torch.Size, target: torch.Size) -> bool:
    pairs = zip(reversed(shape), reversed(target))
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)
