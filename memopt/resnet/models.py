"""ResNets and pre-activation ResNets, for classification and for segmentation."""

import math
import numbers
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from memopt.resnet.blocks import BasicBlock, Bottleneck, Preact, PreactBlock, conv

NET_TYPES = ("resnet", "preresnet")
SHORTCUT_TYPES = ("A", "B", "C")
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
class Defaults:
    family: str  # "imagenet": 7x7 stem, four stages; "cifar": 3x3 stem, three narrow stages
    depth: int
    shortcut_type: str
    n_classes: int


DATASETS = {
    "imagenet": Defaults("imagenet", 34, "B", 1000),
    "cifar10": Defaults("cifar", 20, "A", 10),
    "cifar100": Defaults("cifar", 20, "A", 100),
    "digits": Defaults("cifar", 20, "A", 10),
    "segmentation": Defaults("imagenet", 34, "B", 21),
}


class ResNet(nn.Module):
    """Images to class scores: (N, C), or (N, C, H, W) when `dense`.

    A dense network has the same weights. It trades every stride past 8 for dilation, applies `fc`
    at each position, and enlarges the scores to the input's size.
    """

    def __init__(
        self,
        family: str,
        depth: int,
        shortcut_type: str,
        n_classes: int,
        *,
        preactivation: bool,
        dense: bool,
    ) -> None:
        super().__init__()
        counts = block_counts(family, depth)
        imagenet = family == "imagenet"
        bottleneck = imagenet and depth >= 50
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
                shape = (channels, width, stride, dilation, shortcut_type)
                if preactivation:
                    preact = _preact(stage, index, self.activates_stem)
                    blocks.append(PreactBlock(*shape, bottleneck=bottleneck, preact=preact))
                else:
                    blocks.append(Bottleneck(*shape) if bottleneck else BasicBlock(*shape))
                channels = 4 * width if bottleneck else width
            self.add_module(f"layer{stage + 1}", blocks)

        self.final_bn = nn.BatchNorm2d(channels) if preactivation else None
        self.avgpool = None if dense else nn.AdaptiveAvgPool2d(1)
        self.fc = classifier(channels, n_classes)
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


def _preact(stage: int, index: int, stem_is_activated: bool) -> Preact:
    if index:
        return "branch"
    return "none" if stage == 0 and stem_is_activated else "both"


def classifier(features: int, n_classes: int) -> nn.Linear:
    layer = nn.Linear(features, n_classes)
    nn.init.zeros_(layer.bias)
    return layer


def block_counts(family: str, depth: int) -> tuple[int, ...]:
    if family == "imagenet":
        if depth not in IMAGENET_BLOCKS:
            depths = ", ".join(map(str, IMAGENET_BLOCKS))
            raise ValueError(f"An ImageNet ResNet cannot have depth {depth}: choose from {depths}.")
        return IMAGENET_BLOCKS[depth]
    if depth not in range(8, MAX_CIFAR_DEPTH + 1, 6):
        raise ValueError(
            f"A ResNet for CIFAR or the digits cannot have depth {depth}: choose 6n+2 from 8 to "
            f"{MAX_CIFAR_DEPTH}, such as 20, 32, 44, 56 or 110."
        )
    return ((depth - 2) // 6,) * 3


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"Unknown {name} {value!r}: choose from {', '.join(choices)}.")


def integer(name: str, value: object, least: float = -math.inf) -> int:
    """As a built-in int, which a checkpoint can hold."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        bound = "" if least == -math.inf else f" of at least {least}"
        raise ValueError(f"{name} must be an integer{bound}, not {value!r}.")
    return int(value)


def build(
    net_type: str = "resnet",
    dataset: str = "imagenet",
    depth: int | None = None,
    *,
    shortcut_type: str | None = None,
    n_classes: int | None = None,
) -> nn.Module:
    """A freshly initialised network on the CPU. What is left as None follows the dataset."""
    check_choice("net_type", net_type, NET_TYPES)
    check_choice("dataset", dataset, tuple(DATASETS))
    defaults = DATASETS[dataset]
    shortcut_type = shortcut_type or defaults.shortcut_type
    check_choice("shortcut_type", shortcut_type, SHORTCUT_TYPES)
    return ResNet(
        defaults.family,
        defaults.depth if depth is None else integer("depth", depth),
        shortcut_type,
        defaults.n_classes if n_classes is None else integer("n_classes", n_classes, 1),
        preactivation=net_type == "preresnet",
        dense=dataset == "segmentation",
    )
