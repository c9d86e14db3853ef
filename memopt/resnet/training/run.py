"""A whole run: epochs, scores and checkpoints."""

import math
import time
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from ...api import status
from ...compat.tensors import map_tensors
from ...errors import BadInput
from ...sizes import format_bytes
from ...terminal import notice, printable
from ..api import saves_memory
from ..checkpoint import BEST, LATEST, Checkpoint, Weights
from ..data.listing import describe_skipped
from ..loading import not_finite
from ..options import Options, is_factory, to_record
from ..placement import pick_device
from ..recipes import RECIPES, Schedule
from . import random_state
from .metrics import describe
from .optimizer import make_optimizer
from .run_folder import LOG_VERSION, claim, prune, save_epoch
from .trainer import Trainer
from .world import join

DEFAULT_SAVE = "checkpoints"
_WORTH_A_NOTICE = 2 << 30  # bytes of checkpoints


def run(options: Options, start: Weights | None) -> None:
    with join(pick_device(options)) as world:
        random_state.seed_all(options.manual_seed)
        trainer = Trainer(options, start, world)
        if options.test_only:
            _test(trainer)
            return
        resumed = start if options.resume is not None else None
        training = Training(trainer, options, resumed.checkpoint if resumed else None)
        save = Path(options.save or (resumed.path.parent if resumed else DEFAULT_SAVE))
        with claim(save, resumed) if world.leads else nullcontext() as folder:
            training.finish(folder)


def _test(trainer: Trainer) -> None:
    trainer.prepare()
    scores = trainer.test()
    if not math.isfinite(scores["loss"]):
        raise BadInput(f"The validation loss is {scores['loss']}, so the scores mean nothing.")
    skipped = trainer.count_skipped()
    if trainer.world.leads:
        print(f"Test  {describe(scores)}" + (f" | {describe_skipped(skipped)}" if skipped else ""))


