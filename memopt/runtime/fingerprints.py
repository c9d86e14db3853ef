"""Take fingerprints of tensors without waiting for the device."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from .. import compat, streams
from ..ir import Storage, View, is_symbolic
from ..ir import strides as layouts
from ..kernels import fingerprint, launch


class Pending:
    """Fingerprints on their way to the host."""

    def __init__(self, sent: list[tuple[list[Storage], torch.Tensor, streams.Fence]]) -> None:
        self._sent = sent

    def have_arrived(self) -> bool:
        return all(fence.passed() for _, _, fence in self._sent)

    @functools.cached_property
    def values(self) -> dict[Storage, int]:
        """Waits for them."""
        found: dict[Storage, int] = {}
        for group, values, fence in self._sent:
            fence.wait()
            found.update(zip(group, values.tolist()))
        return found


class Fingerprinter:
    """For tensors that look like these views."""

    def __init__(self, views: Iterable[View], device: torch.device, triton: bool) -> None:
        self.views, self.device = {view.storage: view for view in views}, device
        self.triton = triton and device.type == "cuda" and not launch.interpreting()
        self._ways: dict[frozenset[Storage], list[tuple[list[Storage], Callable[..., Any]]]] = {}

    def _fits_the_kernel(self, view: View) -> bool:
        words = view.nbytes == view.storage.size and not view.nbytes % 4
        here = self.triton and view.device == self.device
        return here and words and layouts.is_dense(view.shape, view.strides)

    def _ways_for(self, storages: frozenset[Storage]) -> list[tuple[list[Storage], Any]]:
        """Groups, each with the function that gives a vector of their fingerprints."""
        groups: dict[torch.device | bool, list[Storage]] = {}
        for storage, view in self.views.items():
            if storage in storages and view.numel:
                # Those of fixed size are apart, so that their long table is made only once.
                key = is_symbolic(storage.size) if self._fits_the_kernel(view) else view.device
                groups.setdefault(key, []).append(storage)
        return [
            (group, _in_triton(self.device) if isinstance(key, bool) else _in_pytorch)
            for key, group in groups.items()
        ]

    def __call__(
        self, storages: frozenset[Storage], tensors: Mapping[Storage, torch.Tensor]
    ) -> Pending:
        """Of these tensors, as they are at this point of the current stream."""
        if storages not in self._ways:
            self._ways[storages] = self._ways_for(storages)
        sent = []
        for group, way in self._ways[storages]:
            values = way([tensors[storage] for storage in group])
            sent.append((group, values.to("cpu", non_blocking=True), fence := streams.Fence()))
            fence.set(streams.current(values.device))
        return Pending(sent)


def _in_pytorch(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack([fingerprint.reference(tensor) for tensor in tensors])


def _in_triton(device: torch.device) -> Callable[..., torch.Tensor]:
    start = launch.bind_open(fingerprint.launch(1, 1), device.index)

    def uploaded(table: torch.Tensor) -> torch.Tensor:
        return table.pin_memory().to(device, non_blocking=True)

    @functools.lru_cache(1)
    def blocks_for(sizes: tuple[int, ...], stream: int) -> torch.Tensor:
        return uploaded(fingerprint.blocks(sizes))

    @functools.lru_cache(1)  # a copy on the card is quicker than a new upload
    def table_for(addresses: tuple[int, ...], stream: int) -> torch.Tensor:
        return uploaded(fingerprint.table(addresses))

    def take(tensors: list[torch.Tensor]) -> torch.Tensor:
        addresses = tuple(map(torch.Tensor.data_ptr, tensors))
        if functools.reduce(operator.or_, addresses) % 4:
            return take([each.clone() if each.data_ptr() % 4 else each for each in tensors])
        stream = compat.cuda.raw_stream(device.index)
        blocks = blocks_for(tuple([each.nbytes for each in tensors]), stream)
        table = table_for(addresses, stream).clone()
        sizes = launch.sizes(fingerprint.launch(len(tensors), blocks.size(0)))
        start(sizes, stream, table.data_ptr(), blocks.data_ptr())
        return table[: len(tensors)]

    return take
