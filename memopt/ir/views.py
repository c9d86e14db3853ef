"""Views of views. These cost nothing when the program runs."""

import math
from collections.abc import Sequence

from .storage import View
from .strides import dense, order_of
from .symbolic import hint, require, split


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


def on_source(view: View, copy: View, source: View) -> View | None:
    """A view of a dense copy, as a view of what it was copied from, if strides can say that."""
    runs: list[list[int]] = []  # size, stride in the copy, stride in the source; innermost first
    for dim in reversed(order_of(copy.strides)):
        if runs and runs[-1][0] * runs[-1][2] == source.strides[dim]:
            runs[-1][0] *= copy.shape[dim]
        elif copy.shape[dim] > 1:
            runs.append([copy.shape[dim], copy.strides[dim], source.strides[dim]])
    reached = [split(split(view.offset, inner)[0], size)[1] for size, inner, _ in runs]
    shift = sum(start * stride for start, (_, _, stride) in zip(reached, runs))
    strides = []
    for size, stride in zip(view.shape, view.strides):
        if size == 1 or not (stride and runs):
            strides.append(stride)
            continue
        at = max(at for at, (_, inner, _) in enumerate(runs) if hint(inner) <= hint(stride))
        if stride % runs[at][1]:
            return None
        reached[at] += (size - 1) * (stride // runs[at][1])
        if hint(reached[at]) >= hint(runs[at][0]):
            return None
        require(reached[at] < runs[at][0])
        strides.append(stride // runs[at][1] * runs[at][2])
    return restride(source, view.shape, strides, shift)


def reshaped(view: View, shape: Sequence[int]) -> View | None:
    """The view in another shape, in which one size may be -1. None if that needs a copy."""
    known = math.prod(size for size in shape if size != -1)
    shape = tuple(view.numel // known if size == -1 else size for size in shape)
    if not view.numel or not view.shape:
        return restride(view, shape, view.strides if shape == view.shape else dense(shape))
    # Each run of dimensions that lie end to end must be made up of whole new dimensions.
    strides: list[int] = []
    old, new, step = 1, 1, view.strides[-1]
    for dim in reversed(range(len(view.shape))):
        old *= view.shape[dim]
        if dim and (view.shape[dim - 1] == 1 or view.strides[dim - 1] == old * step):
            continue
        for size in reversed(shape[: len(shape) - len(strides)]):
            if hint(new) >= hint(old) and size != 1:
                break
            strides.append(new * step)
            new *= size
        if hint(new) != hint(old) or (new != old and dim):
            return None
        require(old <= new <= old)
        old, new, step = 1, 1, view.strides[dim - 1]
    return restride(view, shape, strides[::-1]) if len(strides) == len(shape) else None
