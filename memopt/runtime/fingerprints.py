"""Take fingerprints of tensors without waiting for the device."""

import functools
from collections.abc import Callable, Iterable, Mapping

import torch

from .. import compat, streams
from ..ir import Storage, View
from ..ir import strides as layouts
from ..kernels import fingerprint, launch

_CPU = torch.device("cpu")
Pending = Callable[[], dict[Storage, int]]  # waits for the fingerprints, and returns them


class Fingerprinter:
    """For tensors that look like these views."""

    def __init__(self, views: Iterable[View], device: torch.device, triton: bool) -> None:
        self.device, triton = device, triton and not launch.interpreting()
        self.fast: list[Storage] = []
        self.slow: dict[torch.device, list[Storage]] = {}
        for view in views:
            whole_words = layouts.is_dense(view.shape, view.strides) and not view.nbytes % 4
            whole_words = whole_words and view.nbytes == view.storage.nbytes
            if view.numel and triton and whole_words and view.device == device != _CPU:
                self.fast.append(view.storage)
            elif view.numel:
                self.slow.setdefault(view.device, []).append(view.storage)

    @functools.cached_property
    def _kernel(self) -> tuple[Callable[..., None], torch.Tensor]:
        blocks = fingerprint.blocks([storage.nbytes for storage in self.fast]).to(self.device)
        start = launch.bind(fingerprint.launch(len(self.fast), len(blocks)), self.device.index)
        return start, blocks

    def _in_triton(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        start, blocks = self._kernel
        tensors = [each.clone() if each.data_ptr() % 4 else each for each in tensors]
        table = fingerprint.table(tensors).pin_memory().to(self.device, non_blocking=True)
        start(compat.cuda.raw_stream(self.device.index), table.data_ptr(), blocks.data_ptr())
        return table[: len(tensors)]

    def __call__(self, tensors: Mapping[Storage, torch.Tensor]) -> Pending:
        """Of the tensors as they are at this point of the current stream."""
        groups = [
            (storages, torch.stack([fingerprint.reference(tensors[s]) for s in storages]))
            for storages in self.slow.values()
        ]
        if self.fast:
            groups.append((self.fast, self._in_triton([tensors[s] for s in self.fast])))
        sent = []
        for storages, values in groups:
            sent.append((storages, values.to(_CPU, non_blocking=True), fence := streams.Fence()))
            fence.set(streams.current(values.device))

        def wait() -> dict[Storage, int]:
            found: dict[Storage, int] = {}
            for storages, values, fence in sent:
                fence.wait()
                found.update(zip(storages, values.tolist()))
            return found

        return wait
