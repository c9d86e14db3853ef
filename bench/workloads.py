"""The models that memopt is measured on: public architectures, random weights, random data."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import memopt


@dataclass
class Workload:
    model: nn.Module
    args: tuple[torch.Tensor, ...]
    loss: Callable[[Any], torch.Tensor]
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Recipe:
    build: Callable[[str, int, int, bool], Workload]  # device, batch, size, mixed
    batch: int
    size: int  # the side of an image, or the length of a sequence
    blocks: tuple[str, ...] = ()  # the classes that a user would checkpoint
    mixed: bool = True  # bf16 autocast and channels-last
    small_size: int = 64
    inference_batch: int | None = None


def _awake(model: nn.Module) -> nn.Module:
    """Randomise zero heads and tiny layer scales, behind which any gradient would look right."""
    for name, parameter in model.named_parameters():
        if not name.endswith("bias") and parameter.abs().max() < 1e-4:
            nn.init.normal_(parameter, std=0.02 if parameter.dim() == 2 else 0.2)
    return model


def _vision(
    model: nn.Module, device: str, batch: int, size: int, mixed: bool, loss: Any
) -> Workload:
    layout = torch.channels_last if mixed else torch.contiguous_format
    images = torch.randn(batch, 3, size, size, device=device).contiguous(memory_format=layout)
    model = _awake(model).to(device, memory_format=layout)  # type: ignore[call-overload]
    return Workload(model, (images,), loss)


def _classifier(name: str, device: str, batch: int, size: int, mixed: bool) -> Workload:
    import torchvision

    if name == "cifar_resnet110":
        model = memopt.resnet.build("resnet", "cifar10", 110)
    else:
        options: dict[str, dict[str, Any]] = {
            "vit_b_16": {"image_size": size},
            "googlenet": {"aux_logits": False, "init_weights": False},
        }
        model = torchvision.models.get_model(name, **options.get(name, {}))
    labels = torch.randint(10, (batch,), device=device)
    return _vision(model, device, batch, size, mixed, lambda out: F.cross_entropy(out, labels))


class _WithPixelLoss(nn.Module):
    """This loss takes much memory, and only inside the model can a budget cover it."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(self.network(images)["out"], labels)


def _fcn_resnet50(device: str, batch: int, size: int, mixed: bool) -> Workload:
    from torchvision.models.segmentation import fcn_resnet50

    labels = torch.randint(21, (batch, size, size), device=device)
    model = _WithPixelLoss(fcn_resnet50(weights_backbone=None))
    work = _vision(model, device, batch, size, mixed, lambda loss: loss)
    work.args += (labels,)
    return work


def _gpt2(device: str, batch: int, size: int, mixed: bool) -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device(device):
        model = GPT2LMHeadModel(GPT2Config(use_cache=False))
        tokens = torch.randint(50257, (batch, size))
    return Workload(model, (tokens,), lambda out: out.loss, {"labels": tokens})


def _named(name: str) -> Callable[[str, int, int, bool], Workload]:
    return functools.partial(_classifier, name)


def _optimize_net(name: str, size: int = 224) -> Recipe:
    return Recipe(_named(name), 64, size, (), False, min(64, size), inference_batch=128)


MAIN = {
    "resnet50": Recipe(_named("resnet50"), 256, 224, ("Bottleneck",)),
    "resnet50-fp32": Recipe(_named("resnet50"), 64, 224, ("Bottleneck",), mixed=False),
    "densenet121": Recipe(_named("densenet121"), 128, 224, ("_DenseLayer",)),
    "efficientnet_b0": Recipe(_named("efficientnet_b0"), 128, 224, ("MBConv",)),
    "convnext_tiny": Recipe(_named("convnext_tiny"), 128, 224, ("CNBlock",)),
    "vit_b_16": Recipe(_named("vit_b_16"), 128, 224, ("EncoderBlock",)),
    "fcn_resnet50": Recipe(_fcn_resnet50, 16, 512, ("Bottleneck",)),
    "gpt2": Recipe(_gpt2, 8, 1024, ("GPT2Block",)),
}
OPTIMIZE_NET = {
    "alexnet": _optimize_net("alexnet"),
    "vgg_a": _optimize_net("vgg11"),
    "googlenet": _optimize_net("googlenet"),
    "cifar_resnet110": _optimize_net("cifar_resnet110", 32),
}
RECIPES = MAIN | OPTIMIZE_NET
