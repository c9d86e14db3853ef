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

from .datasets import Samples
from .decoding import UnreadableImage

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


def training_batch(samples: Samples, transform: Transform, job: tuple[Any, Any]) -> Batch | None:
    """The batch for a seed and a row of indices. A random image stands in for an unreadable one.

    None if no image at all is readable: a loader would put a traceback in an exception's message.
    """
    seed, row = job
    unreadable: list[str] = []
    pairs = []
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))
        for index in row:
            tries = (_read(samples, each, unreadable) for each in _candidates(index, len(samples)))
            if (sample := next(filter(None, tries), None)) is None:
                return None
            pairs.append(transform(*sample))
    return _stack(pairs, unreadable)


def validation_batch(
    samples: Samples, transform: Transform, blank: tuple[Tensor, Tensor], row: np.ndarray
) -> Batch:
    """The batch for a row of indices. `blank`, with the ignore label, fills the gaps."""
    unreadable: list[str] = []
    found = (None if index == _PADDING else _read(samples, index, unreadable) for index in row)
    return _stack([transform(*sample) if sample else blank for sample in found], unreadable)


def _candidates(index: int, count: int) -> Iterator[int]:
    yield index
    yield from torch.randperm(count).numpy()


def _read(samples: Samples, index: int, unreadable: list[str]) -> tuple[Image.Image, Any] | None:
    try:
        return samples[int(index)]
    except UnreadableImage as error:
        unreadable.append(str(error))
        return None


def _stack(pairs: list[tuple[Tensor, Tensor]], unreadable: list[str]) -> Batch:
    pixels, targets = zip(*pairs)
    return Batch(torch.stack(pixels).flatten(0, -4), torch.stack(targets), unreadable)
