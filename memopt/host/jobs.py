"""The capped jobs of this process, for code that meets their tensors outside their calls."""

import contextlib
import weakref
from collections.abc import Iterable
from typing import Protocol

import torch
from torch import nn

from .residence import Residence


class Job(Protocol):
    model: weakref.ref[nn.Module]
    device: torch.device
    nbytes: int
    residence: Residence
    streams: bool

    def owns(self, weight: torch.Tensor) -> bool: ...
    def limited(self) -> contextlib.AbstractContextManager[None]: ...
    def settle(self) -> None: ...


living = weakref.WeakSet[Job]()


def with_any_of(weights: Iterable[torch.Tensor]) -> Job | None:
    if not (jobs := list(living)):
        return None
    return next((job for weight in weights for job in jobs if job.owns(weight)), None)


def streaming_on(device: torch.device) -> list[Job]:
    """A device with no index stands for any of its type."""
    jobs = (job for job in list(living) if job.streams and job.device.type == device.type)
    return [job for job in jobs if device.index in (None, job.device.index)]
