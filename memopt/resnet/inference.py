"""Running a saved classifier over image files. Needs the `train` extra."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor, nn
from torch.utils.data import Dataset
from torchvision.models import ResNet50_Weights

from memopt.devices import extract
from memopt.resnet.checkpoint import read_weights
from memopt.resnet.data.batches import prefetch
from memopt.resnet.data.decoding import UnreadableImage
from memopt.resnet.data.feed import default_workers
from memopt.resnet.data.images import read_image
from memopt.resnet.data.listing import Listing, list_images
from memopt.resnet.data.transforms import centre_crop
from memopt.resnet.display import count_skipped, notice, progress_bar
from memopt.resnet.machine import place
from memopt.resnet.network import assemble, last_linear
from memopt.resnet.options import from_record
from memopt.resnet.preprocess import Preprocess, default_preprocess


@dataclass(frozen=True)
class Classifier:
    network: nn.Module
    preprocess: Preprocess
    classes: list[str]

    def class_name(self, label: int) -> str:
        return self.classes[label] if label < len(self.classes) else f"class {label}"

    def drop_last_layer(self) -> None:
        name, _ = last_linear(self.network)
        self.network.set_submodule(name, nn.Identity())


def load_classifier(location: str, net_type: str | None, n_gpu: int | None) -> Classifier:
    weights = read_weights(location)
    saved = weights.checkpoint
    if saved is not None and saved.architecture.dense:
        raise ValueError(f"{weights.path} is a segmentation network, not a classifier.")
    given = {"net_type": net_type, "n_gpu": n_gpu, "precision": "single"}
    options = from_record(saved.options if saved else {}, given | {"n_classes": None})
    network, architecture = assemble(options, weights)
    place(network, options)
    if saved is not None:
        return Classifier(network, saved.preprocess, saved.classes)
    if architecture.family == "cifar":
        dataset = "cifar100" if architecture.n_classes == 100 else "cifar10"
        return Classifier(network, default_preprocess(dataset, "cifar"), [])
    imagenet = ResNet50_Weights.DEFAULT.meta["categories"]
    classes = imagenet if architecture.n_classes == len(imagenet) else []
    return Classifier(network, default_preprocess("imagenet", "imagenet"), classes)


def find_images(locations: Sequence[str]) -> Listing:
    """A file is taken whatever its name; a folder is searched."""
    found = Listing()
    for path in map(Path, locations):
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist.")
        listing = list_images(path) if path.is_dir() else Listing([path])
        if not listing.images:
            raise ValueError(listing.explain(f"{path} holds no images"))
        found.images.extend(listing.images)
        found.notices.extend(listing.notices)
    return found


@dataclass(frozen=True)
class _Crops(Dataset[Tensor | str]):
    """Each file's pixels, or why it is unreadable."""

    paths: list[Path]
    preprocess: Preprocess

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor | str:
        try:
            return centre_crop(read_image(self.paths[index], self.preprocess.size), self.preprocess)
        except UnreadableImage as error:
            return str(error)


def apply(
    classifier: Classifier, listing: Listing, batch_size: int
) -> tuple[list[Path], np.ndarray]:
    """The readable files, and the classifier's output for each."""
    if batch_size < 1:
        raise ValueError(f"--batch-size must be at least 1, not {batch_size}.")
    for message in listing.notices:
        notice(message)
    paths = listing.images
    workers = default_workers() if len(paths) > batch_size else 0
    crops = prefetch(_Crops(paths, classifier.preprocess), workers, pin=False)
    readable: list[Path] = []

    def pixels() -> Iterator[Tensor]:
        with progress_bar("Images", len(paths), dict) as advance:
            for path, crop in zip(paths, crops):
                advance()
                if not isinstance(crop, str):
                    readable.append(path)
                    yield crop
                elif len(paths) == 1:
                    raise ValueError(f"None of the images is readable: {crop}.")
                else:
                    notice(f"skipped {crop}")
        if not readable:
            raise ValueError("None of the images is readable.")

    scale, shift = classifier.preprocess.affine()
    outputs = extract(classifier.network, pixels(), batch_size, scale=scale, shift=shift)
    outputs = np.asarray(outputs)
    # A row's maximum lets through the -inf of a class that the network rules out.
    finite = np.isfinite(outputs.reshape(len(outputs), -1).max(1))
    if not finite.all():
        raise ValueError(
            f"The network gives NaN or infinity for {readable[finite.argmin()]}: use other weights."
        )
    if len(readable) < len(paths):
        notice(count_skipped(len(paths) - len(readable)))
    return readable, outputs
