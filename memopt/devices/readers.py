"""Reads samples from arrays, lists and iterables into a buffer, a stretch at a time."""

import contextlib
import itertools
import numbers
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import BatchSampler, Dataset, IterableDataset

from .addresses import addressable
from .foreign import borrow, torch_dtype
from .host_copy import numpy_has, single_call_copy

# One is slower than a small network, and more only take the GIL from the thread that launches it.
_HELPERS = 2

Fill = Callable[[], int]  # fills the front of a buffer with samples, and counts them
# Finds the input in an item. It is told whether that is a batch, and whether this is certain.
Pick = Callable[[Any, bool, bool], Any]


class Reader(NamedTuple):
    total: int | None
    shape: tuple[int, ...]  # of one sample
    dtype: torch.dtype
    threads: int  # how many helpers should share the filling of a buffer; 0 leaves it to the caller
    claim: Callable[[int, torch.Tensor], Fill]  # takes the first sample's index, and the buffer


def open_reader(data: Any, pick: Pick) -> Reader | None:
    """The reader that suits `data`, or None if there is no sample to learn the shape from."""
    if isinstance(data, (str, bytes)) or (isinstance(data, Mapping) and not _is_batch(data)):
        raise TypeError(
            f"data must be an array or an iterable of samples, not {type(data).__name__}."
        )
    if isinstance(data, Mapping):
        return _array_reader(as_tensor(pick(data, True, True), batch=True))
    if _slices(data):
        return _array_reader(data)
    if isinstance(data, (list, tuple)) and _stackable(data):
        like = as_tensor(data[0])
        return Reader(len(data), like.shape, like.dtype, _HELPERS, partial(_claim_list, data))
    samples: Iterator[Any]
    total = len(data) if isinstance(data, Sized) and not _gives_batches(data) else None
    single = isinstance(data, Dataset) or _is_table(data)
    if _gives_batches(data):
        batches = (as_tensor(pick(batch, True, True), batch=True) for batch in data)
        samples = itertools.chain.from_iterable(batches)
    elif total is not None and _goes_by_index(data):
        samples = (pick(data[index], False, single) for index in range(total))
    else:
        samples = (pick(sample, False, single) for sample in data)
    try:
        first = as_tensor(next(samples))
    except StopIteration:
        return None
    copier = _SampleCopier(first, samples)
    if isinstance(data, (list, tuple)):  # these can be checked before anything is written
        for index, sample in enumerate(data):
            copier.checked(index, pick(sample, False, single))
    return Reader(total, first.shape, first.dtype, 0, lambda _, rows: partial(copier.fill, rows))


def _is_batch(data: Mapping[str, Any]) -> bool:
    """Whether it is a dict of arrays, as a tokenizer returns."""
    return any(isinstance(value, torch.Tensor | np.ndarray) for value in data.values())


def _is_table(data: Any) -> bool:
    """Whether it is a Hugging Face dataset, whose rows are dicts."""
    return hasattr(data, "column_names")


def _slices(data: Any) -> bool:
    """Whether it is an array. A dataset may have a `shape` too, which is one sample's."""
    shape = getattr(data, "shape", None)
    if shape is None or isinstance(data, Dataset) or not hasattr(data, "__getitem__"):
        return False
    if _is_table(data):
        return False
    return not (shape and isinstance(data, Sized)) or len(data) == shape[0]


def _gives_batches(data: Any) -> bool:
    """Whether it is a `DataLoader` that batches, its iterator, or tqdm's bar around either."""
    loader = data.iterable if type(data).__module__.startswith("tqdm") else data
    return not isinstance(loader, Dataset) and (
        getattr(loader, "batch_sampler", None) is not None
        or isinstance(getattr(loader, "sampler", None), BatchSampler)
        or getattr(loader, "_auto_collation", False)
    )


def _goes_by_index(data: Any) -> bool:
    """Whether Python would iterate it until an IndexError, which may come early or never."""
    if isinstance(data, Dataset):
        return not isinstance(data, IterableDataset)
    return hasattr(data, "__getitem__") and not isinstance(data, Iterable)


def is_record(item: Any) -> bool:
    """Whether it holds several things, such as an input and its label, and not just numbers."""
    if not isinstance(item, (tuple, list)):
        return isinstance(item, Mapping)
    kinds = set(map(type, item))
    if all(issubclass(kind, (numbers.Number, np.bool_)) for kind in kinds):
        return len(kinds) > 1 and all(issubclass(kind, np.generic) for kind in kinds)
    if isinstance(item, list) and kinds <= {torch.Tensor, np.ndarray}:
        return any(part.ndim for part in item)
    return not kinds <= {tuple, list}


