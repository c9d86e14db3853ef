"""The PyTorch body of a fused loop. It works in slices, so that its temporaries stay small."""

import functools
import math
from collections.abc import Sequence

import torch

from .loop import Loop, Operand, Store, Value
from .primitives import PRIMITIVES
from .tiling import ceil_div

_SLICE = 1 << 16  # elements; small enough for a CPU's cache
_MAX_SLICES = 32


def _slicing(loop: Loop) -> tuple[int, int]:
    """The dimension to slice, and a slice's length."""
    shape = loop.shape
    if not shape:
        return 0, 1
    free = len(shape) - len(loop.cols) if loop.reduces_across else len(shape)
    if not free:
        return 0, shape[0]
    wanted = min(_MAX_SLICES, ceil_div(math.prod(shape), _SLICE))

    def most(dim: int) -> int:
        reduced = loop.splits and len(loop.batch) <= dim < len(loop.batch) + len(loop.rows)
        return min(wanted, shape[dim], loop.splits if reduced else wanted)

    dim = max(range(free), key=most)
    return dim, ceil_div(shape[dim], most(dim))


def _compute_dtype(loop: Loop) -> torch.dtype:
    dtypes = [operand.dtype for operand in loop.operands]
    dtypes += [value.detail for value in loop.values if value.op == "cast"]
    return torch.float64 if torch.float64 in dtypes else torch.float32


@functools.lru_cache(4096)
def _deaths(values: tuple[Value, ...], stores: tuple[Store, ...]) -> list[list[int]]:
    """For each instruction, the values that it is the last to read."""
    last = {arg: index for index, value in enumerate(values) for arg in value.args}
    stored = {store.value for store in stores}
    deaths: list[list[int]] = [[] for _ in values]
    for arg, index in last.items():
        if arg not in stored:
            deaths[index].append(arg)
    return deaths


def workspace(loop: Loop) -> int:
    if not loop.shape:
        return 0
    dim, length = _slicing(loop)
    dtype = _compute_dtype(loop)
    shape = (*loop.shape[:dim], length, *loop.shape[dim + 1 :])
    # The dimensions that each value varies in: two broadcast operands can make a full result.
    spans: list[set[int]] = []
    alive: dict[int, int] = {}
    most = 0
    for index, (value, deaths) in enumerate(zip(loop.values, _deaths(loop.values, loop.stores))):
        span, itemsize = set[int]().union(*(spans[arg] for arg in value.args)), dtype.itemsize
        if value.op == "load":
            operand = loop.operands[value.detail]
            span = {at for at, stride in enumerate(operand.strides) if stride}
            allocates = operand.dtype != dtype or min(operand.strides) < 0
            itemsize = 8 if operand.dtype is None else itemsize
        else:
            allocates = value.op != "cast" or value.detail != dtype or value.args[0] in alive
        if value.op in ("sum", "max"):
            span -= set(range(len(shape) - len(loop.cols), len(shape)))
        spans.append(span)
        if allocates and span:
            alive[index] = itemsize * math.prod(shape[at] for at in span)
        most = max(most, sum(alive.values()))
        for dead in deaths:
            alive.pop(dead, None)
    copies = any(store.kind == "m2" for store in loop.stores) + (len(loop.stores) > 1)
    return most + copies * dtype.itemsize * math.prod(shape)


def _window(operand: Operand, base: torch.Tensor, shape: Sequence[int], shift: int) -> torch.Tensor:
    """The operand's part of a slice, with size 1 wherever it is broadcast."""
    sizes = [size if stride else 1 for size, stride in zip(shape, operand.strides)]
    if backwards := [dim for dim, stride in enumerate(operand.strides) if stride < 0]:
        shift += sum((sizes[dim] - 1) * operand.strides[dim] for dim in backwards)
        forwards = operand._replace(strides=tuple(map(abs, operand.strides)))
        return _window(forwards, base, shape, shift).flip(backwards)
    if operand.dtype is not None:
        return base.as_strided(sizes, operand.strides, base.storage_offset() + shift)
    offsets = torch.full([1] * len(sizes), shift, device=base.device)
    for dim, (size, stride) in enumerate(zip(sizes, operand.strides)):
        steps = torch.arange(size, device=base.device) * stride
        offsets = offsets + steps.view([-1] + [1] * (len(sizes) - dim - 1))
    return offsets


