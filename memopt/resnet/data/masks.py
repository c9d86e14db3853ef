"""`images/` and `masks/` side by side, for segmentation."""

import codecs
from pathlib import Path

import numpy as np
from PIL import Image
from torchvision import tv_tensors

from memopt.resnet.data.folders import normal_name, subfolder
from memopt.resnet.data.images import UnreadableImage, images_under, read_image, read_mask

CLASS_LIST = "classes.txt"


class MaskFolders:
    """Pairs each image with the mask of the same name, whatever the extensions."""

    def __init__(self, split: Path, ignore_label: int) -> None:
        self.ignore_label = ignore_label
        images, masks = _by_stem(subfolder(split, "images")), _by_stem(subfolder(split, "masks"))
        if not images:
            raise ValueError(f"{split / 'images'} holds no images.")
        for stem, path in images.items():
            if stem not in masks:
                raise FileNotFoundError(f"{path} has no mask named {stem} in {split / 'masks'}.")
        self.pairs = [(path, masks[stem]) for stem, path in images.items()]

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[Image.Image, tv_tensors.Mask]:
        image_path, mask_path = self.pairs[index]
        image, mask = read_image(image_path), read_mask(mask_path)
        if mask.shape != (image.height, image.width):
            raise UnreadableImage(
                f"{image_path}: it is {image.width}x{image.height}, "
                f"but its mask is {mask.shape[1]}x{mask.shape[0]}"
            )
        return image, tv_tensors.Mask(mask)

    def highest_label(self) -> tuple[int, Path]:
        """Reads every mask: on a GPU, a label out of range is an assertion that names no file."""
        return max((self._highest(mask), mask) for _, mask in self.pairs)

    def _highest(self, path: Path) -> int:
        try:
            labels = read_mask(path)
        except UnreadableImage:
            return -1  # named and skipped when its turn comes
        labels = labels[labels != self.ignore_label]
        if labels.min(initial=0) < 0:
            raise ValueError(f"{path} has the label {labels.min()}, which is not the ignore label.")
        return int(np.max(labels, initial=-1))


def _by_stem(root: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in images_under(root):
        stem = normal_name(str(path.relative_to(root).with_suffix("")))
        if found.setdefault(stem, path) != path:
            raise ValueError(f"{found[stem]} and {path} share a name: keep one.")
    return found


def read_class_list(path: Path) -> list[str]:
    """One name a line, from label 0 on."""
    raw = path.read_bytes()
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = raw.decode("utf-16" if utf16 else "utf-8-sig", errors="replace")
    if "\N{REPLACEMENT CHARACTER}" in text or "\0" in text:
        raise ValueError(f"{path} is not Unicode text: save it as UTF-8.")
    names = [normal_name(line.strip()) for line in text.splitlines() if line.strip()]
    if not names:
        raise ValueError(f"{path} is empty: list one class a line, or delete it.")
    return names
