"""`memopt train`: its flags, in today's spelling and in fb.resnet.torch's."""

import argparse
import os
import sys
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import torch

from memopt.cli import budget
from memopt.resnet.checkpoint import Weights
from memopt.resnet.extras import require
from memopt.resnet.network import read_start
from memopt.resnet.options import Options, from_record, inherit_memory


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"expected true or false, not {text!r}")
    return text.lower() == "true"


# Old scripts spell "not set" as none, as an empty string, or as 0.
def path(text: str) -> str | None:
    return None if text in ("", "none") else os.path.expanduser(text)


def count(text: str) -> int | None:
    return int(text) or None


def letter(text: str) -> str | None:
    return text.upper() or None


Flag = tuple[str, str | None, Callable[[str], Any], str]  # name, old name, parser, help
FLAGS: dict[str, list[Flag]] = {
    "data": [
        ("data", "data", path, "a folder with train/ and val/ (default: scikit-learn's digits)"),
        ("dataset", "dataset", str, "imagenet (class folders), cifar10, cifar100, segmentation"),
        ("image-size", None, int, "side of the network's input (default: by dataset)"),
        ("ignore-label", None, int, "mask value that is left out of the loss (default: 255)"),
        ("n-threads", "nThreads", int, "loader processes (default: by the number of cores)"),
    ],
    "model": [
        ("net-type", "netType", str, "resnet (default), preresnet or package.module:function"),
        ("depth", "depth", int, "18, 34 (default), 50, 101, 152, 200; CIFAR: 6n+2 (default: 20)"),
        ("shortcut-type", "shortcutType", letter, "A, B or C (default: B; CIFAR: A)"),
        ("retrain", "retrain", path, "start from this checkpoint or state dict"),
        ("reset-classifier", "resetClassifier", boolean, "replace the last linear layer"),
        ("n-classes", "nClasses", count, "number of outputs (default: the data's classes)"),
    ],
    "memory": [
        ("optnet", "optnet", boolean, "run under memopt's default plan"),
        ("share-grad-input", "shareGradInput", boolean, "share buffers by module type instead"),
        ("budget", None, budget, "a share of eager's memory (0.25), a size (6GiB), or min"),
    ],
    "training": [
        ("n-epochs", "nEpochs", count, "the last epoch (default: 90; CIFAR: 164; digits: 20)"),
        ("epoch-number", "epochNumber", int, "the first epoch (default: 1)"),
        ("batch-size", "batchSize", int, "images a step, over all processes (default: 32)"),
        ("lr", "LR", float, "initial learning rate (default: 0.1)"),
        ("momentum", "momentum", float, "Nesterov momentum (default: 0.9)"),
        ("weight-decay", "weightDecay", float, "(default: 1e-4)"),
        ("optim-state", "optimState", path, "take the optimizer's momentum from this file"),
        ("manual-seed", "manualSeed", int, "(default: 0)"),
        ("save", "save", path, "folder for checkpoints and the log (default: checkpoints)"),
        ("resume", "resume", path, "continue the run in this folder, or from this checkpoint"),
        ("test-only", "testOnly", boolean, "only score the validation set"),
        ("ten-crop", "tenCrop", boolean, "average ten crops of each validation image"),
    ],
    "machine": [
        ("n-gpu", "nGPU", int, "GPUs to use; 0 for the CPU (default: one, if there is one)"),
        ("cudnn", "cudnn", str, "fastest (default), default or deterministic"),
        ("precision", "precision", str, "single (default), double, half or bf16"),
    ],
    "accepted, with no effect": [
        ("gen", "gen", str, "no index files are generated"),
        ("backend", "backend", str, "PyTorch chooses the backend"),
    ],
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "fb.resnet.torch's spellings work too: -batchSize 256 -shareGradInput true."
    for title, flags in FLAGS.items():
        group = parser.add_argument_group(title)
        for name, old_name, parse, text in flags:
            how: dict[str, Any] = {"dest": name.replace("-", "_"), "type": parse}
            if parse is boolean:
                how |= {"nargs": "?", "const": True, "metavar": "BOOL"}
            group.add_argument(f"--{name}", help=text, **how)
            if old_name is not None:
                aliases = sorted({f"-{old_name}", f"--{old_name}"} - {f"--{name}"})
                group.add_argument(*aliases, help=argparse.SUPPRESS, **how)


def resolve(args: argparse.Namespace) -> tuple[Options, Weights | None]:
    """The run's options and starting file. A resumed run keeps every setting not given again."""
    values = {field.name: getattr(args, field.name) for field in fields(Options)}
    given = {name: value for name, value in values.items() if value is not None}
    implied: dict[str, Any] = {"dataset": "imagenet" if args.data else "digits"}
    options = Options(**implied | given)
    start = read_start(options)
    if options.resume is None or start is None or start.checkpoint is None:
        return options, start
    record = start.checkpoint.options
    options = inherit_memory(from_record(record, given), record)
    if options.dataset != record["dataset"]:
        raise ValueError(
            f"{start.path} was trained on --dataset {record['dataset']}: "
            "use --retrain to move it to another."
        )
    return options, start


def run(args: argparse.Namespace) -> None:
    require("memopt train", "torchvision", "rich")
    from memopt.resnet.display import notice
    from memopt.resnet.training.run import run as run_training
    from memopt.resnet.training.world import under_torchrun

    options, start = resolve(args)
    if (options.n_gpu or 0) > 1 and not under_torchrun():
        _become_torchrun(args.n_gpu, args.argv)
    if os.environ.get("RANK", "0") == "0":
        for message in _notices(args, options, start):
            notice(message)
    run_training(options, start)


def _notices(args: argparse.Namespace, options: Options, start: Weights | None) -> list[str]:
    messages = [
        f"--{name} has no effect: {reason}"
        for name, _, _, reason in FLAGS["accepted, with no effect"]
        if getattr(args, name) is not None
    ]
    if options.resume is not None:
        messages += [
            f"--{name} is skipped on resume"
            for name in ("retrain", "reset-classifier", "optim-state", "epoch-number")
            if getattr(args, name.replace("-", "_"))
        ]
    if options.n_gpu and not torch.cuda.is_available():
        messages.append("there is no GPU: running on the CPU")
    if options.test_only and start is None:
        messages.append("testing an untrained network: name a model with --retrain or --resume")
    return messages


def _become_torchrun(n_gpu: int, argv: list[str]) -> None:
    if n_gpu > (present := torch.cuda.device_count()):
        raise ValueError(f"--n-gpu is {n_gpu}, but this machine has {present}.")
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={n_gpu}"]
    os.execv(sys.executable, [sys.executable, *torchrun, "-m", "memopt", *argv])
