"""The training set, the validation set and the class names that the options ask for."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol
from urllib.error import URLError

import numpy as np
import torch.hub
from PIL import Image
from torchvision.datasets import CIFAR10, CIFAR100

from ...errors import BadInput, MissingFile
from ..extras import require
from ..options import Options
from .folders import ClassFolders, class_names, subfolder
from .masks import MaskFolders, mask_classes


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
            raise BadInput("The digits come with scikit-learn: leave --data out.")
        return _digits()
    if root is None:
        raise BadInput(f"--dataset {options.dataset} needs --data, a folder with train/ and val/.")
    names = ["val"] if options.test_only else ["train", "val"]
    splits = [subfolder(root, name) for name in names]
    folders: list[MaskFolders] | list[ClassFolders]
    if options.dataset == "segmentation":
        folders = masked = [MaskFolders(split, input_size) for split in splits]
        classes = mask_classes(root, masked, options, known_classes)
    else:
        named_in = root / "train" if (root / "train").is_dir() else splits[0]
        classes = known_classes if options.test_only and known_classes else class_names(named_in)
        folders = [ClassFolders(split, classes, input_size) for split in splits]
    notices = [notice for folder in folders for notice in folder.notices]
    return Data(None if options.test_only else folders[0], folders[-1], classes, notices)


def _cifar(name: str, root: Path | None) -> Data:
    kind = CIFAR10 if name == "cifar10" else CIFAR100
    download = root is None
    if root is None:
        root = Path(torch.hub.get_dir(), "datasets")
    elif root.name == kind.base_folder:
        root = root.parent
    elif not (root / kind.base_folder).is_dir():
        raise MissingFile(
            f"{root / kind.base_folder} does not exist: unpack {kind.filename} in {root}, "
            "or leave --data out to download it."
        )
    try:
        train, val = (kind(root, train=split, download=download) for split in (True, False))
    except URLError as error:
        raise BadInput(
            f"Cannot download {kind.url} ({error.reason}): unpack it in a folder, and pass --data."
        ) from error
    except RuntimeError as error:  # torchvision's word for a failed checksum
        raise BadInput(f"{root / kind.base_folder} is incomplete or damaged.") from error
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
