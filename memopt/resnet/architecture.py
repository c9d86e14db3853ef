"""What a network is made of: recorded in checkpoints, or read off bare weights."""

import re
from dataclasses import dataclass
from typing import Any

from memopt.resnet.models import DATASETS, IMAGENET_BLOCKS, ResNet
from memopt.resnet.options import Options


@dataclass(frozen=True)
class Architecture:
    net_type: str  # for a user's factory, the other fields are only what it was asked for
    family: str
    depth: int
    shortcut_type: str
    n_classes: int
    dense: bool

    @classmethod
    def from_options(cls, options: Options) -> "Architecture":
        defaults = DATASETS[options.dataset]
        return cls(
            net_type=options.net_type or "resnet",
            family=defaults.family,
            depth=defaults.depth if options.depth is None else options.depth,
            shortcut_type=options.shortcut_type or defaults.shortcut_type,
            n_classes=options.n_classes or defaults.n_classes,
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
        projections = sum(name.endswith("downsample.0.weight") for name in state)
        return cls(
            net_type="preresnet" if "final_bn.weight" in state else "resnet",
            family=family,
            depth=depth,
            shortcut_type={0: "A", len(blocks): "C"}.get(projections, "B"),
            n_classes=len(state["fc.weight"]),
            dense=False,
        )

    def build(self) -> ResNet:
        return ResNet(
            self.family,
            self.depth,
            self.shortcut_type,
            self.n_classes,
            preactivation=self.net_type == "preresnet",
            dense=self.dense,
        )
