"""Choosing the network that fits a file of weights, and loading them into it."""

import warnings
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import BadInput, MemoptWarning, setting
from .checkpoint import Weights
from .files import unsafe
from .models import Architecture, ResNet, classifier
from .options import Options, is_factory
from .state_dicts import foreign_origin, unwrappings
from .user_code import call_factory


def load_network(
    options: Options, start: Weights | None, *, allow_nan: bool = False
) -> tuple[nn.Module, Architecture]:
    """The network on the CPU, with the weights of `start` and its classifier reset if asked.

    Weights that are not finite are an error, or with `allow_nan` a warning.
    """
    resets = options.reset_classifier and options.resume is None
    if resets and options.n_classes is None:
        raise BadInput(f"{setting('reset_classifier')} needs {setting('n_classes')}.")
    architecture = choose_architecture(options, start)
    by_design: list[str] = []
    if is_factory(architecture.net_type):
        asked = replace(options, depth=architecture.depth, n_classes=architecture.n_classes)
        model = call_factory(architecture.net_type, asked)
        by_design = not_finite(model)
    else:
        model = ResNet(architecture)
    if options.precision == "double":
        model.double()  # before loading, which would round to the parameters' type
    if start is not None:
        _load(model, start)
    if resets and options.n_classes is not None:
        name, old = last_linear(model)
        model.set_submodule(name, classifier(old.in_features, options.n_classes).to(old.weight))
    if start is not None and (broken := not_finite(model, by_design)):
        problem = f"{start.path} has NaN or infinity in {broken[0]}"
        if not allow_nan:
            raise BadInput(f"{problem}: use other weights.")
        warnings.warn(f"{problem}.", MemoptWarning, stacklevel=3)
    _, last = last_layer(model)
    if isinstance(last, nn.Linear):
        architecture = replace(architecture, n_classes=last.out_features)
    resized = options.n_classes not in (None, architecture.n_classes)
    if resized and start is not None and options.resume is None:
        raise BadInput(
            f"{start.path} has {architecture.n_classes} classes, not {options.n_classes}: "
            f"replace its last layer with {setting('reset_classifier')}."
        )
    return model, architecture


def not_finite(model: nn.Module, by_design: Collection[str] = ()) -> list[str]:
    """The saved tensors that hold NaN or infinity, except those meant to, such as a mask."""
    return [
        name
        for name, value in model.state_dict(keep_vars=True).items()
        if isinstance(value, Tensor)
        and name not in by_design
        and not nn.parameter.is_lazy(value)
        and value.is_floating_point()
        and not (value if value.layout == torch.strided else value.to_dense()).isfinite().all()
    ]


def choose_architecture(options: Options, start: Weights | None) -> Architecture:
    asked = Architecture.from_options(options)
    if start is None:
        return asked
    found = start.architecture
    if found is not None and options.resume is None:
        found = replace(found, dense=asked.dense)
    if is_factory(asked.net_type):
        return asked if found is None else replace(found, net_type=asked.net_type)
    if found is None:
        raise BadInput(
            f"{start.path} does not hold a ResNet that memopt builds: "
            f"name its factory as {setting('net_type')}, in the form package.module:function."
        )
    if is_factory(found.net_type):
        raise BadInput(
            f"{start.path} was built by {found.net_type}. Loading it runs that code, "
            f"so name it as {setting('net_type')}."
        )
    for name in ("net_type", "depth", "shortcut_type"):
        wanted, held = getattr(options, name), getattr(found, name)
        if wanted not in (None, held):
            raise BadInput(
                f"{start.path} has {name.replace('_', ' ')} {held}, not {wanted}: "
                f"leave {setting(name)} out."
            )
    return found


def _load(model: nn.Module, start: Weights) -> None:
    names = model.state_dict().keys()
    state = max(unwrappings(start.state), key=lambda state: len(names & state.keys()))
    if origin := foreign_origin(state):
        raise unsafe(start.path, origin)
    _match_classifier(model, state)
    own = model.state_dict()
    problems = [f"{key} is unexpected" for key in state if key not in own]
    for key, value in own.items():
        if key not in state:
            if not key.endswith("num_batches_tracked"):  # older weights lack this counter
                problems.append(f"{key} is missing")
        elif isinstance(value, Tensor) and not isinstance(state[key], Tensor):
            problems.append(f"{key} is not a tensor")
        elif isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
            shape = tuple(state[key].shape)
            if shape != value.shape:
                problems.append(f"{key} has shape {shape}, not {tuple(value.shape)}")
    if problems:
        more = f", and {len(problems) - 1} more differ" if len(problems) > 1 else ""
        raise BadInput(
            f"{start.path} does not fit the network: {problems[0]}{more}. "
            f"Name the factory that built it as {setting('net_type')}."
        )
    model.load_state_dict(state)


def _match_classifier(model: nn.Module, state: dict[str, Any]) -> None:
    """Give the last layer the saved one's size, in case that was reset after the factory ran."""
    name, last = last_layer(model)
    saved, bias = state.get(f"{name}.weight"), f"{name}.bias" in state
    if not (isinstance(last, nn.Linear) and isinstance(saved, Tensor) and saved.ndim == 2):
        return
    if (len(saved), bias) != (last.out_features, last.bias is not None):
        model.set_submodule(name, nn.Linear(last.in_features, len(saved), bias).to(last.weight))


def last_layer(model: nn.Module) -> tuple[str, nn.Module]:
    """The last leaf to be registered, passing over placeholders."""
    leaves = [
        (name, module)
        for name, module in model.named_modules()
        if not list(module.children()) and not isinstance(module, nn.Identity)
    ]
    return leaves[-1] if leaves else ("", model)


def last_linear(model: nn.Module) -> tuple[str, nn.Linear]:
    name, layer = last_layer(model)
    if not name or not isinstance(layer, nn.Linear):
        raise BadInput(
            f"The network's last layer, {name or 'itself'} ({type(layer).__name__}), "
            "is not a linear layer that can be replaced."
        )
    return name, layer
