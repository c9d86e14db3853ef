"""The folder that a run saves to: its checkpoints and its log."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from memopt.atomic import atomic_replace
from memopt.resnet.checkpoint import (
    BEST,
    LATEST,
    Checkpoint,
    Weights,
    checkpoints_in,
    epoch_file,
    read_checkpoint,
)
from memopt.resnet.display import notice

LOG = "log.jsonl"
LOG_VERSION = 1


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def save(self, checkpoint: Checkpoint, *, best: bool) -> None:
        """`latest.pt` goes last: a kill before it repeats the epoch, and so the other writes."""
        content = checkpoint.to_bytes()
        for name in (epoch_file(checkpoint.epoch), *([BEST] if best else []), LATEST):
            self._write(name, content)
        with (self.path / LOG).open("ab") as log:
            log.write(_lines(checkpoint.history[-1:]))

    def _write(self, name: str, content: bytes) -> None:
        # Not through a link: a `latest.pt` that leads to an earlier epoch would overwrite it.
        with atomic_replace(self.path / name) as file:
            file.write(content)

    def catch_up(self, origin: Path, checkpoint: Checkpoint) -> None:
        """Make the log and the best model agree with the checkpoint, after a kill or a move."""
        self._write(LOG, _lines(checkpoint.history))
        if checkpoint.history[-1]["best"]:
            self._write(BEST, origin.read_bytes())
        elif not (self.path / BEST).exists():
            epoch = max(entry["epoch"] for entry in checkpoint.history if entry["best"])
            for candidate in (origin.with_name(BEST), origin.with_name(epoch_file(epoch))):
                if _holds_ancestor(candidate, checkpoint):
                    self._write(BEST, candidate.read_bytes())
                    break


def _lines(history: list[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(entry, allow_nan=False) + "\n" for entry in history).encode()


def _descends(checkpoint: Checkpoint, ancestor: Checkpoint) -> bool:
    """Histories hold timings, so no two runs share one, even with equal seeds."""
    return checkpoint.history[: len(ancestor.history)] == ancestor.history


def _holds_ancestor(path: Path, checkpoint: Checkpoint) -> bool:
    try:
        return _descends(checkpoint, read_checkpoint(path))
    except (OSError, ValueError):
        return False


@contextmanager
def claim(path: Path, resumed: Weights | None) -> Iterator[RunFolder]:
    """Lock the folder, provided that it is free or holds the past of the `resumed` run."""
    if path.exists() and not path.is_dir():
        raise ValueError(f"Cannot save to {path}: it is not a folder.")
    path.mkdir(parents=True, exist_ok=True)
    with (path / ".lock").open("a") as lock:
        _lock(lock, path)
        checkpoint = None if resumed is None else resumed.checkpoint
        _check_free(path, checkpoint)
        for pattern in (".*.pt.*.partial", f".{LOG}.*.partial"):  # left by a kill
            for partial in path.glob(pattern):
                partial.unlink()
        folder = RunFolder(path)
        if resumed is not None and checkpoint is not None:
            folder.catch_up(resumed.path, checkpoint)
        yield folder


def _lock(file: TextIO, folder: Path) -> None:
    """Not flock: forked loaders would inherit that, and hold it for seconds after a kill."""
    try:
        import fcntl

        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        raise ValueError(f"Another run is saving to {folder}: choose another --save.") from None
    except (ImportError, OSError):  # Windows, and some network file systems
        notice(f"{folder} cannot be locked: start no other run there")


def _check_free(path: Path, resumed: Checkpoint | None) -> None:
    files = checkpoints_in(path)
    if not files and not (path / LOG).exists():
        return
    if resumed is None:
        raise ValueError(
            f"{path} already holds a run: continue it with --resume {path}, "
            "or choose another --save."
        )
    if not files and _lines(resumed.history).startswith((path / LOG).read_bytes()):
        return
    for file in files:
        try:
            newest = read_checkpoint(file)
        except ValueError:
            continue  # a damaged file is no loss
        if _descends(resumed, newest):
            return
        if _descends(newest, resumed):
            raise ValueError(
                f"{path} already reaches epoch {newest.epoch}: to go on from epoch "
                f"{resumed.epoch} without overwriting it, choose another --save."
            )
        break
    raise ValueError(f"{path} holds another run: choose another --save.")
