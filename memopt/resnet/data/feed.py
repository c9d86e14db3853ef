"""Joins a dataset to its transforms and its loader."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch.utils.data import DataLoader

from memopt.resnet.data.batches import (
    Batch,
    Shard,
    TestBatches,
    TrainingBatches,
    Transform,
    prefetch,
)
from memopt.resnet.data.datasets import Data
from memopt.resnet.data.transforms import Augment, Crop, Letterbox
from memopt.resnet.options import Options
from memopt.resnet.preprocess import Preprocess

_MOST_WORKERS = 8


def default_workers() -> int:
    """This process's share of the cores, less one for itself."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    share = (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return max(0, min(_MOST_WORKERS, share - 1))


@dataclass(frozen=True)
class Pass:
    loader: DataLoader[Batch | None]

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Batch]:
        for batch in self.loader:
            if batch is None:
                raise ValueError("None of the training images is readable.")
            yield batch


class Feed:
    def __init__(
        self,
        data: Data,
        options: Options,
        preprocess: Preprocess,
        shard: Shard,
        *,
        ignore_index: int,
        pin: bool,
    ) -> None:
        self.data, self.seed, self.pin = data, options.manual_seed, pin
        self.size = size = preprocess.size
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
        self.shard = shard
        self.test_shard = replace(shard, batch_size=max(1, shard.batch_size // self.n_crops))

    def first_shape(self) -> tuple[int, int, int, int]:
        """Of the training batches, or of the test batches when there are none."""
        if self.data.train is None:
            count = self.n_crops * self.test_shard.images_in_batch(len(self.data.val))
        else:
            count = self.shard.images_in_batch(len(self.data.train))
        return count, 3, self.size, self.size

    def training(self, epoch: int) -> Pass:
        assert self.data.train is not None
        batches = TrainingBatches(self.data.train, self.augment, self.shard, self.seed, epoch)
        return Pass(prefetch(batches, self.workers, pin=self.pin))

    def test(self) -> Pass:
        batches = TestBatches(self.data.val, self.crop, self.test_shard, self.blank)
        return Pass(prefetch(batches, self.workers, pin=self.pin))
