"""A user's own network, named as `package.module:function`."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from ..api import restore
from ..errors import BadInput, MissingPackage, UsageError, first_line
from .options import Options, is_factory

_Arguments = tuple[tuple[object, ...], dict[str, object]]


def call_factory(name: str, options: Options | None = None) -> nn.Module:
    """The network that the function makes. The name may also be that of a built module."""
    found = _resolve(name)
    if isinstance(found, nn.Module):
        return found
    if not callable(found):
        raise BadInput(f"{name} is a {type(found).__name__}, not a function.")
    args, kwargs = ((), {}) if options is None else _arguments(name, found, options)
    try:
        model = found(*args, **kwargs)
    except Exception as error:  # the user's own code may raise anything
        raise BadInput(f"Cannot make {name}: {type(error).__name__}: {error}") from error
    if not isinstance(model, nn.Module):
        raise BadInput(f"{name} returned a {type(model).__name__}, not a torch.nn.Module.")
    return model


@contextlib.contextmanager
def blaming(net_type: str, model: nn.Module, images: Tensor, optimized: bool) -> Iterator[None]:
    """Report a user's network that fails on a batch as bad input. A built-in one has a bug."""
    try:
        yield
    except (UsageError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        own = _error_without_memopt(model, images) if optimized else error
        # Batch norm's complaint is about the batch and the image size, whoever wrote the network.
        if own is None or not (is_factory(net_type) or "more than 1 value per channel" in str(own)):
            raise
        cause = first_line(own).rstrip(".")
        raise BadInput(
            f"{net_type} fails on a batch of shape {tuple(images.shape)}: {type(own).__name__}: "
            f"{cause}. If it needs images of another size, give --image-size."
        ) from own


@torch.no_grad()  # eager's activations may not fit
def _error_without_memopt(model: nn.Module, images: Tensor) -> Exception | None:
    restore(model)
    try:
        model(images)
    except Exception as error:
        return None if isinstance(error, torch.OutOfMemoryError) else error
    return None


def _arguments(name: str, factory: Callable[..., object], options: Options) -> _Arguments:
    """`num_classes` if the factory accepts it, else the options if it needs an argument."""
    offers: list[_Arguments] = [
        ((), {"num_classes": options.n_classes}),
        ((), {}),
        ((options,), {}),
    ]
    for args, kwargs in offers:
        with contextlib.suppress(TypeError):
            inspect.signature(factory).bind(*args, **kwargs)
            return args, kwargs
    raise BadInput(f"{name} must take num_classes, the options, or no argument.")


def _resolve(name: str) -> object:
    module_name, _, attribute = name.partition(":")
    if not all(part.isidentifier() for part in f"{module_name}.{attribute}".split(".")):
        raise BadInput(f"{name!r} is not of the form package.module:function.")
    package = module_name.partition(".")[0]
    found = package in sys.modules or importlib.util.find_spec(package)
    if not found and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # `python -m memopt` looks there; the script should too
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        hint = " Leave .py out." if module_name.endswith(".py") else ""
        raise MissingPackage(
            f"Cannot import {module_name}: {type(error).__name__}: {error}.{hint}"
        ) from error
    try:
        return functools.reduce(getattr, attribute.split("."), module)
    except AttributeError as error:
        raise BadInput(f"Cannot find {name}: {error}.") from error