class Training:
    """Everything that changes from epoch to epoch, and so goes into a checkpoint."""

    def __init__(self, trainer: Trainer, options: Options, resumed: Checkpoint | None) -> None:
        self.trainer, self.options, self.resumed = trainer, options, resumed
        self.world, self.device = trainer.world, trainer.device
        self.last_epoch = options.n_epochs or RECIPES[options.dataset].epochs
        self.metric = "mean_iou" if trainer.architecture.dense else "top1"
        self.infinite_by_design = not_finite(trainer.model)
        self.optimizer = make_optimizer(trainer.model, options, resumed)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=options.precision == "half")
        if resumed is None:
            self.first_epoch = options.epoch_number
            self.schedule = replace(RECIPES[options.dataset].schedule, lr=options.lr)
            self.history: list[dict[str, Any]] = []
            self.best_score = -math.inf
            if self.first_epoch > self.last_epoch:
                raise BadInput(
                    f"--epoch-number {self.first_epoch} is past the last epoch, {self.last_epoch}."
                )
        else:
            self.first_epoch = resumed.epoch + 1
            self.schedule = replace(Schedule(**resumed.schedule), lr=options.lr)
            self.history = list(resumed.history)
            self.best_score = resumed.best_score
            if resumed.scaler:
                self.scaler.load_state_dict(resumed.scaler)

    def finish(self, folder: Path | None) -> None:
        """Train the remaining epochs. Only the leading process has a `folder`."""
        if self.first_epoch > self.last_epoch:
            if folder is not None:
                notice(f"the run is at epoch {self.first_epoch - 1}: raise --n-epochs to go on")
            return
        if folder is not None:
            print(printable(self._headline()), flush=True)
        self.trainer.prepare()
        replica = self.world.wrap(self.trainer.model)
        self._start_random_streams()
        for epoch in range(self.first_epoch, self.last_epoch + 1):
            summary = self._epoch(epoch, replica)
            random_states = self.world.gather(random_state.capture(self.device))
            if folder is not None:
                self._save(folder, self._checkpoint(epoch, random_states))
                print(summary, flush=True)
        if folder is not None:
            where = f": {folder / BEST}" if (folder / BEST).exists() else ""
            print(f"Best {describe({self.metric: self.best_score})}{printable(where)}")

    def _save(self, folder: Path, checkpoint: Checkpoint) -> None:
        save_epoch(folder, checkpoint)
        if self.options.keep is not None:
            prune(folder, checkpoint, self.options.keep)
        elif checkpoint.epoch == self.first_epoch:
            total = (folder / LATEST).stat().st_size * (self.last_epoch - self.first_epoch + 1)
            if total > _WORTH_A_NOTICE:
                notice(
                    f"this run's checkpoints will take {format_bytes(total)}: "
                    "--keep 1 keeps only the last epoch and the best"
                )

    def _headline(self) -> str:
        net, data = self.trainer.architecture, self.trainer.data
        name = net.net_type if is_factory(net.net_type) else f"{net.net_type}-{net.depth}"
        where = str(self.device) if self.world.size == 1 else f"{self.world.size} processes"
        return (
            f"Training {name} on {where}: {len(data.classes)} classes, "
            f"{len(data.train or ())} training and {len(data.val)} validation images"
        )

    def _start_random_streams(self) -> None:
        random_state.seed_all(self.options.manual_seed + self.first_epoch * 2**16 + self.world.rank)
        if self.resumed is not None and self.world.rank < len(self.resumed.random_state):
            random_state.restore(self.resumed.random_state[self.world.rank], self.device)

    def _epoch(self, epoch: int, replica: torch.nn.Module) -> str:
        """Train, test and add to the history. Returns the line to print."""
        began = time.perf_counter()
        rate = self.optimizer.param_groups[0]["lr"] = self.schedule.rate(epoch)
        trained = self.trainer.train(epoch, replica, self.optimizer, self.scaler)
        tested = self.trainer.test()
        self._check_finite(epoch, tested["loss"])
        if best := self._is_best(tested):
            self.best_score = tested[self.metric]
        skipped = self.trainer.count_skipped()

        entry: dict[str, Any] = {"format_version": LOG_VERSION, "epoch": epoch, "lr": rate}
        entry |= {f"train_{name}": trained.get(name) for name in ("loss", "top1", "top5")}
        entry |= {f"val_{name}": value for name, value in tested.items()}
        entry |= {name: trained[name] for name in ("images_per_second", "peak_memory_bytes")}
        entry |= {"seconds": time.perf_counter() - began, "skipped_images": skipped, "best": best}
        if saves_memory(self.options):
            calls = status(self.trainer.model)
            entry |= {"planned_calls": calls.planned_calls, "eager_calls": dict(calls.eager_calls)}
        self.history.append({name: _json_value(value) for name, value in entry.items()})
        summary = f"Epoch {epoch}/{self.last_epoch}  {describe(trained)} | val {describe(tested)}"
        return f"{summary} | {describe_skipped(skipped)}" if skipped else summary

    def _check_finite(self, epoch: int, val_loss: float) -> None:
        """Stop a diverged run. After the test all processes have equal buffers, and so agree."""
        broken = not_finite(self.trainer.model, self.infinite_by_design)
        if broken or not math.isfinite(val_loss):
            culprit = broken[0] if broken else "the validation loss"
            remedy = ", or use --precision bf16" if self.options.precision == "half" else ""
            raise BadInput(
                f"Training diverged in epoch {epoch}, which is not saved: {culprit} is not finite. "
                f"Lower --lr{remedy}."
            )

    def _is_best(self, tested: dict[str, float]) -> bool:
        """Whether the epoch beats the best by score, or else by loss. A best with none loses."""
        loss = next((entry["val_loss"] for entry in reversed(self.history) if entry["best"]), None)
        return loss is None or (tested[self.metric], -tested["loss"]) > (self.best_score, -loss)

    def _checkpoint(self, epoch: int, random_states: list[dict[str, Any]]) -> Checkpoint:
        weights = dict(self.trainer.model.state_dict())
        return Checkpoint(
            epoch=epoch,
            state_dict=map_tensors(lambda weight: weight.cpu().contiguous(), weights),
            architecture=self.trainer.architecture,
            preprocess=self.trainer.preprocess,
            classes=self.trainer.data.classes,
            optimizer=self.optimizer.state_dict(),
            scaler=self.scaler.state_dict(),
            schedule=asdict(self.schedule),
            random_state=random_states,
            best_score=self.best_score,
            history=self.history,
            options=to_record(self.options),
        )


def _json_value(value: object) -> object:
    """The value, or None for NaN and infinity, which JSON lacks."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
