"""`memopt classify`."""

import argparse

import torch

from ..errors import BadInput
from ..resnet.extras import require
from ..terminal import printable
from .flags import add_model_and_images

configure = add_model_and_images


def run(args: argparse.Namespace) -> None:
    require("memopt classify", "torchvision", "rich")
    from .classifier import Classifier, find_images

    listing = find_images(args.images)
    classifier = Classifier(args.model, args.net_type, args.n_gpu)
    paths, scores = classifier.apply(listing, args.batch_size)
    if scores.ndim != 2:
        raise BadInput(f"The network returns shape {scores.shape}, not one row for each image.")
    best = torch.from_numpy(scores).softmax(1).topk(min(5, scores.shape[1]))
    names = dict(enumerate(classifier.classes))
    for path, chances, labels in zip(paths, best.values.tolist(), best.indices.tolist()):
        print(printable(path))
        for chance, label in zip(chances, labels):
            print(f"  {chance:7.2%}  {printable(names.get(label, f'class {label}'))}")
