"""The state in which a plan's operators run."""

import contextlib
from collections.abc import Iterator

import torch

from .. import compat
from ..streams import on_device


@contextlib.contextmanager
def plain_execution(device: torch.device) -> Iterator[None]:
    """Casts and gradients are in the plan already, so neither autocast nor autograd may add any."""
    with on_device(device), compat.autograd.without_autocast(), compat.autograd.without_autograd():
        yield
