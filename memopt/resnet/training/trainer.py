"""A network and its data, fitted to each other, and one pass over either split."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ...devices import copy_
from ...errors import BadInput
from ...terminal import notice, tracked
from ..api import optimize, saves_memory
from ..checkpoint import Weights
from ..criterion import make_criterion
from ..data.datasets import load_data
from ..data.feed import Batch, Feed, Shard
from ..loading import choose_architecture, load_network
from ..options import Options
from ..placement import pick_device, place, set_cudnn_mode
from ..recipes import RECIPES, Preprocess
from ..user_code import blaming
from .metrics import PixelTally, Tally, describe, peak_memory
from .world import World

_AUTOCAST = {"half": torch.float16, "bf16": torch.bfloat16}


class Trainer:
    def __init__(self, options: Options, start: Weights | None, world: World) -> None:
        if options.batch_size % world.size:
            raise BadInput(
                f"A batch of {options.batch_size} cannot be split evenly among "
                f"{world.size} processes."
            )
        keeps_classifier = options.resume is not None or not options.reset_classifier
        known = (
            start.checkpoint.classes if start and start.checkpoint and keeps_classifier else None
        )
        self.preprocess = _choose_preprocess(options, start)
        self.data = load_data(options, known, self.preprocess.size)
        n_classes = len(self.data.classes)
        if start is not None and known is not None and known != self.data.classes:
            odd = sorted(set(known) ^ set(self.data.classes))
            detail = f"only one has {odd[0]!r}" if odd else "the order differs"
            raise BadInput(
                f"The data's classes are not those of {start.path} ({detail}): "
                "fine-tune with --retrain and --reset-classifier."
            )
        if options.n_classes is not None and options.n_classes < n_classes:
            raise BadInput(
                f"--n-classes is {options.n_classes}, but the data has {n_classes} classes."
            )
        if known is None and options.n_classes is None:
            options = replace(options, n_classes=n_classes)

        self.model, self.architecture = load_network(options, start)
        set_cudnn_mode(options.cudnn)
        self.options, self.world, self.device = options, world, pick_device(options)
        self.layout = place(self.model, options)
        self.criterion = make_criterion(self.architecture.dense, options.ignore_label)
        shard = Shard(world.rank, world.size, options.batch_size // world.size)
        self.feed = Feed(self.data, options, self.preprocess, shard, self.criterion.ignore_index)
        self._named: set[str] = set()  # every unreadable image so far
        self._skipped: set[str] = set()  # those since `count_skipped`

    def prepare(self) -> None:
        """Name the files that were passed over, and plan if the options ask for that."""
        if self.world.leads:
            for message in self.data.notices:
                notice(message)
        if saves_memory(self.options):
            example = self._empty_images(self.feed.first_shape()).zero_()
            self.model.train(not self.options.test_only)
            with torch.set_grad_enabled(self.model.training), self._running(example):
                optimize(self.model, self.options, example)

    def train(
        self,
        epoch: int,
        replica: nn.Module,
        optimizer: torch.optim.Optimizer,
        scaler: torch.amp.GradScaler,
    ) -> dict[str, Any]:
        """`replica` is the model, inside DDP if there are several processes."""
        tally = Tally(self.criterion.ignore_index, self.device)
        images, began = 0, time.perf_counter()

        def figures() -> dict[str, Any]:
            return tally.read() | {  # reading waits for the GPU, so the clock is read after it
                "images_per_second": images / (time.perf_counter() - began),
                "peak_memory_bytes": peak_memory(self.device),
            }

        replica.train()
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
        for batch in self._each(f"Epoch {epoch}", self.feed.training(epoch), figures):
            scaler.scale(self._loss(replica, batch, tally)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            images += len(batch.targets) * self.world.size
        self.world.add_up(tally.counters)
        return figures()

    @torch.no_grad()
    def test(self) -> dict[str, float]:
        ignore, device = self.criterion.ignore_index, self.device
        if self.architecture.dense:
            tally: Tally = PixelTally(ignore, device, self.architecture.n_classes)
        else:
            tally = Tally(ignore, device)
        self.world.share_buffers(self.model)
        self.model.eval()
        for batch in self._each("Test", self.feed.test(), tally.read):
            self._loss(self.model, batch, tally)
        self.world.add_up(tally.counters)
        if not (scores := tally.read()):
            raise BadInput("None of the validation images is readable and labelled.")
        return scores

    def count_skipped(self) -> int:
        """How many unreadable images the processes have met since the last call."""
        skipped, self._skipped = self._skipped, set()
        return len(set().union(*self.world.gather(skipped)))

    def _each(
        self, title: str, batches: DataLoader[Batch | None], figures: Callable[[], dict[str, Any]]
    ) -> Iterator[Batch]:
        """The batches, under a progress bar. Each unreadable image is named once."""
        shown = self.world.leads
        for batch in tracked(batches, title, lambda: describe(figures(), " "), shown=shown):
            if batch is None:
                raise BadInput("None of the training images is readable.")
            for reason in batch.unreadable:
                if reason not in self._named:
                    notice(f"skipped {reason}")
                self._named.add(reason)
            self._skipped.update(batch.unreadable)
            yield batch

    def _empty_images(self, shape: tuple[int, ...]) -> Tensor:
        dtype = torch.float64 if self.options.precision == "double" else torch.float32
        return torch.empty(shape, dtype=dtype, device=self.device, memory_format=self.layout)

    @contextmanager
    def _running(self, images: Tensor) -> Iterator[None]:
        dtype = _AUTOCAST.get(self.options.precision)
        with (
            torch.autocast(self.device.type, dtype, enabled=dtype is not None),
            blaming(self.architecture.net_type, self.model, images, saves_memory(self.options)),
        ):
            yield

    def _loss(self, model: nn.Module, batch: Batch, tally: Tally) -> Tensor:
        images = self._empty_images(batch.pixels.shape)
        copy_(images, batch.pixels, non_blocking=True, **self.preprocess.affine())
        targets = batch.targets.to(self.device, non_blocking=True)
        with self._running(images):
            scores = model(images)
        self._check(scores, len(images), targets)
        scores = scores.to(images.dtype)  # a sum over pixels overflows half precision
        if len(scores) > len(targets):
            scores = scores.unflatten(0, (len(targets), -1)).mean(1)  # over each image's crops
        loss = self.criterion(scores, targets)
        tally.add(scores, targets, loss)
        return loss

    def _check(self, scores: object, n_images: int, targets: Tensor) -> None:
        """Refuse anything but scores for every class, since a user's network may return it."""
        n_classes = len(self.data.classes)
        expected = (n_images, n_classes, *targets.shape[1:])
        if not isinstance(scores, Tensor):
            found = f"a {type(scores).__name__}"
        elif (
            scores.ndim == len(expected)
            and scores.shape[1] >= n_classes
            and (scores.shape[0], n_classes, *scores.shape[2:]) == expected
        ):
            return
        else:
            found = f"shape {tuple(scores.shape)}"
        raise BadInput(
            f"For {n_classes} classes the network must return scores of shape {expected}, "
            f"not {found}. If it ends in a linear layer, try --reset-classifier."
        )


def _choose_preprocess(options: Options, start: Weights | None) -> Preprocess:
    preprocess = RECIPES[options.dataset].preprocess_for(choose_architecture(options, start).family)
    if start is not None and (saved := start.checkpoint) is not None:
        if saved.options.get("dataset") == options.dataset:
            preprocess = saved.preprocess
        else:
            preprocess = replace(preprocess, mean=saved.preprocess.mean, std=saved.preprocess.std)
    return replace(preprocess, size=options.image_size or preprocess.size)
