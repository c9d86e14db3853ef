"""The folder that a run saves to: its checkpoints and its log."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from ...atomic import atomic_replace
from ...errors import BadInput, UsageError
from ...terminal import notice
from ..checkpoint import BEST, LATEST, Checkpoint, Weights, checkpoints_in, read_checkpoint

LOG = "log.jsonl"
LOG_VERSION = 1


def save_epoch(folder: Path, checkpoint: Checkpoint) -> None:
    """Write an epoch's files. `latest.pt` goes last, so a kill before it repeats the epoch."""
    content, best = checkpoint.to_bytes(), [BEST] if checkpoint.history[-1]["best"] else []
    for name in (f"model_{checkpoint.epoch}.pt", *best, LATEST):
        _write(folder / name, content)
    with (folder / LOG).open("ab") as log:
        log.write(_lines(checkpoint.history[-1:]))


def prune(folder: Path, newest: Checkpoint, keep: int) -> None:
    """Delete this run's files of all but its last `keep` epochs. Call it after `save_epoch`.

    A file stays if a link in the folder leads to it, or if it is the only copy of the best model.
    """
    epochs = [entry["epoch"] for entry in newest.history]
    best = [entry["epoch"] for entry in newest.history if entry["best"]][-1:]
    needed = {os.path.realpath(path) for path in folder.iterdir() if path.is_symlink()}
    for epoch in epochs[: max(0, len(epochs) - keep)]:
        path = folder / f"model_{epoch}.pt"
        if path.is_symlink() or os.path.realpath(path) in needed or not _holds(path, newest, epoch):
            continue
        if epoch not in best or _holds(folder / BEST, newest, epoch):
            try:
                path.unlink()
            except OSError as error:  # a run is worth more than the room
                notice(f"cannot delete {path}: {error.strerror}")


def _holds(path: Path, newest: Checkpoint, epoch: int) -> bool:
    """Whether the file is this run's checkpoint of that epoch. Its name alone proves nothing."""
    try:
        found = read_checkpoint(path) if path.is_file() else None
    except (OSError, UsageError):
        return False
    return found is not None and found.epoch == epoch and _descends(newest, found)


def _write(path: Path, content: bytes) -> None:
    # Not through a link: a `latest.pt` that leads to an earlier epoch would overwrite it.
    with atomic_replace(path) as file:
        file.write(content)


def _catch_up(folder: Path, origin: Path, checkpoint: Checkpoint) -> None:
    """Make the log and the best model agree with the checkpoint, after a kill or a move."""
    _write(folder / LOG, _lines(checkpoint.history))
    if checkpoint.history[-1]["best"]:
        _write(folder / BEST, origin.read_bytes())
    elif not (folder / BEST).exists():
        epoch = max(entry["epoch"] for entry in checkpoint.history if entry["best"])
        for candidate in (origin.with_name(BEST), origin.with_name(f"model_{epoch}.pt")):
            with suppress(FileNotFoundError, PermissionError, BadInput):
                if _descends(checkpoint, read_checkpoint(candidate)):
                    _write(folder / BEST, candidate.read_bytes())
                    break


def _lines(history: list[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(entry, allow_nan=False) + "\n" for entry in history).encode()


def _descends(checkpoint: Checkpoint, ancestor: Checkpoint) -> bool:
    """Whether one continues the other. Histories hold timings, so no two runs share one."""
    return checkpoint.history[: len(ancestor.history)] == ancestor.history


@contextmanager
def claim(path: Path, resumed: Weights | None) -> Iterator[Path]:
    """Lock the folder, provided that it is free or holds the past of the `resumed` run."""
    if path.exists() and not path.is_dir():
        raise BadInput(f"Cannot save to {path}: it is not a folder.")
    path.mkdir(parents=True, exist_ok=True)
    with (path / ".lock").open("a") as lock:
        _lock(lock, path)
        checkpoint = None if resumed is None else resumed.checkpoint
        _check_free(path, checkpoint)
        for pattern in (".*.pt.*.partial", f".{LOG}.*.partial"):  # left by a kill
            for partial in path.glob(pattern):
                partial.unlink()
        if resumed is not None and checkpoint is not None:
            _catch_up(path, resumed.path, checkpoint)
        yield path


def _lock(file: TextIO, folder: Path) -> None:
    """Lock with lockf. Forked loaders would inherit flock, and hold it for a while after a kill."""
    try:
        import fcntl

        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        raise BadInput(f"Another run is saving to {folder}: choose another --save.") from None
    except (ImportError, OSError):  # Windows, and some network file systems
        notice(f"{folder} cannot be locked: start no other run there")


def _check_free(path: Path, resumed: Checkpoint | None) -> None:
    files = checkpoints_in(path)
    if not files and not (path / LOG).exists():
        return
    if resumed is None:
        raise BadInput(
            f"{path} already holds a run: continue it with --resume {path}, "
            "or choose another --save."
        )
    if not files and _lines(resumed.history).startswith((path / LOG).read_bytes()):
        return
    for file in files:
        try:
            newest = read_checkpoint(file)
        except BadInput:
            continue  # a damaged file is no loss
        if _descends(resumed, newest):
            return
        if _descends(newest, resumed):
            raise BadInput(
                f"{path} already reaches epoch {newest.epoch}: to go on from epoch "
                f"{resumed.epoch} without overwriting it, choose another --save."
            )
        break
    raise BadInput(f"{path} holds another run: choose another --save.")
