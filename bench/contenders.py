"""The ways of running a model that are compared. Each is NAME or NAME@BUDGET."""

import contextlib
import functools
import importlib.metadata
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import memopt

MEMOPT_OPTIONS: dict[str, dict[str, Any]] = {
    "memopt": {},
    "keyed": {"sharing": "module_type"},
    "unshared": {"sharing": "none"},
    "offload": {"offload": True},
}
COMPILERS = ("compile", "reduce-overhead")
NAMES = ("eager", "checkpoint", *COMPILERS, *MEMOPT_OPTIONS)


def parse(contender: str) -> tuple[str, float | str | None]:
    name, _, budget = contender.partition("@")
    if name not in NAMES:
        raise ValueError(f"unknown contender {contender!r}; choose from {', '.join(NAMES)}")
    if not budget or (budget == "min" and name in MEMOPT_OPTIONS):
        return name, budget or None
    takes_budget = name in COMPILERS or name in MEMOPT_OPTIONS
    if not (takes_budget and budget.replace(".", "", 1).isdigit() and 0 < float(budget) <= 1):
        raise ValueError(
            f"bad budget in {contender!r}: compile takes a fraction in (0, 1], and "
            f"{', '.join(MEMOPT_OPTIONS)} take a fraction or min"
        )
    return name, float(budget)


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # DenseNet passes a list that it goes on appending to.
    copies = [list(arg) if isinstance(arg, list) else arg for arg in args]
    return checkpoint(forward, *copies, use_reentrant=False, **kwargs)


def checkpoint_blocks(model: nn.Module, class_names: Collection[str]) -> None:
    for module in model.modules():
        if type(module).__name__ in class_names:
            vars(module)["forward"] = functools.partial(_checkpointed, module.forward)


def compile_model(model: nn.Module, cuda_graphs: bool, budget: float = 1.0) -> None:
    """This also changes settings of the whole process."""
    from torch._functorch import config

    config.activation_memory_budget = budget
    # Compile backward before the first forward, not while its activations fill the card.
    config.force_non_lazy_backward_lowering = True
    model.compile(mode="reduce-overhead" if cuda_graphs else None)


def expand_segments(device: torch.device) -> None:
    """Give a peer the allocator's setting that reserves least."""
    if device.type == "cuda":
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def segments_expand(device: torch.device) -> bool:
    segments = torch.cuda.memory_snapshot() if device.type == "cuda" else []
    return any(segment["is_expandable"] for segment in segments)


def versions(*others: str) -> dict[str, str]:
    found = {"torch": str(torch.__version__), "memopt": memopt.__version__}
    for name in ("triton", *others):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def apply(
    contender: str,
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    blocks: Collection[str],
) -> None:
    """Change the model in place."""
    name, budget = parse(contender)
    if name == "checkpoint":
        checkpoint_blocks(model, blocks)
    elif name in COMPILERS:
        compile_model(model, name == "reduce-overhead", float(budget or 1))
    elif name in MEMOPT_OPTIONS:
        options = MEMOPT_OPTIONS[name]
        memopt.optimize(model, example_inputs=args, example_kwargs=kwargs, budget=budget, **options)
