"""What a plan is priced for: the card in hand, a named one that is not there, or the CPU."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from ..errors import BadInput
from ..ir import Op

PCIE_5 = 5e10  # bytes a second, either way
CUBLAS_BYTES = 33 << 20  # its workspace for one thread and stream, on an H100. Older cards' is less


class Card(NamedTuple):
    """As its data sheet, or CUDA's device properties, give it."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int
    hertz: float
    bytes_per_second: float
    memory_bytes: int
    link_bytes_per_second: float = PCIE_5

    def peak_flops(self, itemsize: int) -> float:
        nearest = max((each for each in _FLOPS if each <= self.capability), default=min(_FLOPS))
        halved = "GeForce" in self.name and itemsize < 8  # when they sum in float32
        return _FLOPS[nearest][itemsize] * self.multiprocessors * self.hertz / (1 + halved)


# Of a dense product, for one multiprocessor in one cycle, by element size. Four bytes are TF32.
_FLOPS = {
    (7, 0): {2: 1024, 4: 128, 8: 64},
    (7, 5): {2: 1024, 4: 128, 8: 4},
    (8, 0): {2: 2048, 4: 1024, 8: 128},
    (8, 6): {2: 1024, 4: 512, 8: 4},
    (9, 0): {2: 4096, 4: 2048, 8: 256},
    (10, 0): {2: 8192, 4: 4096, 8: 128},
    (12, 0): {2: 1024, 4: 512, 8: 4},
}
_H100 = Card("H100", (9, 0), 132, 1.98e9, 3.35232e12, 80 << 30)
CARDS = (
    Card("T4", (7, 5), 40, 1.59e9, 3.2e11, 15 << 30, PCIE_5 / 4),
    Card("L4", (8, 9), 58, 2.04e9, 3e11, 22 << 30, PCIE_5 / 2),
    Card("GeForce RTX 3090", (8, 6), 82, 1.695e9, 9.36e11, 24 << 30, PCIE_5 / 2),
    Card("GeForce RTX 4090", (8, 9), 128, 2.52e9, 1.008e12, 24 << 30, PCIE_5 / 2),
    Card("A100", (8, 0), 108, 1.41e9, 2.039e12, 80 << 30, PCIE_5 / 2),
    _H100,
    Card("H200", (9, 0), 132, 1.98e9, 4.8e12, 140 << 30),
)
# What an H100 sustains inside a training step. Other cards get the same share of their peaks.
_H100_BYTES, _H100_FLOPS = 2.8e12, {2: 6.5e14, 4: 2.8e14, 8: 4e13}


class Trials(Protocol):
    """What only running something on the machine can tell."""

    def workspace(self, op: Op) -> int | None:
        """The bytes that a library call takes for itself. None if it cannot be tried."""

    def cublas_bytes(self, device: torch.device, backward: bool) -> int:
        """What cuBLAS allocates for good on first use; 0 if it already has."""


@dataclass(frozen=True, eq=False)
class Machine:
    """The defaults are the proportions of one CPU core."""

    device_type: str = "cpu"  # of the graphs that it prices. Any others run on its host
    card: Card | None = None
    triton: bool = False
    pools: bool = True  # whether the allocator has private pools, which protect cuBLAS's workspace
    trials: Trials | None = None  # without them, workspaces are estimated
    lends: bool = True  # whether a card's allocator can be led to holes in the arena

    @staticmethod
    def named(name: str) -> Machine:
        """For a card such as "A100" or "rtx 4090", which need not be there."""
        words = set(name.lower().split())
        cards = [card for card in CARDS if words <= set(card.name.lower().split())]
        if len(cards) != 1:
            known = ", ".join(card.name for card in CARDS)
            raise BadInput(f"{name!r} does not name one of these cards: {known}")
        return Machine("cuda", cards[0], triton=cards[0].capability >= (8, 0))

    @property
    def fuses_products(self) -> bool:
        """Our own products need Hopper's tensor cores and shared memory to keep up with cuBLAS."""
        return self.triton and self.card is not None and self.card.capability == (9, 0)

    def pricing(self, device: torch.device) -> Machine:
        return self if device.type == self.device_type else _HOST

    def roofline(self) -> Roofline:
        if (card := self.card) is None:
            return Roofline(5e9, {2: 5e10, 4: 8e10, 8: 3e10}, 2e-5, 0.0, PCIE_5, 64)
        if not (card.hertz and card.bytes_per_second):  # some drivers do not report clocks
            card = _H100._replace(link_bytes_per_second=card.link_bytes_per_second)
        flops = {n: f * (card.peak_flops(n) / _H100.peak_flops(n)) for n, f in _H100_FLOPS.items()}
        bandwidth = _H100_BYTES * (card.bytes_per_second / _H100.bytes_per_second)
        return Roofline(bandwidth, flops, 4e-6, 3.5e-5, card.link_bytes_per_second, 512)


class Roofline(NamedTuple):
    bytes_per_second: float
    flops: Mapping[int, float]  # a second, by element size
    overhead: float  # seconds an op
    launch: float  # seconds that the host takes to issue one
    link_bytes_per_second: float
    alignment: int  # what the allocator rounds sizes up to


_HOST = Machine()
