"""`memopt classify`."""

import argparse

import torch

from memopt.resnet.commands.shared import add_model_and_images
from memopt.resnet.extras import require
from memopt.terminal import printable


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_and_images(parser)


def run(args: argparse.Namespace) -> None:
    require("memopt classify", "torchvision", "rich")
    from memopt.resnet.inference import apply, find_images, load_classifier

    listing = find_images(args.images)
    classifier = load_classifier(args.model, args.net_type, args.n_gpu)
    paths, scores = apply(classifier, listing, args.batch_size)
    if scores.ndim != 2:
        raise ValueError(f"The network returns shape {scores.shape}, not one row for each image.")
    best = torch.from_numpy(scores).softmax(1).topk(min(5, scores.shape[1]))
    for path, chances, labels in zip(paths, best.values.tolist(), best.indices.tolist()):
        print(printable(path))
        for chance, label in zip(chances, labels):
            print(f"  {chance:7.2%}  {printable(classifier.class_name(label))}")