def as_tensor(array: Any, *, batch: bool = False) -> torch.Tensor:
    """A sample, or a `batch` of them, borrowed if it can be and else copied."""
    if is_record(array):
        key = "input_key" if isinstance(array, Mapping) else "0"
        advice = f"(x for batch in data for x in batch[{key}])"
        if not batch:
            singly = f"(sample[{key}] for sample in data) if data yields single samples"
            advice = f"{singly}, or {advice} if it yields batches"
        raise TypeError(
            f"Each {'batch' if batch else 'sample'} must be one array, or clearly an input and its "
            f"label, but is a {type(array).__name__} of {len(array)}. To name the input, "
            f"pass {advice}."
        )
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError("The model would not see a masked array's mask. Pass its .filled().")
    try:
        return borrow(array)
    except (TypeError, ValueError):
        array = np.asarray(array)
        torch_dtype(array.dtype)
        return borrow(array.astype(array.dtype.newbyteorder("="), order="C"))


def _array_reader(array: Any) -> Reader:
    """For anything that slices: arrays, tensors, memory maps, HDF5 datasets."""
    if len(array.shape) == 0:
        raise ValueError("data has shape (), but needs a first dimension that counts samples.")
    total, *shape = array.shape

    def claim(start: int, buffer: torch.Tensor) -> Fill:
        if (stop := min(start + len(buffer), total)) <= start:
            return lambda: 0
        rows, part = buffer[: stop - start], as_tensor(array[start:stop])
        if part.shape != rows.shape:  # the copy might broadcast it
            raise ValueError(
                f"data[{start}:{stop}] has shape {tuple(part.shape)}, not {tuple(rows.shape)}."
            )
        copy = single_call_copy(rows, part)

        def fill() -> int:
            copy()
            return stop - start

        return fill

    # Plain host memory, which any thread can read in one call.
    plain = isinstance(array, np.ndarray) or (
        addressable(array) and array.is_cpu and not (array.is_conj() or array.is_neg())
    )
    return Reader(total, tuple(shape), as_tensor(array[:0]).dtype, _HELPERS if plain else 0, claim)


def _stackable(samples: Sequence[Any]) -> bool:
    """Whether they are host arrays that are all alike, which one call can stack."""
    kinds = set(map(type, samples))
    if kinds == {torch.Tensor}:
        fields, fits = ("shape", "dtype", "is_cpu"), samples[0].is_cpu
    elif kinds == {np.ndarray}:
        fields, fits = ("shape", "dtype", "ndim"), numpy_has(as_tensor(samples[0]).dtype)
    else:
        return False
    alike = len(set(map(operator.attrgetter(*fields), samples))) == 1
    return alike and fits and samples[0].ndim > 0


def _claim_list(samples: Sequence[Any], start: int, buffer: torch.Tensor) -> Fill:
    return partial(_stack, list(samples[start : start + len(buffer)]), buffer)


def _stack(samples: list[Any], buffer: torch.Tensor) -> int:
    """Stack with PyTorch, which lets go of the GIL once, where NumPy does for each sample."""
    if not samples:
        return 0
    tensors = _as_tensors(samples) if isinstance(samples[0], np.ndarray) else samples
    torch.cat(tensors, out=buffer[: len(samples)].flatten(0, 1))
    return len(samples)


def _as_tensors(arrays: list[np.ndarray]) -> list[torch.Tensor]:
    # `from_numpy` warns of read-only arrays, and refuses negative strides and foreign byte orders.
    if all(map(operator.attrgetter("flags.writeable"), arrays)):
        with contextlib.suppress(TypeError, ValueError):
            return list(map(torch.from_numpy, arrays))
    return [as_tensor(np.concatenate(arrays))]


class _SampleCopier:
    """Copies each sample as it comes, since a generator may reuse its array."""

    def __init__(self, first: torch.Tensor, rest: Iterator[Any]) -> None:
        self.shape, self.dtype = tuple(first.shape), first.dtype
        self._samples = enumerate(itertools.chain([first], rest))
        self._checked: set[tuple[Any, ...]] = set()

    def checked(self, index: int, sample: Any) -> Any:
        if not isinstance(sample, (np.ndarray, torch.Tensor)):
            sample = as_tensor(sample)
        if (sample.shape, sample.dtype) not in self._checked:
            tensor = as_tensor(sample)
            if tensor.shape != self.shape:
                raise ValueError(
                    f"Sample {index} has shape {tuple(tensor.shape)}, but the first {self.shape}."
                )
            if tensor.dtype != self.dtype:
                raise TypeError(
                    f"Sample {index} has dtype {tensor.dtype}, but the first {self.dtype}."
                )
            self._checked.add((sample.shape, sample.dtype))
        return sample

    def fill(self, buffer: torch.Tensor) -> int:
        # NumPy assigns a small row several times faster than PyTorch, where it has the dtype.
        rows = buffer.numpy() if numpy_has(buffer.dtype) else None
        count = 0
        for index, sample in itertools.islice(self._samples, len(buffer)):
            sample = self.checked(index, sample)
            if rows is not None and isinstance(sample, np.ndarray):
                rows[count] = sample
            elif isinstance(sample, torch.Tensor):
                buffer[count] = sample
            else:
                buffer[count] = as_tensor(sample)
            count += 1
        return count
