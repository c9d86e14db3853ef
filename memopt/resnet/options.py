"""Every setting of a run, checked once."""

# ruff: noqa: RUF009  # the calls in the defaults make dataclass fields

import math
import numbers
import os
import reprlib
from collections.abc import Callable
from dataclasses import Field, asdict, dataclass, field, fields, replace
from typing import Any

from ..errors import BadInput, setting
from ..plan.budget import Budget
from .recipes import RECIPES

PathLike = str | os.PathLike[str]
NET_TYPES = ("resnet", "preresnet")
MAX_IMAGE_SIZE = 8192
OLD_FLAGS = "kept from fb.resnet.torch"

_CHOICES = {
    "dataset": tuple(RECIPES),
    "net_type": (*NET_TYPES, "package.module:function"),
    "shortcut_type": ("A", "B", "C"),
    "cudnn": ("fastest", "default", "deterministic"),
    "precision": ("single", "double", "half", "bf16"),
}
_MEMORY = ("share_grad_input", "optnet", "budget")
# A resumed run does not inherit how an earlier invocation started, or where it ran.
_HOW_IT_STARTS = ("resume", "retrain", "optim_state", "reset_classifier", "epoch_number")
_WHERE_IT_RUNS = ("test_only", "save", "n_gpu", "n_threads")


def _group(title: str) -> Callable[..., Any]:
    """Return a maker of the fields that `memopt train --help` lists under `title`."""

    def make(default: Any, text: str, least: float = -math.inf) -> Any:
        return field(default=default, metadata={"group": title, "help": text, "least": least})

    return make


_data, _model, _memory = _group("data"), _group("model"), _group("memory")
_training, _machine = _group("training"), _group("machine")
_torch7 = _group(OLD_FLAGS)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The flags of `memopt train`. None leaves the choice to the dataset or the loaded file."""

    data: PathLike | None = _data(None, "a folder with train/ and val/ (default: the digits)")
    dataset: str = _data("imagenet", "imagenet (class folders), cifar10, cifar100, segmentation")
    image_size: int | None = _data(None, "the network's input side (default: by dataset)", least=1)
    ignore_label: int = _data(255, "mask value that is left out of the loss (default: {default})")
    n_threads: int | None = _data(None, "loader processes (default: by the cores)", least=0)

    net_type: str | None = _model(None, "resnet (default), preresnet or package.module:function")
    depth: int | None = _model(None, "18, 34 (default), 50, 101, 152, 200; CIFAR: 6n+2", least=0)
    shortcut_type: str | None = _model(None, "A, B or C (default: B; CIFAR: A)")
    retrain: PathLike | None = _model(None, "start from this checkpoint or state dict")
    reset_classifier: bool = _model(False, "replace the last linear layer")
    n_classes: int | None = _model(None, "number of outputs (default: the data's)", least=1)

    # With all three None, a resumed run keeps the checkpoint's.
    budget: float | int | str | None = _memory(None, "a fraction (0.25), a size (6GiB) or min")
    optnet: bool | None = _torch7(None, "the same as --plan")
    share_grad_input: bool | None = _torch7(None, "plan with buffers shared by module type")

    n_epochs: int | None = _training(None, "the last epoch (default: by dataset)", least=1)
    epoch_number: int = _training(1, "the first epoch (default: {default})", least=1)
    batch_size: int = _training(32, "images a step, in all processes (default: {default})", least=1)
    lr: float = _training(0.1, "initial learning rate (default: {default})")
    momentum: float = _training(0.9, "Nesterov momentum (default: {default})")
    weight_decay: float = _training(1e-4, "(default: {default})")
    optim_state: PathLike | None = _training(None, "take the optimizer's momentum from this file")
    manual_seed: int = _training(0, "(default: {default})", least=0)
    save: PathLike | None = _training(None, "the run's folder (default: checkpoints)")
    keep: int | None = _training(None, "keep only the last N epochs' files (default: all)", least=0)
    resume: PathLike | None = _training(None, "continue the run in this folder or checkpoint")
    test_only: bool = _training(False, "only score the validation set")
    ten_crop: bool = _training(False, "average ten crops of each validation image")

    n_gpu: int | None = _machine(None, "GPUs to use; 0 for the CPU (default: one, if any)", least=0)
    cudnn: str | None = _machine(None, "fastest (default), default or deterministic")
    precision: str = _machine("single", "single (default), double, half or bf16")

    def __post_init__(self) -> None:
        for each in fields(self):
            if (value := getattr(self, each.name)) is not None or each.default is not None:
                object.__setattr__(self, each.name, _checked(each, value))
        if (size := self.image_size or 0) > MAX_IMAGE_SIZE:
            raise BadInput(
                f"{setting('image_size')} {size} is too much to allocate: "
                f"the limit is {MAX_IMAGE_SIZE}."
            )
        Budget.parse(self.budget)
        if self.share_grad_input and self.optnet:
            raise BadInput(
                f"{setting('share_grad_input')} and {setting('optnet')} select different plans: "
                "choose one."
            )
        if self.ten_crop and self.dataset == "segmentation":
            raise BadInput(f"{setting('ten_crop')} applies to classification, not to segmentation.")


def _checked(each: Field[Any], value: Any) -> Any:
    """The value, if it suits the field. An integer becomes an int, which a checkpoint can hold."""
    name, kind, least = each.name, each.type, each.metadata["least"]
    if kind in (int, int | None):
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
            bound = "" if least == -math.inf else f" of at least {least}"
            raise BadInput(f"{setting(name)} must be an integer{bound}, not {reprlib.repr(value)}.")
        return int(value)
    if kind is float and not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
        raise BadInput(
            f"{setting(name)} must be a finite number, 0 or more, not {reprlib.repr(value)}."
        )
    if kind in (bool, bool | None) and value not in (None, True, False):
        raise BadInput(f"{setting(name)} must be True or False, not {reprlib.repr(value)}.")
    if kind == PathLike | None and not isinstance(value, str | os.PathLike):
        raise BadInput(f"{setting(name)} must be a path, not a {type(value).__name__}.")
    if name in _CHOICES and not (name == "net_type" and is_factory(value)):
        check_choice(name, value, _CHOICES[name])
    return value


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise BadInput(
            f"Unknown {setting(name)} {reprlib.repr(value)}: choose from {', '.join(choices)}."
        )


def is_factory(net_type: str | None) -> bool:
    return isinstance(net_type, str) and ":" in net_type


def to_record(options: Options) -> dict[str, Any]:
    """Plain values for a checkpoint, with paths that hold in any working directory."""
    record = asdict(options)
    for each in fields(options):
        if each.type == PathLike | None and record[each.name] is not None:
            record[each.name] = os.path.abspath(record[each.name])
    return record


def from_record(record: dict[str, Any], given: dict[str, Any]) -> Options:
    """A checkpoint's settings, overridden by those `given` now.

    The network's shape comes from the checkpoint's architecture, and the memory settings from
    `inherit_memory`. A factory is never inherited: a file must not choose code to run.
    """
    known = {each.name for each in fields(Options)}
    known -= {*_HOW_IT_STARTS, *_WHERE_IT_RUNS, *_MEMORY, "net_type"}
    return Options(**{name: value for name, value in record.items() if name in known} | given)


def inherit_memory(options: Options, record: dict[str, Any]) -> Options:
    if any(getattr(options, name) is not None for name in _MEMORY):
        return options
    saved: dict[str, Any] = {name: record.get(name) for name in _MEMORY}
    return replace(options, **saved)
