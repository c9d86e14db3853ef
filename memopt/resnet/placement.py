"""Where and in what precision a network runs."""

import os
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .models import ResNet
from .options import Options

_AUTOCAST = {"half": torch.float16, "bf16": torch.bfloat16}


def pick_device(options: Options) -> torch.device:
    """The CPU, or this process's GPU. Under torchrun, processes take the GPUs in turn."""
    if options.n_gpu == 0 or not torch.cuda.is_available():
        return torch.device("cpu")
    if "LOCAL_RANK" in os.environ:
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


@dataclass(frozen=True)
class Placement:
    device: torch.device
    precision: str
    memory_format: torch.memory_format

    def autocast(self) -> torch.autocast:
        dtype = _AUTOCAST.get(self.precision)
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None)

    def empty_images(self, shape: tuple[int, ...]) -> Tensor:
        dtype = torch.float64 if self.precision == "double" else torch.float32
        return torch.empty(shape, dtype=dtype, device=self.device, memory_format=self.memory_format)


def set_cudnn_mode(mode: str | None) -> None:
    """Set it for the process. None is "fastest", unless the program wants determinism."""
    cudnn = torch.backends.cudnn
    if mode is None and (cudnn.deterministic or torch.are_deterministic_algorithms_enabled()):
        return
    cudnn.benchmark = mode in (None, "fastest")
    cudnn.deterministic = mode == "deterministic"


def place(model: nn.Module, options: Options) -> Placement:
    """Move the network to its device."""
    device = pick_device(options)
    model.to(device)
    # A user's network may call .view, which channels-last activations would break.
    if device.type != "cuda" or not isinstance(model, ResNet):
        return Placement(device, options.precision, torch.contiguous_format)
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return Placement(device, options.precision, torch.channels_last)
