"""Augmentation and test-time cropping. Pixels stay uint8 throughout."""

from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from ..recipes import RECIPES, Preprocess

_STRIP = 16  # times as long as wide


class Lighting(nn.Module):
    """AlexNet's colour noise, along the principal components of ImageNet's pixels."""

    EIGENVALUES = torch.tensor([0.2175, 0.0188, 0.0045])
    EIGENVECTORS = torch.tensor(
        [[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]]
    )

    def forward(self, pixels: Tensor) -> Tensor:
        offset = 255 * self.EIGENVECTORS @ (0.1 * torch.randn(3) * self.EIGENVALUES)
        return (pixels + offset.round().short()[:, None, None]).clamp_(0, 255).byte()


def centre_crop(image: Image.Image, preprocess: Preprocess) -> Tensor:
    return F.pil_to_tensor(F.center_crop(_zoom(image, preprocess), [preprocess.size]))


def _zoom(image: Image.Image, preprocess: Preprocess) -> Image.Image:
    """Scale the shorter side. Of a strip, keep only the ends and the middle, which crops take."""
    size, short = preprocess.size, round(preprocess.size * preprocess.zoom)
    if max(image.size) <= _STRIP * min(image.size):
        return F.resize(image, [short])
    wide = image.width > image.height
    long = int(short * max(image.size) / min(image.size))
    kept = Image.new(image.mode, (3 * size, short) if wide else (short, 3 * size))
    for place, start in enumerate((0, round((long - size) / 2), long - size)):
        low, high = (edge * max(image.size) / long for edge in (start, start + size))
        box = (low, 0, high, image.height) if wide else (0, low, image.width, high)
        part = image.resize(
            (size, short) if wide else (short, size), Image.Resampling.BILINEAR, box
        )
        kept.paste(part, (place * size, 0) if wide else (0, place * size))
    return kept


class Augment:
    """A random view of a labelled image, for training."""

    def __init__(self, dataset: str, size: int) -> None:
        if (recipe := RECIPES[dataset]).shift:
            steps = [v2.RandomCrop(recipe.preprocess.size, recipe.shift), v2.Resize(size)]
            steps += [v2.PILToTensor()]
        else:
            steps = [v2.RandomResizedCrop(size), v2.ColorJitter(0.4, 0.4, 0.4)]
            steps += [v2.PILToTensor(), Lighting()]
        if dataset != "digits":
            steps.append(v2.RandomHorizontalFlip())
        self.steps = v2.Compose(steps)

    def __call__(self, image: Image.Image, label: int) -> tuple[Tensor, Tensor]:
        return self.steps(image), torch.tensor(label)


@dataclass(frozen=True)
class Crop:
    """The views of a labelled image that a test averages over: (crops, 3, H, W)."""

    dataset: str
    preprocess: Preprocess
    ten_crop: bool

    @property
    def n_crops(self) -> int:
        if not self.ten_crop:
            return 1
        return 5 if self.dataset == "digits" else 10  # a mirrored digit is no longer that digit

    def __call__(self, image: Image.Image, label: int) -> tuple[Tensor, Tensor]:
        if not self.ten_crop:
            return centre_crop(image, self.preprocess)[None], torch.tensor(label)
        size = self.preprocess.size
        pixels = F.pil_to_tensor(_zoom(image, self.preprocess))
        if (recipe := RECIPES[self.dataset]).shift:
            pixels = F.pad(pixels, [size * recipe.shift // recipe.preprocess.size])
        return torch.stack(F.ten_crop(pixels, [size])[: self.n_crops]), torch.tensor(label)


@dataclass(frozen=True)
class Letterbox:
    """Scales an image and its mask into a square, padded with the ignore label.

    For training the scale is random, from half to double, as are the window and a mirroring.
    """

    size: int
    ignore_label: int
    augment: bool

    def __call__(self, image: Image.Image, mask: Any) -> tuple[Tensor, Tensor]:
        zoom = 2 ** (2 * torch.rand(()).item() - 1) if self.augment else 1
        scale = zoom * self.size / max(image.size)
        height, width = (max(1, round(scale * side)) for side in (image.height, image.width))
        pixels = F.pil_to_tensor(F.resize(image, [height, width]))
        # As plain "nearest" does not, "nearest-exact" keeps the mask aligned with the image.
        labels = F.resize_image(
            mask.as_subclass(Tensor)[None], [height, width], v2.InterpolationMode.NEAREST_EXACT
        ).long()
        padding = [0, 0, max(0, self.size - width), max(0, self.size - height)]
        pixels, labels = F.pad(pixels, padding), F.pad(labels, padding, self.ignore_label)
        if self.augment:
            window = v2.Compose([v2.RandomCrop(self.size), v2.RandomHorizontalFlip()])
            pixels, labels = window(pixels, tv_tensors.Mask(labels))
        return pixels, labels.as_subclass(Tensor)[0]
