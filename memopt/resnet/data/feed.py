"""Joins a dataset to its transforms and its loader."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from ..options import Options
from ..placement import pick_device
from ..recipes import Preprocess
from .batches import Batch, Shard, Transform, training_batch, validation_batch
from .datasets import Data
from .transforms import Augment, Crop, Letterbox

_MOST_WORKERS = 8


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
        make = partial(training_batch, self.data.train, self.augment)
        return prefetch(make, jobs, self.workers, pin=self.pin)

    def test(self) -> DataLoader[Batch | None]:
        rows = self.test_shard.deal(np.arange(len(self.data.val)), wrap=False)
        make = partial(validation_batch, self.data.val, self.crop, self.blank)
        return prefetch(make, rows, self.workers, pin=self.pin)