def _evaluate(
    loop: Loop,
    value: Value,
    args: list[torch.Tensor],
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
) -> torch.Tensor:
    if value.op in ("literal", "scalar"):
        kind = dtype if isinstance(value.detail, float) else torch.int64
        overflows = kind.is_floating_point and abs(value.detail) > torch.finfo(kind).max
        number = value.detail * math.inf if overflows else value.detail  # `full` would refuse it
        return torch.full((), number, dtype=kind, device=device)
    if value.op == "cast":
        rounded = args[0].to(value.detail)
        return rounded.to(dtype) if rounded.is_floating_point() else rounded
    if value.op in ("sum", "max"):
        cols = list(range(len(shape) - len(loop.cols), len(shape)))
        reduce = torch.sum if value.op == "sum" else torch.amax
        return reduce(args[0].expand(shape), cols, keepdim=True) if cols else args[0]
    return PRIMITIVES[value.op].reference(*args)


def _product(
    loop: Loop, index: int, bases: list[torch.Tensor], shape: list[int], shifts: list[int]
) -> torch.Tensor:
    """Its factors have the depth's dimensions after the slice's."""
    _, factors, depth = loop.values[index]
    dtype, shape, results = _compute_dtype(loop), [*shape, *depth], dict[int, torch.Tensor]()
    for each in sorted(loop.needed_for(factors)):
        op, args, at = value = loop.values[each]
        if op == "load":
            operand = loop.operands[at]
            deep = operand.deep or (0,) * len(depth)
            operand = operand._replace(strides=(*operand.strides, *deep))
            loaded = _window(operand, bases[at], shape, shifts[at])
            results[each] = loaded.to(dtype) if loaded.is_floating_point() else loaded
        else:
            given = [results[arg] for arg in args]
            results[each] = _evaluate(loop, value, given, shape, dtype, bases[-1].device)
    first, second = (results[each].flatten(-len(depth)) for each in factors)
    return torch.einsum("...k,...k->...", first, second)


def _partial(loop: Loop, store: Store, value: torch.Tensor) -> torch.Tensor:
    rows = list(range(len(loop.batch), len(loop.batch) + len(loop.rows)))
    if store.kind == "count":
        return value.new_full((), math.prod(value.shape[dim] for dim in rows))
    if store.kind == "sum":
        return value.sum(rows, keepdim=True)
    mean = value.mean(rows, keepdim=True)
    return mean if store.kind == "mean" else (value - mean).square_().sum(rows, keepdim=True)


def run(loop: Loop, tensors: Sequence[torch.Tensor]) -> None:
    supply = iter(tensors)
    bases = [tensors[-1] if operand.dtype is None else next(supply) for operand in loop.operands]
    dtype, device = _compute_dtype(loop), tensors[-1].device
    for store in loop.stores:
        if store.kind != "value":
            bases[store.operand].as_strided((loop.splits * loop.slot_stride,), (1,)).zero_()

    dim, length = _slicing(loop)
    slices_rows = len(loop.batch) <= dim < len(loop.batch) + len(loop.rows)
    for slot, start in enumerate(range(0, loop.shape[dim] if loop.shape else 1, length)):
        shape = list(loop.shape)
        if shape:
            shape[dim] = min(length, shape[dim] - start)
        shifts = [start * operand.strides[dim] if shape else 0 for operand in loop.operands]

        results: dict[int, torch.Tensor] = {}
        for index, (value, deaths) in enumerate(
            zip(loop.values, _deaths(loop.values, loop.stores))
        ):
            if index in loop.deep:
                continue
            if value.op == "product":
                results[index] = _product(loop, index, bases, shape, shifts)
            elif value.op == "load":
                at = value.detail
                loaded = _window(loop.operands[at], bases[at], shape, shifts[at])
                results[index] = loaded.to(dtype) if loaded.is_floating_point() else loaded
                del loaded
            else:
                args = [results[arg] for arg in value.args]
                results[index] = _evaluate(loop, value, args, shape, dtype, device)
                del args
            for dead in deaths:
                results.pop(dead, None)

        # A result can be a mere view of an input, which another store is about to overwrite.
        if len(loop.stores) > 1:
            results = {i: r.clone() if _is_view(loop, i) else r for i, r in results.items()}
        for store in loop.stores:
            at, result = store.operand, results[store.value]
            shift = shifts[at]
            if store.kind != "value":
                result = _partial(loop, store, result.expand(shape))
                shift += slot * loop.slot_stride if slices_rows else 0
            _window(loop.operands[at], bases[at], shape, shift).copy_(result)
            del result  # or it would stay through the next slice


def _is_view(loop: Loop, index: int) -> bool:
    value = loop.values[index]
    passes_on = value.op == "cast" or (value.op in ("sum", "max") and not loop.cols)
    return value.op == "load" or (passes_on and _is_view(loop, value.args[0]))
