"""`memopt extract`."""

import argparse
from pathlib import Path

import numpy as np

from memopt.atomic import atomic_write
from memopt.resnet.commands.shared import add_model_and_images
from memopt.resnet.extras import require
from memopt.terminal import printable

FORMAT_VERSION = 1


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_and_images(parser)
    parser.add_argument(
        "-o", "--output", type=Path, default="features.npz", help="(default: features.npz)"
    )


def run(args: argparse.Namespace) -> None:
    require("memopt extract", "torchvision", "rich")
    from memopt.resnet.inference import apply, find_images, load_classifier

    if not args.output.parent.is_dir():
        raise FileNotFoundError(f"The folder {args.output.parent} does not exist.")
    if args.output.is_dir():
        raise IsADirectoryError(f"{args.output} is a folder: name a file as --output.")
    if args.output.suffix.lower() not in (".npz", ""):
        raise ValueError(f"{args.output} would hold NumPy's npz format: end its name in .npz.")
    _check_absent(args.output)
    listing = find_images(args.images)
    classifier = load_classifier(args.model, args.net_type, args.n_gpu)
    classifier.drop_last_layer()
    with atomic_write(args.output) as file:  # opened first, so that no work is lost to a refusal
        paths, features = apply(classifier, listing, args.batch_size)
        names = np.array([str(path) for path in paths])
        np.savez(file, format_version=FORMAT_VERSION, paths=names, features=features)
        _check_absent(args.output)  # another command may have finished meanwhile
    print(f"Wrote features of shape {features.shape} to {printable(args.output)}")


def _check_absent(output: Path) -> None:
    if output.exists():
        raise FileExistsError(f"{output} exists: delete it, or choose another --output.")
