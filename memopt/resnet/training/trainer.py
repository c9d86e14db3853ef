"""One pass over the training set, and one over the validation set."""

import time
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from memopt.resnet.architecture import Architecture
from memopt.resnet.data.batches import Batch
from memopt.resnet.data.feed import Feed
from memopt.resnet.display import Skipped, progress_bar
from memopt.resnet.factory import blaming
from memopt.resnet.machine import Placement
from memopt.resnet.preprocess import Preprocess
from memopt.resnet.training.metrics import PixelTally, Tally, peak_memory, reset_peak_memory
from memopt.resnet.training.world import World


@dataclass(frozen=True)
class Trainer:
    model: nn.Module
    architecture: Architecture
    criterion: nn.CrossEntropyLoss
    preprocess: Preprocess
    placement: Placement
    feed: Feed
    world: World
    skipped: Skipped = field(default_factory=Skipped)

    def train(
        self,
        epoch: int,
        replica: nn.Module,
        optimizer: torch.optim.Optimizer,
        scaler: torch.amp.GradScaler,
    ) -> dict[str, Any]:
        """`replica` is the model, inside DDP if there are several processes."""
        device = self.placement.device
        tally = Tally(self.criterion.ignore_index, device)
        batches = self.feed.training(epoch)
        images, began = 0, time.perf_counter()

        def figures() -> dict[str, Any]:
            return tally.read() | {  # reading waits for the GPU, so the clock is read after it
                "images_per_second": images / (time.perf_counter() - began),
                "peak_memory_bytes": peak_memory(device),
            }

        replica.train()
        reset_peak_memory(device)
        with progress_bar(
            f"Epoch {epoch}", len(batches), figures, show=self.world.leads
        ) as advance:
            for batch in batches:
                scaler.scale(self._loss(replica, batch, tally)).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                images += len(batch.targets) * self.world.size
                advance()
        tally.merge(self.world)
        return figures()

    @torch.no_grad()
    def test(self) -> dict[str, float]:
        ignore, device = self.criterion.ignore_index, self.placement.device
        if self.architecture.dense:
            tally: Tally = PixelTally(ignore, device, self.architecture.n_classes)
        else:
            tally = Tally(ignore, device)
        batches = self.feed.test()
        self.world.share_buffers(self.model)
        self.model.eval()
        with progress_bar("Test", len(batches), tally.read, show=self.world.leads) as advance:
            for batch in batches:
                self._loss(self.model, batch, tally)
                advance()
        tally.merge(self.world)
        if not (scores := tally.read()):
            raise ValueError("None of the validation images is readable and labelled.")
        return scores

    def _loss(self, model: nn.Module, batch: Batch, tally: Tally) -> Tensor:
        self.skipped.add(batch.unreadable)
        images = self.placement.empty_images(batch.pixels.shape)
        self.preprocess.normalise(batch.pixels, out=images)
        targets = batch.targets.to(self.placement.device, non_blocking=True)
        with blaming(self.architecture.net_type, images.shape), self.placement.autocast():
            scores = model(images)
        self._check(scores, len(images), targets)
        scores = scores.to(images.dtype)  # a sum over pixels overflows half precision
        if len(scores) > len(targets):
            scores = scores.unflatten(0, (len(targets), -1)).mean(1)  # over each image's crops
        loss = self.criterion(scores, targets)
        tally.add(scores, targets, loss)
        return loss

    def _check(self, scores: object, n_images: int, targets: Tensor) -> None:
        """A factory's network may return anything."""
        n_classes = len(self.feed.data.classes)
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
        raise ValueError(
            f"For {n_classes} classes the network must return scores of shape {expected}, "
            f"not {found}. If it ends in a linear layer, try --reset-classifier."
        )
