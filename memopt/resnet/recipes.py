"""What each dataset decides unless told otherwise: the network, its input and the schedule."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Preprocess:
    """What a network expects of its input. Checkpoints carry it, so inference matches training."""

    size: int  # the side of the square input
    zoom: float  # testing scales the shorter side to size * zoom, then crops
    mean: tuple[float, ...]  # of pixels in [0, 1], for each channel
    std: tuple[float, ...]

    def affine(self) -> dict[str, Any]:
        """The `scale` and `shift` that normalise uint8 pixels, for `copy_` and `extract`."""
        shift = [-mean / std for mean, std in zip(self.mean, self.std)]
        return {"scale": [1 / (255 * std) for std in self.std], "shift": shift}


@dataclass(frozen=True)
class Schedule:
    """The rate falls tenfold at the start of each of `cuts`, and after `every` epochs."""

    lr: float = 0.1
    cuts: tuple[int, ...] = ()
    every: int | None = None

    def rate(self, epoch: int) -> float:
        """The learning rate of an epoch, counted from 1."""
        periodic = (epoch - 1) // self.every if self.every else 0
        return self.lr / 10 ** (periodic + sum(epoch >= cut for cut in self.cuts))


IMAGENET = Preprocess(224, 256 / 224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_CIFAR10 = Preprocess(32, 1.0, (0.491, 0.482, 0.447), (0.247, 0.243, 0.262))
_CIFAR100 = Preprocess(32, 1.0, (0.507, 0.487, 0.441), (0.267, 0.256, 0.276))
_DIGITS = Preprocess(8, 1.0, (0.305,) * 3, (0.376,) * 3)
# An ImageNet network shrinks its input 32 times; this leaves it a 2x2 map.
_SMALLEST_IMAGENET_SIZE = 64


class Recipe(NamedTuple):
    n_classes: int
    preprocess: Preprocess
    family: str = "imagenet"  # 7x7 stem, four stages; or "cifar": 3x3 stem, three narrow stages
    depth: int = 34
    shortcut_type: str = "B"
    epochs: int = 90
    schedule: Schedule = Schedule(every=30)
    shift: int = 0  # how far training shifts a small image, in its own pixels

    def preprocess_for(self, family: str) -> Preprocess:
        own = self.preprocess
        if family != "imagenet":
            return own
        return replace(IMAGENET, size=max(own.size, _SMALLEST_IMAGENET_SIZE), zoom=own.zoom)


RECIPES = {
    "imagenet": Recipe(1000, IMAGENET),
    "cifar10": Recipe(10, _CIFAR10, "cifar", 20, "A", 164, Schedule(cuts=(81, 122)), shift=4),
    "cifar100": Recipe(100, _CIFAR100, "cifar", 20, "A", 164, Schedule(cuts=(81, 122)), shift=4),
    "digits": Recipe(10, _DIGITS, "cifar", 20, "A", 20, Schedule(cuts=(11, 16)), shift=1),
    "segmentation": Recipe(21, replace(IMAGENET, size=512, zoom=1.0)),
}
