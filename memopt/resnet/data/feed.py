"""One process's batches for one epoch.

A batch depends only on the seed, the epoch and its position, never on which worker made it or what
came before. That is what lets a resumed run equal an unbroken one. All batches of a pass have one
shape, so one memory plan serves them, and processes stay in step.
"""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader

from ..options import Options
from ..placement import pick_device
from ..recipes import Preprocess
from .datasets import Data, Samples
from .decoding import UnreadableImage
from .transforms import Augment, Crop, Letterbox

Transform = Callable[[Image.Image, Any], tuple[Tensor, Tensor]]
_PADDING = -1
_MOST_WORKERS = 8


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


def default_workers() -> int:
    """This process's share of the cores, less one for itself."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    share = (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return max(0, min(_MOST_WORKERS, share - 1))


def prefetch(make: Callable[[Any], Any], jobs: Any, workers: int, *, pin: bool) -> DataLoader[Any]:
    """`make(job)` for each of a sequence of jobs, done ahead by `workers` processes."""
    own = torch.Generator()  # or starting a pass would draw from the model's random numbers
    return DataLoader(
        jobs, None, num_workers=workers, collate_fn=make, pin_memory=pin, generator=own
    )


class Feed:
    def __init__(
        self, data: Data, options: Options, preprocess: Preprocess, shard: Shard, ignore_index: int
    ) -> None:
        self.data, self.shard, self.seed = data, shard, options.manual_seed
        self.size = size = preprocess.size
        self.pin = pick_device(options).type == "cuda"
        automatic = 0 if options.dataset == "digits" else default_workers()
        self.workers = automatic if options.n_threads is None else options.n_threads

        self.augment: Transform
        self.crop: Transform
        if options.dataset == "segmentation":
            self.augment = Letterbox(size, ignore_index, augment=True)
            self.crop = Letterbox(size, ignore_index, augment=False)
            self.n_crops = 1
            shape, target = [3, size, size], torch.full((size, size), ignore_index)
        else:
            self.augment = Augment(options.dataset, size)
            self.crop = crop = Crop(options.dataset, preprocess, options.ten_crop)
            self.n_crops = crop.n_crops
            shape, target = [self.n_crops, 3, size, size], torch.tensor(ignore_index)
        self.blank = torch.zeros(shape, dtype=torch.uint8), target
        self.test_shard = replace(shard, batch_size=max(1, shard.batch_size // self.n_crops))

    def first_shape(self) -> tuple[int, int, int, int]:
        """The shape of the training batches, or of the test batches when there are none."""
        if self.data.train is None:
            count = self.n_crops * self.test_shard.images_in_batch(len(self.data.val))
        else:
            count = self.shard.images_in_batch(len(self.data.train))
        return count, 3, self.size, self.size

    def training(self, epoch: int) -> DataLoader[Batch | None]:
        assert self.data.train is not None
        order = np.random.default_rng((self.seed, epoch)).permutation(len(self.data.train))
        rows = self.shard.deal(order, wrap=True)
        jobs = [((self.seed, epoch, self.shard.rank, n), row) for n, row in enumerate(rows, 1)]
        make = partial(_training_batch, self.data.train, self.augment)
        return prefetch(make, jobs, self.workers, pin=self.pin)

    def test(self) -> DataLoader[Batch | None]:
        rows = self.test_shard.deal(np.arange(len(self.data.val)), wrap=False)
        make = partial(_validation_batch, self.data.val, self.crop, self.blank)
        return prefetch(make, rows, self.workers, pin=self.pin)


def _training_batch(samples: Samples, transform: Transform, job: tuple[Any, Any]) -> Batch | None:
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


def _validation_batch(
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
