"""ResNets and pre-activation ResNets, for classification and for segmentation.

Saved models name the classes here and in blocks.py, so those must stay where they are.
"""

import re
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import BadInput
from .blocks import BasicBlock, Bottleneck, Preact, PreactBlock, conv
from .options import Options
from .recipes import RECIPES

IMAGENET_BLOCKS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (3, 24, 36, 3),
}
MAX_CIFAR_DEPTH = 1202


@dataclass(frozen=True)
class Architecture:
    """What a network is made of: recorded in checkpoints, or read off bare weights."""

    net_type: str  # for a user's factory, the other fields are only what it was asked for
    family: str
    depth: int
    shortcut_type: str
    n_classes: int
    dense: bool

    @classmethod
    def from_options(cls, options: Options) -> "Architecture":
        recipe = RECIPES[options.dataset]
        return cls(
            net_type=options.net_type or "resnet",
            family=recipe.family,
            depth=recipe.depth if options.depth is None else options.depth,
            shortcut_type=options.shortcut_type or recipe.shortcut_type,
            n_classes=options.n_classes or recipe.n_classes,
            dense=options.dataset == "segmentation",
        )

    @classmethod
    def from_weights(cls, state: dict[str, Any]) -> "Architecture | None":
        """The ResNet that these names and shapes suggest. Loading them is the proof."""
        if "conv1.weight" not in state or getattr(state.get("fc.weight"), "ndim", 0) != 2:
            return None
        blocks = [name for name in state if re.fullmatch(r"layer\d\.\d+\.conv1\.weight", name)]
        family = "imagenet" if "layer4.0.conv1.weight" in state else "cifar"
        depth = 2 + len(blocks) * (3 if "layer1.0.conv3.weight" in state else 2)
        if depth not in (IMAGENET_BLOCKS if family == "imagenet" else range(8, depth + 1, 6)):
            return None
        net_type = "preresnet" if "final_bn.weight" in state else "resnet"
        projections = sum(name.endswith("downsample.0.weight") for name in state)
        shortcut_type = {0: "A", len(blocks): "C"}.get(projections, "B")
        return cls(net_type, family, depth, shortcut_type, len(state["fc.weight"]), dense=False)


class ResNet(nn.Module):
    """Images to class scores: (N, C), or (N, C, H, W) when `dense`.

    A dense network has the same weights. It trades every stride past 8 for dilation, applies `fc`
    at each position, and enlarges the scores to the input's size.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        counts = _block_counts(architecture.family, architecture.depth)
        preactivation, dense = architecture.net_type == "preresnet", architecture.dense
        imagenet = architecture.family == "imagenet"
        bottleneck = imagenet and architecture.depth >= 50
        base = channels = 64 if imagenet else 16
        self.dense = dense
        self.n_stages = len(counts)

        self.conv1 = conv(3, base, 7, 2) if imagenet else conv(3, base, 3)
        self.activates_stem = imagenet or not preactivation
        self.bn1 = nn.BatchNorm2d(base) if self.activates_stem else nn.Identity()
        self.relu = nn.ReLU(inplace=True)
        self.maxpool = nn.MaxPool2d(3, 2, 1) if imagenet else nn.Identity()

        dilation = 1
        for stage, count in enumerate(counts):
            width = base << stage
            blocks = nn.Sequential()
            for index in range(count):
                stride = 2 if stage and not index else 1
                if dense and imagenet and stage >= 2 and stride == 2:
                    stride, dilation = 1, 2 * dilation
                shape = (channels, width, stride, dilation, architecture.shortcut_type)
                if preactivation:
                    after_relu = stage == 0 and self.activates_stem
                    preact: Preact = "branch" if index else "none" if after_relu else "both"
                    blocks.append(PreactBlock(*shape, bottleneck=bottleneck, preact=preact))
                else:
                    blocks.append(Bottleneck(*shape) if bottleneck else BasicBlock(*shape))
                channels = 4 * width if bottleneck else width
            self.add_module(f"layer{stage + 1}", blocks)

        self.final_bn = nn.BatchNorm2d(channels) if preactivation else None
        self.avgpool = None if dense else nn.AdaptiveAvgPool2d(1)
        self.fc = classifier(channels, architecture.n_classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, images: Tensor) -> Tensor:
        x = self.conv1(images)
        if self.activates_stem:
            x = self.maxpool(self.relu(self.bn1(x)))
        for stage in range(self.n_stages):
            x = getattr(self, f"layer{stage + 1}")(x)
        if self.final_bn is not None:
            x = self.relu(self.final_bn(x))
        if self.avgpool is not None:
            return self.fc(self.avgpool(x).flatten(1))
        scores = self.fc(x.movedim(1, -1)).movedim(-1, 1)
        return F.interpolate(scores, images.shape[-2:], mode="bilinear")


def classifier(features: int, n_classes: int) -> nn.Linear:
    layer = nn.Linear(features, n_classes)
    nn.init.zeros_(layer.bias)
    return layer


def _block_counts(family: str, depth: int) -> tuple[int, ...]:
    if family == "imagenet":
        if depth not in IMAGENET_BLOCKS:
            depths = ", ".join(map(str, IMAGENET_BLOCKS))
            raise BadInput(f"An ImageNet ResNet cannot have depth {depth}: choose from {depths}.")
        return IMAGENET_BLOCKS[depth]
    if depth not in range(8, MAX_CIFAR_DEPTH + 1, 6):
        raise BadInput(
            f"A ResNet for CIFAR or the digits cannot have depth {depth}: choose 6n+2 from 8 to "
            f"{MAX_CIFAR_DEPTH}, such as 20, 32, 44, 56 or 110."
        )
    return ((depth - 2) // 6,) * 3
