"""Where a network runs."""

import os

import torch
from torch import nn

from .models import ResNet
from .options import Options


def pick_device(options: Options) -> torch.device:
    """The CPU, or this process's GPU. Under torchrun, processes take the GPUs in turn."""
    if options.n_gpu == 0 or not torch.cuda.is_available():
        return torch.device("cpu")
    if "LOCAL_RANK" in os.environ:
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def set_cudnn_mode(mode: str | None) -> None:
    """Set it for the process. None is "fastest", unless the program wants determinism."""
    cudnn = torch.backends.cudnn
    if mode is None and (cudnn.deterministic or torch.are_deterministic_algorithms_enabled()):
        return
    cudnn.benchmark = mode in (None, "fastest")
    cudnn.deterministic = mode == "deterministic"


def place(model: nn.Module, options: Options) -> torch.memory_format:
    """Move the network to its device. Returns the layout that its input should have."""
    device = pick_device(options)
    model.to(device)
    # A user's network may call .view, which channels-last activations would break.
    if device.type != "cuda" or not isinstance(model, ResNet):
        return torch.contiguous_format
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return torch.channels_last
