"""`memopt classify`."""

import argparse
import json

import torch

from ..errors import BadInput
from ..resnet.extras import require
from ..terminal import printable
from .flags import add_model_and_images

FORMAT_VERSION = 1


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_and_images(parser)
    parser.add_argument(
        "--top-k", type=int, default=5, metavar="K", help="classes for each image (default: 5)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object, for programs")


def run(args: argparse.Namespace) -> None:
    require("memopt classify", "torchvision", "rich")
    from .classifier import Classifier, find_images

    if args.top_k < 1:
        raise BadInput(f"--top-k must be at least 1, not {args.top_k}.")
    listing = find_images(args.images)
    classifier = Classifier(args.model, args.net_type, args.n_gpu)
    paths, scores = classifier.apply(listing, args.batch_size)
    if scores.ndim != 2:
        raise BadInput(f"The network returns shape {scores.shape}, not one row for each image.")
    best = torch.from_numpy(scores).softmax(1).topk(min(args.top_k, scores.shape[1]))
    names = dict(enumerate(classifier.classes))
    guesses = [list(zip(*each)) for each in zip(best.indices.tolist(), best.values.tolist())]
    if args.json:
        images = [
            {
                "path": str(path),
                "classes": [{"label": n, "name": names.get(n), "probability": p} for n, p in own],
            }
            for path, own in zip(paths, guesses)
        ]
        skipped = sorted(map(str, set(listing.images).difference(paths)))
        print(json.dumps({"format_version": FORMAT_VERSION, "images": images, "skipped": skipped}))
        return
    for path, own in zip(paths, guesses):
        print(printable(path))
        for label, chance in own:
            print(f"  {chance:7.2%}  {printable(names.get(label, f'class {label}'))}")
