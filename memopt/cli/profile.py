"""`memopt profile`."""

import argparse
import atexit
import functools
import gc
import sys
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..activity import doing
from ..collector import collector_paused
from ..compat.fake import quiet
from ..compat.prediction import skip_last_sweeps
from ..driver.examples import shapes_of
from ..driver.options import Options
from ..errors import BadInput
from ..plan.machine import CARDS
from ..report import batch_size, curve, verdict
from ..report.profiling import Profiler
from ..report.report import WRITERS, write
from ..report.request import Request
from ..report.target import named_machine
from ..sizes import parse_shape
from ..terminal import printable
from . import catalog, pretrained
from .flags import budget, check_output

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_SPELLINGS = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "float32": "fp32"}
_OPTIMIZERS: dict[str, Any] = {
    "sgd": functools.partial(torch.optim.SGD, momentum=0.9),
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "adamw_fused": lambda parameters: torch.optim.AdamW([{"params": parameters, "fused": True}]),
}
_DIMENSIONS = {"batch": 0, "length": 1}
_BATCH = 32

Shape = tuple[int, ...]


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
        help="ROWS,LENGTH for tokens. Repeat it for several inputs (default: "
        f"{_BATCH} images of the model's usual size, or 4,2048 tokens)",
    )
    add("--memory", metavar="SIZE", help="say whether the whole job fits: 24GiB, 50%% or auto")
    cards = ", ".join(card.name.removeprefix("GeForce ") for card in CARDS)
    add("--card", metavar="NAME", help=f"plan for a GPU that is not here: {cards}")
    add("--largest", type=_word, choices=_DIMENSIONS, help="find the largest that fits, instead")
    add("--lora", type=_count, metavar="RANK", help="train only adapters, on all linear layers")
    add("--dtype", type=_precision, choices=_DTYPES, help="of the weights")
    add("--accumulate", type=_count, default=1, metavar="N", help="micro-batches in each step")
    reading: dict[str, Any] = {"budget": {"type": budget}, "sharing": {"type": _word}}
    reading["offload"] = {"action": _Words, "model": model, "nargs": "?", "metavar": "CAP"}
    for field in filter(lambda field: field.metadata, fields(Options)):
        add(f"--{field.name}", default=field.default, **field.metadata, **reading[field.name])
    add("--amp", type=_precision, choices=("bf16", "fp16"), help="run under autocast")
    add("--channels-last", action="store_true", help="convert the model and its input")
    add("--inference", action="store_true", help="eval mode, without gradients")
    add("--optimizer", type=_word, choices=_OPTIMIZERS, help="count its state; sgd has momentum")
    add("--device", type=_device, help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add(
        "--no-measure",
        dest="measure",
        action="store_false",
        default=None,
        help="only predict; run nothing",
    )
    for suffix in WRITERS:
        add(f"--{suffix}", type=Path, metavar="FILE", help=f"also save the report as {suffix}")


def _word(text: str) -> str:
    return text.lower().replace("-", "_")


def _precision(text: str) -> str:
    return _SPELLINGS.get(_word(text), _word(text))


def _count(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 1 << 20):
        raise argparse.ArgumentTypeError(f"give a positive count, such as 16; got {text!r}")
    return int(text)


def _shape(text: str) -> tuple[int, ...]:
    shape = (int(text),) if text.isdecimal() else parse_shape(text)
    if shape is None or 0 in shape:
        raise BadInput(f"--input-size takes positive sizes, as in 256,3,224,224; got {text!r}.")
    return shapes_of(shape)[0]


def _device(text: str) -> torch.device:
    name = f"cuda:{text}" if text.isdecimal() else text.lower().replace("gpu", "cuda")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name not in (known := ["cpu", *["cuda"] * bool(gpus), *gpus]):
        hint = ". For a GPU that is not here, give --card" * name.startswith("cuda")
        raise argparse.ArgumentTypeError(f"this machine has {', '.join(known)}; got {text!r}{hint}")
    return torch.device(name)


def _announce(stage: str) -> None:
    print(f"{stage} ...", file=sys.stderr, flush=True)


def run(args: argparse.Namespace) -> None:
    if not args.model.startswith("hf:") or args.largest:
        return _profile(args)
    # One prediction, with no real tensor to free. Sweeps of its objects would take a tenth longer.
    with collector_paused():
        _profile(args)
        gc.freeze()
        gc.unfreeze()  # they now count as old, so no sweep is due
    atexit.register(skip_last_sweeps)


def _profile(args: argparse.Namespace) -> None:
    files = _files(args)
    offload = bool(args.offload) and (args.offload[-1] or True)
    # A search for the largest size keeps the weights on the card, so its memory is no cap.
    memory = None if args.largest else args.memory
    if args.card is not None:
        named_machine(args.card)  # for its check, before the long work
    of_config = args.model.startswith("hf:")
    whole_job = bool(of_config or args.memory or args.card or args.largest)
    device = args.device or torch.device(
        "cuda" if whole_job or torch.cuda.is_available() else "cpu"
    )
    if whole_job and device.type == "cuda" and not args.largest and args.budget is None:
        memory = memory or "auto"
    options = asdict(Options(args.budget, args.sharing, offload=offload, memory=memory))
    options |= {"mode": "inference" if args.inference else "training", "device": device}
    options |= {"card": args.card, "accumulate": args.accumulate, "whole_job": whole_job}
    shapes = [_shape(text) for text in args.input_size or ()]

    # torchao, which transformers and peft import, logs deprecations that no user can mend.
    with doing("building the model"), collector_paused(), quiet("torch.utils._pytree"):
        model, example = (_of_config if of_config else _of_catalog)(args, shapes)
        model = pretrained.with_lora(model, args.lora) if args.lora else model
    if not whole_job:
        _move(model, device, args.measure is not False)
    if args.channels_last:
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    request, optimizer = Request(model, **example, **options), _OPTIMIZERS.get(args.optimizer)
    with torch.autocast(request.device.type, _DTYPES.get(args.amp), enabled=bool(args.amp)):
        if args.largest:
            return _print_largest(request, optimizer, args)
        effort = curve.USUAL_EFFORT * bool(files.keys() - {"dot"})
        profiler = Profiler(request, optimizer, args.measure, _announce, effort)
        profiler.notes += _assumptions(model, args) if of_config else []
        report = profiler.report(args.model)
    try:
        for suffix, path in files.items():
            write(report, suffix, path)
    finally:  # a full disk must not lose the measurements
        print(report)


def _files(args: argparse.Namespace) -> dict[str, Path]:
    files = {suffix: path for suffix in WRITERS if (path := getattr(args, suffix))}
    for path in files.values():
        check_output(path)
    if len({path.resolve() for path in files.values()}) < len(files):
        raise BadInput("Two formats cannot be saved to one file. Give each its own.")
    if files and args.largest:
        raise BadInput("--largest makes no report to save. Profile the size that it finds.")
    return files


def _of_config(args: argparse.Namespace, shapes: list[Shape]) -> tuple[nn.Module, dict[str, Any]]:
    if len(shapes) > 1 or args.model == "hf:":
        raise BadInput("Give hf:NAME_OR_FOLDER, with one --input-size, as in 4,2048.")
    mixed = torch.float32 if args.amp and not args.lora else None
    model = pretrained.build(args.model.removeprefix("hf:"), _DTYPES.get(args.dtype, mixed))
    batch = pretrained.batch_for(model, shapes[0] if shapes else None, not args.inference)
    return model, {"input_size": None, "example_kwargs": batch}


def _of_catalog(args: argparse.Namespace, shapes: list[Shape]) -> tuple[nn.Module, dict[str, Any]]:
    """One number is the side of the images, as it is to `optimize`."""
    model, side = catalog.build(args.model)
    images = [(_BATCH, 3, *each * 2) if len(each) == 1 else each for each in shapes or [(side,)]]
    return model.to(_DTYPES[args.dtype]) if args.dtype else model, {"input_size": images}


def _move(model: nn.Module, device: torch.device, measure: bool) -> None:
    try:
        model.to(device)
    except torch.OutOfMemoryError:
        if measure:
            raise BadInput(f"The weights do not fit on {device}. Use --no-measure.") from None
        model.to("meta")


def _assumptions(model: nn.Module, args: argparse.Namespace) -> list[str]:
    """What the user's own script must do, for the figures to be its own."""
    dtype = next(model.parameters()).dtype
    notes = [f"The model is as from_pretrained(name, dtype={dtype}, use_cache=False) makes it."]
    if args.lora:
        notes.append(
            f"Its adapters are those of get_peft_model(model, LoraConfig(r={args.lora}, "
            'target_modules="all-linear"), autocast_adapter_dtype=False).'
        )
    if getattr(getattr(model, "config", None), "quantization_config", None):
        notes.append("The config's quantisation is left out, so the real weights are smaller.")
    return notes


def _print_largest(request: Request, optimizer: Any, args: argparse.Namespace) -> None:
    dim = _DIMENSIONS[args.largest]
    found = batch_size.largest(request, args.memory, optimizer, dim, _announce)
    eager = "is unknown" if found.eager is None else f"is {found.eager}"
    where = f"{args.memory} of " * bool(args.memory) + f"the {request.target.name}"
    print(printable(f"The largest {args.largest} that fits {where} is {found}. Eager's {eager}."))
    print(verdict.line(request))
