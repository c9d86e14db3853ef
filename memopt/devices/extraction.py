"""`extract`: runs a model over more data than the GPU holds.

Samples travel in groups of a few batches, through a ring of slots. While the model runs on one
slot, the host fills the next, one stream uploads it, and another downloads the last one's results.
"""

import collections
import contextlib
import itertools
import math
import numbers
import reprlib
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import nn

from .. import streams
from ..errors import BadInput
from .affine import Coefficients
from .gpu import GPU
from .readers import Reader, open_reader
from .records import Inputs, Output, check_output, kept
from .results import ResultRows
from .transfer import copy_

Progress = Callable[[int, int | None], None]
_T = TypeVar("_T")

SLOTS = 3
# A group shares one upload, one download and their events, which cost the host more than a small
# network's forward pass. On an H100, 64x64 patches go 1.9 times faster in eights than singly.
GROUP_BYTES = 16 << 20
GROUP_BATCHES = 8


def extract(
    model: nn.Module,
    data: Any,
    batch_size: int = 128,
    *,
    out: Any = None,
    output: Output = None,
    progress: bool | Progress | None = False,
    scale: Coefficients = None,
    shift: Coefficients = None,
) -> Any:
    """Run `model` in eval mode over every sample of `data`, into one host array.

    `data` is an array, a memory map, a list or iterable of single samples, or a `DataLoader`.
    Labels in pairs and dicts are left out. Where the model returns several things, `output` is
    the name or index of the one to keep, or a function that makes it from them.
    Floats are cast to the model's dtype; so are integers if `scale` or `shift` is given (see
    `copy_`). Returns `out` if given, else a tensor for a tensor and a NumPy array for the rest.
    `progress` is True for a line on stderr, or is called with the samples done and their total.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}.")
    if isinstance(batch_size, bool) or not isinstance(batch_size, numbers.Integral):
        raise TypeError(f"batch_size must be an int, not {reprlib.repr(batch_size)}.")
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, not {batch_size}.")
    if not (progress is None or isinstance(progress, bool) or callable(progress)):
        raise TypeError(
            f"progress must be a bool or a function of (done, total), not {reprlib.repr(progress)}."
        )
    check_output(output)
    inputs = Inputs(model)
    reader = open_reader(data, inputs.pick)
    results = ResultRows(out, data, 0 if reader is None else reader.total)
    if reader is None:
        return results.result()
    report = _print_count if progress is True else progress
    with _evaluating(model), torch.no_grad():
        pipeline = _Pipeline(inputs, output, reader, results, int(batch_size), scale, shift)
        try:
            for _ in pipeline.run():
                if report:
                    report(results.count, reader.total)
        finally:
            pipeline.drain()
            if progress is True:
                print(file=sys.stderr)
    return results.result()


def _print_count(done: int, total: int | None) -> None:
    unit = "samples" if total is None else f"of {total:,} samples"
    print(f"\r{done:,} {unit}", end="", file=sys.stderr, flush=True)


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        # Parents come first, so each child's own mode wins. train() may do more than set a flag.
        for module, training in modes.items():
            if module.training != training:
                module.train(training)


def _home(model: nn.Module) -> torch.device:
    """Where the model wants its input."""
    for module in model.modules():
        if isinstance(module, GPU) and not module.pass_through:
            return module.device
        for tensor in itertools.chain(module.parameters(False), module.buffers(False)):
            return tensor.device
    return torch.device("cpu")


def _input_dtype(model: nn.Module, given: torch.dtype, normalised: bool) -> torch.dtype:
    floats = [x.dtype for x in model.parameters() if x.is_floating_point()]
    if given in floats or not (given.is_floating_point or normalised):
        return given
    if floats:
        return floats[0]
    return given if given.is_floating_point else torch.get_default_dtype()


class _Slot:
    """One group's buffers. The host reuses them only after `downloaded`, the last of its steps."""

    def __init__(self, staged: torch.Tensor, inputs: torch.Tensor) -> None:
        self.staged, self.inputs = staged, inputs
        self.count = 0
        self.uploaded = streams.Fence()
        self.computed = streams.Fence()
        self.downloaded = streams.Fence()

    def add_outputs(self, rows: int, like: torch.Tensor) -> None:
        shape, device = (rows, *like.shape[1:]), self.inputs.device
        self.outputs = torch.empty(shape, dtype=like.dtype, device=device)
        self.landed = _host_buffer(shape, like.dtype, device)


