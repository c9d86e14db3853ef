"""`images/` and `masks/` side by side, for segmentation."""

import codecs
from pathlib import Path

import numpy as np
from PIL import Image
from torchvision import tv_tensors

from ...errors import BadInput, MissingFile
from ..options import Options
from .decoding import UnreadableImage, decode
from .folders import normal_name, subfolder
from .images import to_rgb
from .listing import list_images, passed_over
from .mask_files import count_blurred, to_labels

CLASS_LIST = "classes.txt"
_MOST_THIN_LABELS = 16  # in one mask; a smoothed edge or a former JPEG has dozens
_MOST_UNLISTED_CLASSES = 1000
_Colours = dict[tuple[int, ...], tuple[int, Path]]  # each one's label, and where it was first seen


class MaskFolders:
    """Pairs each image with the mask of the same name, whatever the extensions."""

    def __init__(self, split: Path, input_size: int | None) -> None:
        self.input_size = input_size
        image_folder, mask_folder = subfolder(split, "images"), subfolder(split, "masks")
        image_files = list_images(image_folder)
        mask_files = list_images(mask_folder, repeats=True)  # scenes may share their masks
        images = _by_stem(image_folder, image_files.images)
        masks = _by_stem(mask_folder, mask_files.images)
        if not images:
            raise BadInput(image_files.explain(f"{image_folder} holds no images"))
        for stem, path in images.items():
            if stem not in masks:
                problem = f"{path} has no mask named {stem} in {mask_folder}"
                raise MissingFile(mask_files.explain(problem))
        self.pairs = [(path, masks[stem]) for stem, path in images.items()]
        unpaired = [path for stem, path in masks.items() if stem not in images]
        self.notices = image_files.notices + mask_files.notices
        self.notices += passed_over(unpaired, "mask", "without an image")

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[Image.Image, tv_tensors.Mask]:
        image_path, mask_path = self.pairs[index]
        image, mask = decode(image_path, self.input_size), decode(mask_path, self.input_size)
        if mask.full_size != image.full_size:
            sizes = "it is {}x{}, but its mask is {}x{}".format(*image.full_size, *mask.full_size)
            raise UnreadableImage(f"{image_path}: {sizes}")
        return to_rgb(image, image_path), tv_tensors.Mask(to_labels(mask, mask_path))


def mask_classes(
    root: Path, splits: list[MaskFolders], options: Options, known: list[str] | None
) -> list[str]:
    """The class names, from classes.txt, a loaded model, `n_classes` or else the masks."""
    ignore = options.ignore_label
    highest, path, blurred = _survey(splits, ignore)
    classes = read_class_list(root / CLASS_LIST) if (root / CLASS_LIST).is_file() else known
    if not (classes or options.n_classes):
        advice = "use the labels 0, 1, 2 and so on, or give --n-classes if these are meant"
        if blurred is not None:
            raise BadInput(
                f"{blurred} has many shades along its edges, as after smoothing or JPEG "
                f"compression: {advice}."
            )
        if highest >= _MOST_UNLISTED_CLASSES:
            raise BadInput(f"{path} has the label {highest}: {advice}.")
    classes = classes or [str(label) for label in range(options.n_classes or highest + 1)]
    if highest >= len(classes):
        raise BadInput(
            f"{path} has the label {highest}, but there are {len(classes)} classes "
            f"and the ignore label is {ignore}."
        )
    if highest < 1 and not options.test_only:
        raise BadInput(
            f"The masks in {root} have no label but 0 and the ignore label, {ignore}: "
            "number the classes 0, 1, 2 and so on."
        )
    return classes


def _survey(splits: list[MaskFolders], ignore_label: int) -> tuple[int, Path | None, Path | None]:
    """The highest label, a mask that has it, and a mask that looks smoothed, if there is one.

    It reads every mask, since on a GPU a label out of range is an assertion that names no file.
    """
    highest, highest_in, blurred = -1, None, None
    colours: _Colours = {}
    for split in splits:
        for _, path in split.pairs:
            try:
                decoded = decode(path, split.input_size)
            except UnreadableImage:
                continue  # named and skipped when its turn comes
            labels = to_labels(decoded, path)
            present = [label for label in np.unique(labels).tolist() if label != ignore_label]
            _check_palette(decoded.stored, present, path, colours)
            if present and present[0] < 0:
                raise BadInput(f"{path} has the label {present[0]}, which is not the ignore label.")
            if present and present[-1] > highest:
                highest, highest_in = present[-1], path
            if blurred is None and len(present) > _MOST_THIN_LABELS:
                thin = count_blurred(labels)
                blurred = path if thin > max(_MOST_THIN_LABELS, len(present) / 2) else None
    return highest, highest_in, blurred


def _check_palette(mask: Image.Image, labels: list[int], path: Path, first_seen: _Colours) -> None:
    """Refuse a colour with two labels. GIF writers and PNG optimisers number each file's anew."""
    palette = (mask.getpalette() or []) if mask.mode == "P" else []
    colours = dict(enumerate(zip(palette[::3], palette[1::3], palette[2::3])))
    for label in filter(colours.__contains__, labels):
        first, other = first_seen.setdefault(colours[label], (label, path))
        if colours.get(first) != colours[label]:
            raise BadInput(
                f"The colour {colours[label]} is the label {label} in {path}, but {first} in "
                f"{other}: save all masks with one palette, or as greyscale PNG."
            )


def _by_stem(root: Path, paths: list[Path]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in paths:
        stem = normal_name(str(path.relative_to(root).with_suffix("")))
        if found.setdefault(stem, path) != path:
            raise BadInput(f"{found[stem]} and {path} share a name: keep one.")
    return found


def read_class_list(path: Path) -> list[str]:
    """One name a line, from label 0 on."""
    raw = path.read_bytes()
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = raw.decode("utf-16" if utf16 else "utf-8-sig", errors="replace")
    if "\N{REPLACEMENT CHARACTER}" in text or "\0" in text:
        raise BadInput(f"{path} is not Unicode text: save it as UTF-8.")
    names = [normal_name(line.strip()) for line in text.splitlines() if line.strip()]
    if not names:
        raise BadInput(f"{path} is empty: list one class a line, or delete it.")
    return names
