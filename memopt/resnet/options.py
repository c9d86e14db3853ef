"""Every setting of a run, checked once."""

import math
import numbers
import os
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from memopt.plan.budget import Budget
from memopt.resnet.models import DATASETS, NET_TYPES, SHORTCUT_TYPES, check_choice, integer

PathLike = str | os.PathLike[str]
CUDNN_MODES = ("fastest", "default", "deterministic")
PRECISIONS = ("single", "double", "half", "bf16")
MAX_IMAGE_SIZE = 8192

_MINIMA = {
    "manual_seed": 0,
    "n_gpu": 0,
    "n_threads": 0,
    "n_epochs": 1,
    "epoch_number": 1,
    "batch_size": 1,
    "image_size": 1,
    "depth": 0,
    "n_classes": 1,
    "ignore_label": -math.inf,
}
_PATHS = ("data", "resume", "retrain", "optim_state", "save")
_SWITCHES = ("reset_classifier", "share_grad_input", "optnet", "test_only", "ten_crop")
_MEMORY = ("share_grad_input", "optnet", "budget")
# These say how one invocation starts and where it runs, so a resumed run does not inherit them.
_PER_INVOCATION = (
    "resume",
    "retrain",
    "optim_state",
    "reset_classifier",
    "epoch_number",
    "test_only",
    "save",
    "n_gpu",
    "n_threads",
)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The flags of `memopt train`. None leaves the choice to the dataset or the loaded file."""

    # Model
    net_type: str | None = None  # "resnet", "preresnet" or "package.module:function"
    depth: int | None = None
    shortcut_type: str | None = None
    n_classes: int | None = None
    resume: PathLike | None = None
    retrain: PathLike | None = None
    reset_classifier: bool = False

    # Memory. With all three None, a resumed run keeps the checkpoint's.
    share_grad_input: bool | None = None
    optnet: bool | None = None
    budget: float | int | str | None = None

    # Machine
    n_gpu: int | None = None
    cudnn: str | None = None  # "fastest", unless the program has asked for determinism
    precision: str = "single"
    n_threads: int | None = None

    # Data
    dataset: str = "imagenet"
    data: PathLike | None = None
    image_size: int | None = None
    ignore_label: int = 255

    # Training
    manual_seed: int = 0
    n_epochs: int | None = None
    epoch_number: int = 1
    batch_size: int = 32
    lr: float = 0.1
    momentum: float = 0.9
    weight_decay: float = 1e-4
    optim_state: PathLike | None = None
    save: PathLike | None = None
    test_only: bool = False
    ten_crop: bool = False

    def __post_init__(self) -> None:
        check_choice("dataset", self.dataset, tuple(DATASETS))
        if self.cudnn is not None:
            check_choice("cudnn", self.cudnn, CUDNN_MODES)
        check_choice("precision", self.precision, PRECISIONS)
        if self.shortcut_type is not None:
            check_choice("shortcut_type", self.shortcut_type, SHORTCUT_TYPES)
        if self.net_type is not None and not is_factory(self.net_type):
            check_choice("net_type", self.net_type, (*NET_TYPES, "package.module:function"))
        for name, least in _MINIMA.items():
            value, default = getattr(self, name), getattr(Options, name)
            if value is not None or default is not None:
                object.__setattr__(self, name, integer(name, value, least))
        if (self.image_size or 0) > MAX_IMAGE_SIZE:
            raise ValueError(
                f"image_size {self.image_size} is too much to allocate: "
                f"the limit is {MAX_IMAGE_SIZE}."
            )
        for name in ("lr", "momentum", "weight_decay"):
            value = getattr(self, name)
            if not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
                raise ValueError(f"{name} must be a finite number, 0 or more, not {value!r}.")
        for name in _SWITCHES:
            if (value := getattr(self, name)) not in (None, True, False):
                raise ValueError(f"{name} must be True or False, not {value!r}.")
        for name in _PATHS:
            if not isinstance(value := getattr(self, name), str | os.PathLike | None):
                raise ValueError(f"{name} must be a path, not a {type(value).__name__}.")
        Budget.parse(self.budget)
        if self.share_grad_input and self.optnet:
            raise ValueError("share_grad_input and optnet select different plans: choose one.")
        if self.ten_crop and self.dataset == "segmentation":
            raise ValueError("ten_crop applies to classification, not to segmentation.")


def is_factory(net_type: str | None) -> bool:
    return isinstance(net_type, str) and ":" in net_type


def to_record(options: Options) -> dict[str, Any]:
    """Plain values for a checkpoint, with paths that hold in any working directory."""
    record = asdict(options)
    for name in _PATHS:
        if record[name] is not None:
            record[name] = os.path.abspath(record[name])
    return record


def from_record(record: dict[str, Any], given: dict[str, Any]) -> Options:
    """A checkpoint's settings, overridden by those `given` now.

    The network's shape comes from the checkpoint's architecture, and the memory settings from
    `inherit_memory`. A factory is never inherited: a file must not choose code to run.
    """
    known = {field.name for field in fields(Options)} - {*_PER_INVOCATION, *_MEMORY, "net_type"}
    return Options(**{name: value for name, value in record.items() if name in known} | given)


def inherit_memory(options: Options, record: dict[str, Any]) -> Options:
    if any(getattr(options, name) is not None for name in _MEMORY):
        return options
    saved: dict[str, Any] = {name: record.get(name) for name in _MEMORY}
    return replace(options, **saved)
