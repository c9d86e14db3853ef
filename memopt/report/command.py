"""`memopt profile`."""

import argparse
import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from ..cli import budget
from . import catalog
from .profiling import Profiler
from .report import WRITERS, write
from .request import Request, Settings

_PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}
_OPTIMIZERS: dict[str, Any] = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, momentum=0.9),
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
}
_BATCH = 32


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=catalog.FORMS)
    add(
        "--input-size",
        type=_shape,
        action="append",
        metavar="N,C,H,W",
        help=f"repeat it for several inputs (default: {_BATCH} images of the model's usual size)",
    )
    add("--budget", type=budget, help="a fraction of eager's memory, a size such as 6GiB, or min")
    add("--amp", choices=_PRECISIONS, help="run under autocast")
    add("--channels-last", action="store_true", help="convert the model and its input")
    add("--inference", action="store_true", help="eval mode, without gradients")
    add("--sharing", choices=("packed", "module_type", "none"), default="packed")
    add("--offload", action="store_true", help="allow saved tensors in pinned host memory")
    add("--optimizer", choices=_OPTIMIZERS, help="count its state; sgd has momentum")
    add("--device", type=_device, help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--no-measure", dest="measure", action="store_false", help="only predict; run nothing")
    for suffix in WRITERS:
        add(f"--{suffix}", type=Path, metavar="FILE", help=f"also save the report as {suffix}")


def _shape(text: str) -> tuple[int, ...]:
    sizes = [size.strip() for size in text.replace("x", ",").split(",")]
    if len(sizes) < 2 or not all(size.isdecimal() and int(size) for size in sizes):
        raise argparse.ArgumentTypeError(f"give positive sizes, as in 256,3,224,224; got {text!r}")
    return tuple(map(int, sizes))


def _device(text: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if text not in (known := ["cpu", *["cuda"] * bool(gpus), *gpus]):
        raise argparse.ArgumentTypeError(f"this machine has {', '.join(known)}; got {text!r}")
    return torch.device(text)


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    """A spinner in a terminal, and a line for each stage in a log."""
    if not (sys.stderr.isatty() and importlib.util.find_spec("rich")):
        yield lambda stage: print(f"{stage} ...", file=sys.stderr, flush=True)
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

    columns = (SpinnerColumn(), "{task.description}", TimeElapsedColumn())
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, refresh_per_second=2) as progress:
        task = progress.add_task("Starting", total=None)
        yield lambda stage: progress.update(task, description=stage, refresh=True)


def run(args: argparse.Namespace) -> None:
    files = {suffix: path for suffix in WRITERS if (path := getattr(args, suffix))}
    for path in files.values():  # before the long work, not after it
        if path.is_dir() or not path.parent.is_dir():
            problem = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
            raise ValueError(f"Cannot write {path}: {problem}.")
    device = args.device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    mode = "inference" if args.inference else "training"
    options = Settings(args.budget, args.sharing, offload=args.offload, mode=mode)._asdict()
    autocast = torch.autocast(device.type, _PRECISIONS.get(args.amp), enabled=bool(args.amp))
    with _progress() as announce, autocast:
        model, side = catalog.build(args.model)
        try:
            model.to(device)
        except torch.OutOfMemoryError:
            if args.measure:
                raise ValueError(f"The weights do not fit on {device}. Use --no-measure.") from None
            model.to("meta")
        if args.channels_last:
            model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        shapes = args.input_size or [(_BATCH, 3, side, side)]
        request = Request(model, shapes, None, None, options)
        optimizer = _OPTIMIZERS.get(args.optimizer)
        report = Profiler(request, optimizer, args.measure, announce).report(args.model)
    for suffix, path in files.items():
        write(report, suffix, path)
    print(report)
