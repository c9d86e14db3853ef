"""Arithmetic on shapes and strides."""

from collections.abc import Iterable, Sequence

from .symbolic import hint

Dims = tuple[int, ...]


def dense(shape: Sequence[int], order: Iterable[int] | None = None) -> Dims:
    """Strides without gaps, for dimensions in the given order from outermost to innermost."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(list(range(len(shape)) if order is None else order)):
        strides[dim] = step
        step *= shape[dim] or 1
    return tuple(strides)


def channels_last(shape: Sequence[int]) -> Dims:
    return dense(shape, (0, *range(2, len(shape)), 1))


def order_of(strides: Sequence[int]) -> list[int]:
    """Dimensions from outermost to innermost."""
    return sorted(range(len(strides)), key=lambda dim: -hint(strides[dim]))


def dense_like(shape: Sequence[int], strides: Sequence[int]) -> Dims:
    """These strides if they leave no gaps; else dense ones in their order, broadcasts outermost."""
    if is_dense(shape, strides):
        return tuple(strides)
    return dense(shape, order_of([stride or 1 << 62 for stride in strides]))


def same_layout(shape: Sequence[int], a: Sequence[int], b: Sequence[int]) -> bool:
    return 0 in shape or all(n == 1 or x == y for n, x, y in zip(shape, a, b))


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return same_layout(shape, strides, dense(shape, order_of(strides)))


def is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """True also of a slice of channels; false where the layout is contiguous as well."""
    spatial = [hint(strides[dim]) for dim in range(2, len(shape)) if shape[dim] > 1]
    if len(shape) not in (4, 5) or shape[1] == 1 or strides[1] != 1 or not spatial:
        return False
    return spatial == sorted(spatial, reverse=True) and spatial[-1] > 1


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Elements from the first to the last, inclusive."""
    return 0 if 0 in shape else 1 + sum((n - 1) * stride for n, stride in zip(shape, strides))
