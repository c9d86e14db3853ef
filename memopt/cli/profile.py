"""`memopt profile`."""

import argparse
import sys
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch

from ..driver.examples import shapes_of
from ..driver.options import Options
from ..errors import BadInput
from ..report.profiling import Profiler
from ..report.report import WRITERS, write
from ..report.request import Request
from ..sizes import parse_shape
from . import catalog
from .flags import budget, check_output

_PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}
_OPTIMIZERS: dict[str, Any] = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, momentum=0.9),
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
}
_BATCH = 32


class _Words(argparse.Action):
    """A flag that takes any number of words, as in `--input-size 8 3 32 32`. MODEL may follow."""

    def __init__(self, *args: Any, model: argparse.Action, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.model = model

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        words = [values] if isinstance(values, str) else list(values or ())
        if words and namespace.model is None and catalog.names_a_model(words[-1]):
            namespace.model, self.model.required = words.pop(), False
        setattr(namespace, self.dest, [*(getattr(namespace, self.dest) or ()), " ".join(words)])


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    model = add("model", metavar="MODEL", help=catalog.FORMS)
    add(
        "--input-size",
        action=_Words,
        model=model,
        nargs="+",
        metavar="N,C,H,W",
        help=f"repeat it for several inputs (default: {_BATCH} images of the model's usual size)",
    )
    reading: dict[str, Any] = {"budget": {"type": budget}, "sharing": {"type": _word}}
    reading["offload"] = {"action": _Words, "model": model, "nargs": "?", "metavar": "CAP"}
    for field in filter(lambda field: field.metadata, fields(Options)):
        add(f"--{field.name}", default=field.default, **field.metadata, **reading[field.name])
    add("--amp", type=_precision, choices=_PRECISIONS, help="run under autocast")
    add("--channels-last", action="store_true", help="convert the model and its input")
    add("--inference", action="store_true", help="eval mode, without gradients")
    add("--optimizer", type=_word, choices=_OPTIMIZERS, help="count its state; sgd has momentum")
    add("--device", type=_device, help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--no-measure", dest="measure", action="store_false", help="only predict; run nothing")
    for suffix in WRITERS:
        add(f"--{suffix}", type=Path, metavar="FILE", help=f"also save the report as {suffix}")


def _word(text: str) -> str:
    return text.lower().replace("-", "_")


def _precision(text: str) -> str:
    return {"bfloat16": "bf16", "float16": "fp16", "half": "fp16"}.get(_word(text), _word(text))


def _shape(text: str) -> tuple[int, ...]:
    """One number is the side of the images, as it is to `optimize`."""
    shape = (_BATCH, 3, int(text), int(text)) if text.isdecimal() else parse_shape(text)
    if shape is None or 0 in shape:
        raise BadInput(f"--input-size takes positive sizes, as in 256,3,224,224; got {text!r}.")
    return shape


def _device(text: str) -> torch.device:
    name = f"cuda:{text}" if text.isdecimal() else text.lower().replace("gpu", "cuda")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name not in (known := ["cpu", *["cuda"] * bool(gpus), *gpus]):
        raise argparse.ArgumentTypeError(f"this machine has {', '.join(known)}; got {text!r}")
    return torch.device(name)


def _announce(stage: str) -> None:
    print(f"{stage} ...", file=sys.stderr, flush=True)


def run(args: argparse.Namespace) -> None:
    files = {suffix: path for suffix in WRITERS if (path := getattr(args, suffix))}
    for path in files.values():
        check_output(path)
    if len({path.resolve() for path in files.values()}) < len(files):
        raise BadInput("Two formats cannot be saved to one file. Give each its own.")
    offload = bool(args.offload) and (args.offload[-1] or True)
    shapes = args.input_size and shapes_of([_shape(text) for text in args.input_size])
    options = asdict(Options(budget=args.budget, sharing=args.sharing, offload=offload))
    options["mode"] = "inference" if args.inference else "training"
    device = args.device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with torch.autocast(device.type, _PRECISIONS.get(args.amp), enabled=bool(args.amp)):
        model, side = catalog.build(args.model)
        try:
            model.to(device)
        except torch.OutOfMemoryError:
            if args.measure:
                raise BadInput(f"The weights do not fit on {device}. Use --no-measure.") from None
            model.to("meta")
        if args.channels_last:
            model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        request = Request(model, shapes or [(_BATCH, 3, side, side)], **options)
        optimizer = _OPTIMIZERS.get(args.optimizer)
        report = Profiler(request, optimizer, args.measure, _announce).report(args.model)
    try:
        for suffix, path in files.items():
            write(report, suffix, path)
    finally:  # a full disk must not lose the measurements
        print(report)
