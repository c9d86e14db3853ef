"""The training set, the validation set and the class names that the options ask for."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol
from urllib.error import URLError

import numpy as np
import torch.hub
from PIL import Image
from torchvision.datasets import CIFAR10, CIFAR100

from memopt.resnet.data.folders import ClassFolders, class_names, subfolder
from memopt.resnet.data.masks import CLASS_LIST, MaskFolders, Survey, read_class_list, survey
from memopt.resnet.extras import require
from memopt.resnet.options import Options

_MOST_UNLISTED_CLASSES = 1000


class Samples(Protocol):
    """Images, each with its label or mask. Indexing may raise UnreadableImage."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int) -> tuple[Image.Image, Any]: ...


@dataclass(frozen=True)
class Data:
    train: Samples | None  # None when only testing
    val: Samples
    classes: list[str]
    notices: list[str] = field(default_factory=list)  # of files that were passed over


def load_data(
    options: Options, known_classes: list[str] | None, input_size: int | None = None
) -> Data:
    """`known_classes` are a loaded model's; a test then needs no `train/` to learn them from."""
    root = None if options.data is None else Path(options.data).expanduser()
    if options.dataset in ("cifar10", "cifar100"):
        return _cifar(options.dataset, root)
    if options.dataset == "digits":
        if root is not None:
            raise ValueError("The digits come with scikit-learn: leave --data out.")
        return _digits()
    if root is None:
        raise ValueError(
            f"--dataset {options.dataset} needs --data, a folder with train/ and val/."
        )
    if options.dataset == "segmentation":
        return _segmentation(root, options, known_classes, input_size)
    return _classification(root, options.test_only, known_classes, input_size)


def _classification(
    root: Path, test_only: bool, known_classes: list[str] | None, input_size: int | None
) -> Data:
    if test_only:
        folder = subfolder(root, "val")
        named_in = root / "train" if (root / "train").is_dir() else folder
        classes = known_classes or class_names(named_in)
        val = ClassFolders(folder, classes, input_size)
        return Data(None, val, classes, val.notices)
    folders = subfolder(root, "train"), subfolder(root, "val")
    classes = class_names(folders[0])
    train, val = (ClassFolders(folder, classes, input_size) for folder in folders)
    return Data(train, val, classes, train.notices + val.notices)


def _segmentation(
    root: Path, options: Options, known_classes: list[str] | None, input_size: int | None
) -> Data:
    ignore = options.ignore_label
    train = None if options.test_only else MaskFolders(subfolder(root, "train"), input_size)
    val = MaskFolders(subfolder(root, "val"), input_size)
    splits = [val] if train is None else [train, val]
    found = survey(splits, ignore)
    highest, path = found.highest, found.highest_in
    if (root / CLASS_LIST).is_file():
        classes = read_class_list(root / CLASS_LIST)
    else:
        classes = known_classes or [str(i) for i in range(options.n_classes or _count(found))]
    if highest >= len(classes):
        raise ValueError(
            f"{path} has the label {highest}, but there are {len(classes)} classes "
            f"and the ignore label is {ignore}."
        )
    if train is not None and highest < 1:
        raise ValueError(
            f"The masks in {root} have no label but 0 and the ignore label, {ignore}: "
            "number the classes 0, 1, 2 and so on."
        )
    return Data(train, val, classes, [notice for split in splits for notice in split.notices])


def _count(found: Survey) -> int:
    """The number of classes, where only the masks tell it."""
    advice = "use the labels 0, 1, 2 and so on, or give --n-classes if these are meant"
    if found.blurred is not None:
        raise ValueError(
            f"{found.blurred} has many shades along its edges, as after smoothing or JPEG "
            f"compression: {advice}."
        )
    if found.highest >= _MOST_UNLISTED_CLASSES:
        raise ValueError(f"{found.highest_in} has the label {found.highest}: {advice}.")
    return found.highest + 1


def _cifar(name: str, root: Path | None) -> Data:
    kind = CIFAR10 if name == "cifar10" else CIFAR100
    download = root is None
    if root is None:
        root = Path(torch.hub.get_dir(), "datasets")
    elif root.name == kind.base_folder:
        root = root.parent
    elif not (root / kind.base_folder).is_dir():
        raise FileNotFoundError(
            f"{root / kind.base_folder} does not exist: unpack {kind.filename} in {root}, "
            "or leave --data out to download it."
        )
    try:
        train, val = (kind(root, train=split, download=download) for split in (True, False))
    except URLError as error:
        raise OSError(
            f"Cannot download {kind.url} ({error.reason}): unpack it in a folder, and pass --data."
        ) from error
    except RuntimeError as error:  # torchvision's word for a failed checksum
        raise ValueError(f"{root / kind.base_folder} is incomplete or damaged.") from error
    return Data(train, val, list(train.classes))


def _digits() -> Data:
    require("Training on the digits", "sklearn")
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    digits = load_digits()
    pixels = (digits.images * (255 / 16)).round().astype(np.uint8)
    samples = [(Image.fromarray(x).convert("RGB"), int(y)) for x, y in zip(pixels, digits.target)]
    # The split does not follow the run's seed, so that scores can be compared.
    train, val = train_test_split(samples, test_size=0.2, stratify=digits.target, random_state=0)
    return Data(train, val, [str(name) for name in digits.target_names])
