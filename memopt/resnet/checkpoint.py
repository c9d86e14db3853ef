"""The checkpoint format, and the other weight files that a network can start from."""

import io
import re
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import torch

from ..compat.tensors import map_tensors
from ..errors import BadInput, MissingFile, setting
from .files import read_tensors
from .models import Architecture
from .options import Options, PathLike
from .recipes import Preprocess
from .state_dicts import find_state, unwrappings

FORMAT = "memopt.resnet"
FORMAT_VERSION = 1
LATEST = "latest.pt"
BEST = "model_best.pt"
_HUB_FILES = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class Checkpoint:
    """Stored as a dict of these fields, holding nothing but tensors and built-in types."""

    epoch: int  # the last one finished
    state_dict: dict[str, Any]
    architecture: Architecture
    preprocess: Preprocess
    classes: list[str]
    optimizer: dict[str, Any]
    scaler: dict[str, Any]
    schedule: dict[str, Any]
    random_state: list[dict[str, Any]]  # by rank
    best_score: float
    history: list[dict[str, Any]]  # the lines of the log
    options: dict[str, Any]

    def to_bytes(self) -> bytes:
        record: dict[str, Any] = vars(self) | {"format": FORMAT, "format_version": FORMAT_VERSION}
        record.update(architecture=asdict(self.architecture), preprocess=asdict(self.preprocess))
        buffer = io.BytesIO()
        torch.save(map_tensors(torch.Tensor.cpu, record), buffer)
        return buffer.getvalue()


@dataclass(frozen=True)
class Weights:
    """A file to start from. Only memopt's own come with a `checkpoint`."""

    path: Path
    state: dict[str, Any]
    architecture: Architecture | None
    checkpoint: Checkpoint | None


def checkpoints_in(folder: Path) -> list[Path]:
    """A run's checkpoints, in the order that a resume prefers them."""
    by_epoch = {
        int(match[1]): path
        for path in folder.glob("model_*.pt")
        if (match := re.fullmatch(r"model_(\d+)\.pt", path.name))
    }
    newest_first = [by_epoch[epoch] for epoch in sorted(by_epoch, reverse=True)]
    return [path for path in (folder / LATEST, *newest_first, folder / BEST) if path.is_file()]


def read_checkpoint(path: Path) -> Checkpoint:
    if (checkpoint := _parse(path, read_tensors(path))) is None:
        raise BadInput(
            f"{path} is not a memopt checkpoint: start from bare weights with {setting('retrain')}."
        )
    return checkpoint


def _parse(path: Path, record: dict[str, Any]) -> Checkpoint | None:
    """The checkpoint in a file's dict, or None if the file is another program's."""
    if not (isinstance(record.get("format"), str) and record["format"] == FORMAT):
        return None
    if (version := record.get("format_version")) != FORMAT_VERSION:
        raise BadInput(
            f"{path} has format version {version}, and this memopt reads {FORMAT_VERSION}: "
            "upgrade memopt."
        )
    try:
        values = {field.name: record[field.name] for field in fields(Checkpoint)}
        values["architecture"] = Architecture(**values["architecture"])
        values["preprocess"] = Preprocess(**values["preprocess"])
    except (KeyError, TypeError) as error:
        raise BadInput(f"{path} is an incomplete checkpoint: {error!r}.") from error
    return Checkpoint(**values)


def read_start(options: Options) -> Weights | None:
    """The file that the options resume or retrain from, if any."""
    if options.resume is not None:
        return _read_resume(options.resume)
    return None if options.retrain is None else read_weights(options.retrain)


def _read_resume(location: PathLike) -> Weights:
    """A checkpoint file, or the latest checkpoint in a run's folder."""
    path = Path(location)
    if not path.exists():
        raise MissingFile(f"Cannot resume: {path} does not exist.")
    others: list[Path] = []
    if path.is_dir():
        if not (found := checkpoints_in(path)):
            raise MissingFile(f"Cannot resume: {path} holds no checkpoint.")
        path, *others = found
    try:
        checkpoint = read_checkpoint(path)
    except BadInput as error:
        if not others:
            raise
        raise BadInput(f"{error} Try resuming from {others[0]}.") from error
    return Weights(path, checkpoint.state_dict, checkpoint.architecture, checkpoint)


def read_weights(location: PathLike) -> Weights:
    """A checkpoint or a bare state dict. A folder stands for the best model in it."""
    path = Path(location)
    if not path.exists():
        raise MissingFile(f"The model file {path} does not exist.")
    if path.is_dir():
        candidates = [path / BEST, *checkpoints_in(path), *(path / name for name in _HUB_FILES)]
        if not (found := [file for file in candidates if file.is_file()]):
            raise MissingFile(f"{path} holds no checkpoint: name the model's file.")
        path = found[0]
    record = read_tensors(path)
    if (checkpoint := _parse(path, record)) is not None:
        return Weights(path, checkpoint.state_dict, checkpoint.architecture, checkpoint)
    state = find_state(record, path)
    architectures = map(Architecture.from_weights, unwrappings(state))
    return Weights(path, state, next(filter(None, architectures), None), None)
