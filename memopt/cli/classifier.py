"""Running a saved classifier over image files. Needs the `train` extra."""

from collections.abc import Iterator, Sequence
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
from ..resnet.data.images import read_image
from ..resnet.data.listing import Listing, describe_skipped, list_images
from ..resnet.data.transforms import centre_crop
from ..resnet.loading import load_network
from ..resnet.options import from_record
from ..resnet.placement import place
from ..resnet.recipes import RECIPES, Preprocess
from ..terminal import notice, tracked


def find_images(locations: Sequence[str]) -> Listing:
    """The files that are named, whatever their extensions, and the images in the folders."""
    found = Listing()
    for path in map(Path, locations):
        if not path.exists():
            raise MissingFile(f"{path} does not exist.")
        listing = list_images(path) if path.is_dir() else Listing([path])
        if not listing.images:
            raise BadInput(listing.explain(f"{path} holds no images"))
        found.images.extend(listing.images)
        found.notices.extend(listing.notices)
    return found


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