def _host_buffer(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


class _Pipeline:
    def __init__(
        self,
        inputs: Inputs,
        output: Output,
        reader: Reader,
        results: ResultRows,
        batch_size: int,
        scale: Coefficients,
        shift: Coefficients,
    ) -> None:
        self.inputs, self.output, self.reader, self.results = inputs, output, reader, results
        self.scale, self.shift = scale, shift
        self.batch_size = min(batch_size, reader.total or batch_size)
        self.device = _home(model := inputs.model)
        self.row_form: tuple[torch.Size, torch.dtype] | None = None  # of one sample's result
        self.claimed = 0  # samples that the reader was asked for

        dtype = _input_dtype(model, reader.dtype, scale is not None or shift is not None)
        # Narrowing costs nothing while staging, and halves the traffic.
        narrow = scale is None and shift is None and dtype.itemsize < reader.dtype.itemsize
        wire = dtype if narrow else reader.dtype
        shape = (self._rows_for(reader.shape, dtype), *reader.shape)
        self.rows = self.batch_size  # in a group, until the size of the results is known
        self.slots = [
            _Slot(
                _host_buffer(shape, wire, self.device),
                torch.empty(shape, dtype=dtype, device=self.device),
            )
            for _ in range(SLOTS)
        ]
        # One more than read, to collect: the first write to each page of the result is slow.
        self.helpers = ThreadPoolExecutor(reader.threads + 1) if reader.threads else None
        # The buffers belong to this stream; drain() keeps them until the other two are done.
        self.compute = streams.current(self.device)
        self.upload, self.download = streams.side(self.device), streams.side(self.device)

    def _rows_for(self, shape: tuple[int, ...], dtype: torch.dtype) -> int:
        batch_bytes = max(self.batch_size * math.prod(shape) * dtype.itemsize, 1)
        return self.batch_size * min(max(GROUP_BYTES // batch_bytes, 1), GROUP_BATCHES)

    def _start(self, work: Callable[[], _T]) -> Callable[[], _T]:
        """Return a function that finishes the work, or without helpers does all of it."""
        if self.helpers is None:
            return work
        future = self.helpers.submit(_in_any_mode, work)
        # Freeing a tensor lets go of the GIL too, so this thread keeps the last hold on the work.
        return lambda work=work: future.result()  # type: ignore[misc]

    def _start_reading(self, slot: _Slot) -> Callable[[], int]:
        shares = []
        for part in slot.staged[: self.rows].chunk(self.reader.threads or 1):
            shares.append(self._start(self.reader.claim(self.claimed, part)))
            self.claimed += len(part)
        return lambda: sum(share() for share in shares)

    def run(self) -> Iterator[None]:
        """Yields whenever more results have been collected."""
        busy: collections.deque[_Slot] = collections.deque()
        finish_reading = self._start_reading(self.slots[0])
        for slot, following in itertools.pairwise(itertools.cycle(self.slots)):
            slot.count = finish_reading()
            if slot.count == 0:
                break
            finish_collecting = (
                self._start_collecting(busy.popleft()) if following in busy else None
            )
            finish_reading = self._start_reading(following)
            self._launch(slot)
            busy.append(slot)
            if finish_collecting:
                finish_collecting()
                yield
        for slot in busy:
            self._start_collecting(slot)()
            yield
        if self.row_form is None:  # no samples: one blank one shows the shape of the result
            self._apply(self.slots[0].inputs[:1].zero_())

    def drain(self) -> None:
        if self.helpers is not None:
            self.helpers.shutdown()
        for stream in (self.upload, self.download):
            if stream is not None:
                stream.synchronize()

    def _launch(self, slot: _Slot) -> None:
        count = slot.count
        inputs = slot.inputs[:count]
        with streams.using(self.upload):
            copy_(
                inputs, slot.staged[:count], scale=self.scale, shift=self.shift, non_blocking=True
            )
        slot.uploaded.set(self.upload)

        slot.uploaded.hold(self.compute)
        for start in range(0, count, self.batch_size):
            result = self._apply(inputs[start : start + self.batch_size])
            slot.outputs[start : start + len(result)] = result
            del result  # or it would stay allocated through the next batch
        slot.computed.set(self.compute)

        slot.computed.hold(self.download)
        with streams.using(self.download):
            slot.landed[:count].copy_(slot.outputs[:count], non_blocking=True)
        slot.downloaded.set(self.download)

    def _apply(self, batch: torch.Tensor) -> torch.Tensor:
        result = kept(self.inputs.call(batch), self.output)
        if result.shape[:1] != batch.shape[:1]:
            raise BadInput(
                f"The model gave shape {tuple(result.shape)} for a batch of {len(batch)}, "
                "but must give a row for each sample."
            )
        if self.row_form is None:
            self.row_form = result.shape[1:], result.dtype
            self.results.expect(*self.row_form)
            self.rows = min(len(self.slots[0].inputs), self._rows_for(*self.row_form))
            for slot in self.slots:
                slot.add_outputs(self.rows, result)
        elif self.row_form != (result.shape[1:], result.dtype):
            raise BadInput(
                f"The model's result changed from shape {tuple(self.row_form[0])} and dtype "
                f"{self.row_form[1]} to {tuple(result.shape[1:])} and {result.dtype}."
            )
        return result

    def _start_collecting(self, slot: _Slot) -> Callable[[], object]:
        slot.downloaded.wait()
        return self._start(self.results.claim(slot.landed[: slot.count]))


def _in_any_mode(work: Callable[[], _T]) -> _T:
    """Run `work` in inference mode, which may write to buffers that were made in any mode."""
    with torch.inference_mode():
        return work()
