"""`memopt train`. Its flags are the fields of `Options`, also in fb.resnet.torch's spelling."""

import argparse
import functools
import os
import re
import sys
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

import torch

from ..errors import BadInput
from ..resnet.api import saves_memory
from ..resnet.checkpoint import Weights, read_start
from ..resnet.extras import require
from ..resnet.options import OLD_FLAGS, Options, PathLike, from_record, inherit_memory
from ..resnet.training.world import under_torchrun
from ..terminal import notice
from .flags import budget

_NO_EFFECT = {"gen": "no index files are generated", "backend": "PyTorch chooses the backend"}
_SKIPPED_ON_RESUME = ("retrain", "reset_classifier", "optim_state", "epoch_number")
_ODD_OLD_NAMES = {"n_gpu": "nGPU", "lr": "LR"}  # the others are the names in camel case


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"expected true or false, not {text!r}")
    return text.lower() == "true"


# Old scripts spell "not set" as none, as an empty string, or as 0.
def path(text: str) -> str | None:
    return None if text in ("", "none") else os.path.expanduser(text)


def count(text: str) -> int | None:
    return int(text) or None


# A flag is read as its field's name says, or else its type. The rest are text.
_PARSERS: dict[object, Callable[[str], Any]] = {
    "budget": budget,
    "shortcut_type": lambda text: text.upper() or None,
    **dict.fromkeys(("n_classes", "n_epochs"), count),
    **dict.fromkeys((bool, bool | None), boolean),
    **dict.fromkeys((int, int | None), int),
    float: float,
    PathLike | None: path,
}
_METAVARS: dict[object, str] = {int: "N", count: "N", float: "X", path: "PATH"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--data FOLDER] [--save FOLDER | --resume FOLDER] [flags]"
    parser.epilog = "fb.resnet.torch's spellings work too: -batchSize 256 -shareGradInput true."
    group = functools.cache(parser.add_argument_group)
    for field in sorted(fields(Options), key=lambda field: field.metadata["group"] == OLD_FLAGS):
        parse = _PARSERS.get(field.name) or _PARSERS.get(field.type, str)
        text = field.metadata["help"].format(default=field.default)
        _add_flag(group(field.metadata["group"]), field.name, parse, text)
    group("memory").add_argument(
        "--plan",
        action=argparse.BooleanOptionalAction,
        help="whether to train under memopt's default plan (default: only on a GPU)",
    )
    for name, reason in _NO_EFFECT.items():
        _add_flag(group(OLD_FLAGS), name, str, f"no effect: {reason}")


def _add_flag(group: Any, name: str, parse: Callable[[str], Any], text: str) -> None:
    how: dict[str, Any] = {"dest": name, "type": parse, "metavar": _METAVARS.get(parse)}
    if parse is boolean:
        how |= {"nargs": "?", "const": True, "metavar": "BOOL"}
    old = _ODD_OLD_NAMES.get(name) or re.sub(r"_(.)", lambda match: match[1].upper(), name)
    aliases = sorted({f"-{old}", f"--{old}"} - {_flag(name)})
    group.add_argument(_flag(name), help=text, **how)
    group.add_argument(*aliases, help=argparse.SUPPRESS, **how)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def resolve(args: argparse.Namespace) -> tuple[Options, Weights | None]:
    """The run's options and starting file. A resumed run keeps every setting not given again."""
    values = {field.name: getattr(args, field.name) for field in fields(Options)}
    given = {name: value for name, value in values.items() if value is not None}
    if args.plan is not None:
        given["optnet"] = args.plan
    implied: dict[str, Any] = {"dataset": "imagenet" if args.data else "digits"}
    options = Options(**implied | given)
    if args.plan is False and saves_memory(options):
        raise BadInput("--budget and --share-grad-input need a plan: leave --no-plan out.")
    start = read_start(options)
    if options.resume is None or start is None or start.checkpoint is None:
        return _planning_by_default(options), start
    record = start.checkpoint.options
    options = inherit_memory(from_record(record, given), record)
    if options.dataset != record["dataset"]:
        raise BadInput(
            f"{start.path} was trained on --dataset {record['dataset']}: "
            "use --retrain to move it to another."
        )
    return options, start


def _planning_by_default(options: Options) -> Options:
    undecided = options.optnet is None and not saves_memory(options)
    on_gpu = options.n_gpu != 0 and torch.cuda.is_available()
    return replace(options, optnet=True) if undecided and on_gpu else options


def run(args: argparse.Namespace) -> None:
    require("memopt train", "torchvision", "rich")
    from ..resnet.training.run import run as run_training

    options, start = resolve(args)
    if (options.n_gpu or 0) > 1 and not under_torchrun():
        _become_torchrun(args.n_gpu, args.argv)
    if os.environ.get("RANK", "0") == "0":
        _warn(args, options, start)
    run_training(options, start)


def _warn(args: argparse.Namespace, options: Options, start: Weights | None) -> None:
    for name, reason in _NO_EFFECT.items():
        if getattr(args, name) is not None:
            notice(f"{_flag(name)} has no effect: {reason}")
    for name in _SKIPPED_ON_RESUME:
        if options.resume is not None and getattr(args, name):
            notice(f"{_flag(name)} is skipped on resume")
    if options.n_gpu and not torch.cuda.is_available():
        notice("there is no GPU: running on the CPU")
    if options.test_only and start is None:
        notice("testing an untrained network: name a model with --retrain or --resume")


def _become_torchrun(n_gpu: int, argv: list[str]) -> None:
    if n_gpu > (present := torch.cuda.device_count()):
        raise BadInput(f"--n-gpu is {n_gpu}, but this machine has {present}.")
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={n_gpu}"]
    os.execv(sys.executable, [sys.executable, *torchrun, "-m", "memopt", *argv])
