"""Running a saved classifier over image files. Needs the `train` extra."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from torch import Tensor
from torchvision.models import ResNet50_Weights

from ..devices import extract
from ..errors import BadInput, MissingFile
from ..resnet.checkpoint import read_weights
from ..resnet.data.decoding import UnreadableImage
from ..resnet.data.feed import default_workers, prefetch
from ..resnet.data.folders import normal_name
from ..resnet.data.images import read_image
from ..resnet.data.listing import Listing, describe_skipped, list_images
from ..resnet.data.transforms import centre_crop
from ..resnet.loading import load_network
from ..resnet.options import from_record
from ..resnet.placement import place
from ..resnet.recipes import RECIPES, Preprocess
from ..terminal import notice, tracked

_SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class Found(Listing):
    class_of: dict[Path, str] = field(default_factory=dict)  # by the folder that an image is in


def find_images(locations: Sequence[str]) -> Found:
    """The files that are named, whatever their extensions, and the images in the folders."""
    found = Found()
    for path in map(Path, locations):
        if not path.exists():
            raise MissingFile(f"{path} does not exist.")
        listing = list_images(path) if path.is_dir() else Listing([path])
        if not listing.images:
            raise BadInput(listing.explain(f"{path} holds no images"))
        found.images.extend(listing.images)
        found.notices.extend(listing.notices)
        found.class_of.update(_classes(path if path.is_dir() else path.parent, listing.images))
    return found


def _classes(root: Path, images: list[Path]) -> dict[Path, str]:
    """The class folder of each image below `root`, as in training. `root` may be one itself."""
    folders = {image: image.relative_to(root).parts[:-1] for image in images}
    if not any(folders.values()):
        return dict.fromkeys(images, normal_name(os.path.basename(os.path.abspath(root))))
    if all(parts[0] in _SPLITS for parts in folders.values() if parts):
        folders = {image: parts[1:] for image, parts in folders.items()}
    return {image: normal_name(parts[0]) for image, parts in folders.items() if parts}


def _crop(preprocess: Preprocess, path: Path) -> Tensor | str:
    """The file's pixels, or why it is unreadable."""
    try:
        return centre_crop(read_image(path, preprocess.size), preprocess)
    except UnreadableImage as error:
        return str(error)


class Classifier:
    def __init__(self, location: str, net_type: str | None, n_gpu: int | None) -> None:
        weights = read_weights(location)
        saved = weights.checkpoint
        if saved is not None and saved.architecture.dense:
            raise BadInput(f"{weights.path} is a segmentation network, not a classifier.")
        given = {"net_type": net_type, "n_gpu": n_gpu, "precision": "single", "n_classes": None}
        options = from_record(saved.options if saved else {}, given)
        self.network, architecture = load_network(options, weights)
        place(self.network, options)
        if saved is not None:
            self.preprocess, self.classes = saved.preprocess, saved.classes
        elif architecture.family == "cifar":
            dataset = "cifar100" if architecture.n_classes == 100 else "cifar10"
            self.preprocess, self.classes = RECIPES[dataset].preprocess, []
        else:
            names = ResNet50_Weights.DEFAULT.meta["categories"]
            self.preprocess = RECIPES["imagenet"].preprocess
            self.classes = names if architecture.n_classes == len(names) else []

    def apply(self, listing: Listing, batch_size: int) -> tuple[list[Path], np.ndarray]:
        """The readable files, and the network's output for each."""
        if batch_size < 1:
            raise BadInput(f"--batch-size must be at least 1, not {batch_size}.")
        for message in listing.notices:
            notice(message)
        paths = listing.images
        workers = default_workers() if len(paths) > batch_size else 0
        crops = prefetch(partial(_crop, self.preprocess), paths, workers, pin=False)
        readable: list[Path] = []

        def pixels() -> Iterator[Tensor]:
            for crop, path in zip(tracked(crops, "Images"), paths):
                if not isinstance(crop, str):
                    readable.append(path)
                    yield crop
                elif len(paths) == 1:
                    raise BadInput(f"None of the images is readable: {crop}.")
                else:
                    notice(f"skipped {crop}")
            if not readable:
                raise BadInput("None of the images is readable.")

        outputs = extract(self.network, pixels(), batch_size, **self.preprocess.affine())
        # A row's maximum lets through the -inf of a class that the network rules out.
        finite = np.isfinite(outputs.reshape(len(outputs), -1).max(1))
        if not finite.all():
            culprit = readable[finite.argmin()]
            raise BadInput(f"The network gives NaN or infinity for {culprit}: use other weights.")
        if len(readable) < len(paths):
            notice(describe_skipped(len(paths) - len(readable)))
        return readable, outputs
