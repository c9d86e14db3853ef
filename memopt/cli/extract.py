"""`memopt extract`."""

import argparse
from pathlib import Path

import numpy as np
from torch import nn

from ..atomic import atomic_write
from ..errors import BadInput
from ..resnet.extras import require
from ..resnet.loading import last_linear
from ..terminal import printable
from .flags import add_model_and_images, check_output

FORMAT_VERSION = 1
NO_LABEL = -1


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_and_images(parser)
    parser.add_argument(
        "-o", "--output", type=Path, default="features.npz", help="(default: %(default)s)"
    )


def run(args: argparse.Namespace) -> None:
    require("memopt extract", "torchvision", "rich")
    from .classifier import Classifier, find_images

    check_output(args.output)
    if args.output.suffix.lower() not in (".npz", ""):
        raise BadInput(f"{args.output} would hold NumPy's npz format: end its name in .npz.")
    _check_absent(args.output)
    listing = find_images(args.images)
    classifier = Classifier(args.model, args.net_type, args.n_gpu)
    classifier.network.set_submodule(last_linear(classifier.network)[0], nn.Identity())
    with atomic_write(args.output) as file:  # opened first, so that no work is lost to a refusal
        paths, features = classifier.apply(listing, args.batch_size)
        folders = set(listing.class_of.values())
        classes = classifier.classes if folders <= set(classifier.classes) else sorted(folders)
        numbers: dict[str | None, int] = {name: label for label, name in enumerate(classes)}
        labels = [numbers.get(listing.class_of.get(path), NO_LABEL) for path in paths]
        np.savez(
            file,
            format_version=FORMAT_VERSION,
            paths=np.array([str(path) for path in paths]),
            features=features,
            labels=np.array(labels, np.int64),
            classes=np.array(classes, str),
        )
        _check_absent(args.output)  # another command may have finished meanwhile
    print(f"Wrote features of shape {features.shape} to {printable(args.output)}")


def _check_absent(output: Path) -> None:
    if output.exists():
        raise BadInput(f"{output} exists: delete it, or choose another --output.")
