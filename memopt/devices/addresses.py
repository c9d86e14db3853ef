"""Which bytes a tensor covers, and whether they may be written."""

import functools
import math
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch

# Kept on the storage, so that it holds for every view.
_READ_ONLY = "_memopt_read_only"
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


class Layout(NamedTuple):
    """Sizes are in elements."""

    order: tuple[int, ...]  # dimensions, slowest first
    span: int  # from the first element to past the last
    run: int  # the length of each unbroken stretch
    dense: bool
    repeats: bool  # two indices may share an address


@functools.lru_cache(maxsize=1024)
def layout(shape: tuple[int, ...], strides: tuple[int, ...]) -> Layout:
    order = tuple(sorted(range(len(shape)), key=lambda dim: -(strides[dim] or math.inf)))
    span, run, repeats = 1, 1, False
    for dim in reversed(order):
        if shape[dim] > 1:
            repeats |= strides[dim] < span
            span += (shape[dim] - 1) * strides[dim]
            if strides[dim] == run:
                run *= shape[dim]
    return Layout(order, span, run, run == math.prod(shape), repeats)


def addressable(tensor: torch.Tensor) -> bool:
    """Whether it has elements, and they lie where its address and strides say."""
    if type(tensor) not in _PLAIN_TYPES or tensor.layout != torch.strided or tensor.is_nested:
        return False
    try:
        return tensor.data_ptr() != 0 and tensor.numel() > 0 and not tensor.is_meta
    except RuntimeError:  # torch.func's wrappers have no storage
        return False


def mark_read_only(tensor: torch.Tensor) -> None:
    setattr(tensor.untyped_storage(), _READ_ONLY, True)


def is_read_only(tensor: torch.Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), _READ_ONLY)


def check_writable(tensor: torch.Tensor, name: str) -> None:
    if is_read_only(tensor):
        raise ValueError(f"{name} is read-only. Pass a writable array.")
    shape, strides = tensor.shape, tensor.stride()
    if layout(shape, strides).repeats and tensor.numel() and _repeats(shape, strides):
        raise ValueError(
            f"{name} overlaps itself: with shape {tuple(shape)} and strides {strides}, several "
            "elements share one address. Pass a tensor that is not expanded or unfolded."
        )


@functools.lru_cache(maxsize=64)
def _repeats(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    count = math.prod(shape)
    if count > layout(shape, strides).span:
        return True
    offsets = sum(np.ix_(*[np.arange(size) * stride for size, stride in zip(shape, strides)]))
    return len(np.unique(offsets)) < count


def span_bytes(tensor: torch.Tensor) -> int:
    return layout(tensor.shape, tensor.stride()).span * tensor.itemsize


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors share a byte. Exact: the even and odd columns of a matrix do not."""
    if a.device != b.device:
        return False
    gap = b.data_ptr() - a.data_ptr()
    if abs(gap) >= span_bytes(a if gap >= 0 else b):
        return False
    if a.numel() == 0 or b.numel() == 0:
        return False
    return _interleave(gap, (a.shape, a.stride(), a.itemsize), (b.shape, b.stride(), b.itemsize))


_Geometry = tuple[tuple[int, ...], tuple[int, ...], int]


@functools.lru_cache(maxsize=256)
def _interleave(gap: int, a: _Geometry, b: _Geometry) -> bool:
    """NumPy solves this from addresses alone, so the arrays it gets point at nothing."""

    def phantom(address: int, geometry: _Geometry) -> np.ndarray:
        shape, strides, itemsize = geometry
        interface = {
            "version": 3,
            "data": (address, True),
            "shape": tuple(shape),
            "strides": tuple(stride * itemsize for stride in strides),
            "typestr": f"|V{itemsize}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    return bool(np.shares_memory(phantom(2**60, a), phantom(2**60 + gap, b)))
