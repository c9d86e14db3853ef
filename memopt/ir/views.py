"""Views of views. These cost nothing when the program runs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from .storage import View
from .strides import extent, order_of


def restride(view: View, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> View:
    return View(view.storage, view.dtype, tuple(shape), tuple(strides), view.offset + shift)


def permute(view: View, *order: int) -> View:
    return restride(view, [view.shape[d] for d in order], [view.strides[d] for d in order])


def narrow(view: View, dim: int, start: int, length: int) -> View:
    shape = (*view.shape[:dim], length, *view.shape[dim + 1 :])
    return restride(view, shape, view.strides, start * view.strides[dim])


def along(view: View, dims: Sequence[int], rank: int) -> View:
    """Place a view's dimensions at `dims` of `rank`, to broadcast over the others."""
    shape, strides = [1] * rank, [0] * rank
    for dim, size, stride in zip(dims, view.shape, view.strides, strict=True):
        shape[dim], strides[dim] = size, stride
    return restride(view, shape, strides)


def without(view: View, dims: Sequence[int]) -> View:
    """Drop dimensions of size 1."""
    kept = [dim for dim in range(len(view.shape)) if dim not in dims]
    return permute(view, *kept)


def through(op: Any, view: View, *args: Any, **kwargs: Any) -> Any:
    """Apply one of ATen's view operators. It raises RuntimeError if the strides do not allow it."""
    size = max(
        view.storage.nbytes // view.dtype.itemsize, view.offset + extent(view.shape, view.strides)
    )
    meta = torch.empty(size, dtype=view.dtype, device="meta")
    result = op(meta.as_strided(view.shape, view.strides, view.offset), *args, **kwargs)

    def described(tensor: torch.Tensor) -> View:
        shape, offset = tuple(tensor.shape), int(tensor.storage_offset())
        return dataclasses.replace(view, shape=shape, strides=tensor.stride(), offset=offset)

    return described(result) if isinstance(result, torch.Tensor) else list(map(described, result))


def on_source(view: View, copy: View, source: View) -> View | None:
    """A view of a dense copy, as a view of what it was copied from, if strides can say that."""
    runs: list[list[int]] = []  # size, stride in the copy, stride in the source; innermost first
    for dim in reversed(order_of(copy.strides)):
        if runs and runs[-1][0] * runs[-1][2] == source.strides[dim]:
            runs[-1][0] *= copy.shape[dim]
        elif copy.shape[dim] > 1:
            runs.append([copy.shape[dim], copy.strides[dim], source.strides[dim]])
    reached = [view.offset // inner % size for size, inner, _ in runs]
    shift = sum(start * stride for start, (_, _, stride) in zip(reached, runs))
    strides = []
    for size, stride in zip(view.shape, view.strides):
        within = [at for at, (_, inner, _) in enumerate(runs) if inner <= stride]
        if not within or size == 1:
            strides.append(stride)
            continue
        at = within[-1]
        reached[at] += (size - 1) * (stride // runs[at][1])
        if stride % runs[at][1] or reached[at] >= runs[at][0]:
            return None
        strides.append(stride // runs[at][1] * runs[at][2])
    return restride(source, view.shape, strides, shift)


def reshaped(view: View, shape: Sequence[int]) -> View | None:
    """The view in another shape, or None if that needs a copy."""
    try:
        return through(torch.Tensor.view, view, tuple(shape))
    except (RuntimeError, ValueError):
        return None
