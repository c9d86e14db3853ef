"""One process's batches for one epoch.

A batch depends only on the seed, the epoch and its position, never on which worker made it or what
came before. That is what lets a resumed run equal an unbroken one. All batches of a pass have one
shape, so one memory plan serves them, and processes stay in step.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from memopt.resnet.data.datasets import Samples
from memopt.resnet.data.decoding import UnreadableImage

Transform = Callable[[Image.Image, Any], tuple[Tensor, Tensor]]
_PADDING = -1


class Batch(NamedTuple):
    pixels: Tensor  # uint8 (images * crops, 3, H, W)
    targets: Tensor
    unreadable: list[str]


@dataclass(frozen=True)
class Shard:
    rank: int
    n_ranks: int
    batch_size: int  # of each rank

    def images_in_batch(self, n_samples: int) -> int:
        return min(self.batch_size, math.ceil(n_samples / self.n_ranks))

    def deal(self, order: np.ndarray, *, wrap: bool) -> np.ndarray:
        """This rank's rows of indices. The last is filled from the start, or with padding."""
        size = self.images_in_batch(len(order))
        missing = -len(order) % (size * self.n_ranks)
        filler = np.resize(order, missing) if wrap else np.full(missing, _PADDING)
        return np.concatenate([order, filler]).reshape(-1, self.n_ranks, size)[:, self.rank]


class TrainingBatches(Dataset[Batch | None]):
    """Another image, drawn at random, stands in for an unreadable one."""

    def __init__(
        self, samples: Samples, transform: Transform, shard: Shard, seed: int, epoch: int
    ) -> None:
        self.samples = samples
        self.transform = transform
        self.key = (seed, epoch, shard.rank)
        order = np.random.default_rng((seed, epoch)).permutation(len(samples))
        self.rows = shard.deal(order, wrap=True)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: int) -> Batch | None:
        """None if no image at all is readable. An exception would not leave a worker whole."""
        seed = np.random.SeedSequence((*self.key, row + 1)).generate_state(1)[0]
        unreadable: list[str] = []
        pairs = []
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(seed))
            for index in self.rows[row]:
                if (sample := self._first_readable(int(index), unreadable)) is None:
                    return None
                pairs.append(self.transform(*sample))
        return _stack(pairs, unreadable)

    def _first_readable(self, index: int, unreadable: list[str]) -> tuple[Image.Image, Any] | None:
        for candidate in self._candidates(index):
            try:
                return self.samples[candidate]
            except UnreadableImage as error:
                unreadable.append(str(error))
        return None

    def _candidates(self, index: int) -> Iterator[int]:
        yield index
        yield from map(int, torch.randperm(len(self.samples)).numpy())


class TestBatches(Dataset[Batch]):
    """Each image counts once. A blank with the ignore label fills the gaps."""

    def __init__(
        self, samples: Samples, transform: Transform, shard: Shard, blank: tuple[Tensor, Tensor]
    ) -> None:
        self.samples = samples
        self.transform = transform
        self.blank = blank
        self.rows = shard.deal(np.arange(len(samples)), wrap=False)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: int) -> Batch:
        unreadable = []
        pairs = []
        for index in map(int, self.rows[row]):
            try:
                padding = index == _PADDING
                pairs.append(self.blank if padding else self.transform(*self.samples[index]))
            except UnreadableImage as error:
                unreadable.append(str(error))
                pairs.append(self.blank)
        return _stack(pairs, unreadable)


def _stack(pairs: list[tuple[Tensor, Tensor]], unreadable: list[str]) -> Batch:
    pixels, targets = zip(*pairs)
    return Batch(torch.stack(pixels).flatten(0, -4), torch.stack(targets), unreadable)


def _unchanged(batch: Any) -> Any:
    return batch


def prefetch(batches: Dataset[Any], workers: int, *, pin: bool) -> DataLoader[Any]:
    return DataLoader(
        batches,
        batch_size=None,
        num_workers=workers,
        collate_fn=_unchanged,
        pin_memory=pin,
        generator=torch.Generator(),  # or starting a pass would draw from the model's stream
    )
