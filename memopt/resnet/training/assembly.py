"""Fits the network and the data to each other."""

from dataclasses import replace

from memopt.resnet.architecture import Architecture
from memopt.resnet.checkpoint import Weights
from memopt.resnet.criterion import make_criterion
from memopt.resnet.data.batches import Shard
from memopt.resnet.data.datasets import Data, load_data
from memopt.resnet.data.feed import Feed
from memopt.resnet.machine import place, set_cudnn_mode
from memopt.resnet.network import assemble, choose_architecture
from memopt.resnet.options import Options
from memopt.resnet.preprocess import Preprocess, default_preprocess
from memopt.resnet.training.trainer import Trainer
from memopt.resnet.training.world import World


def make_trainer(options: Options, start: Weights | None, world: World) -> Trainer:
    if options.batch_size % world.size:
        raise ValueError(
            f"A batch of {options.batch_size} cannot be split evenly among {world.size} processes."
        )
    keeps_classifier = start is not None and (
        options.resume is not None or not options.reset_classifier
    )
    known = start.checkpoint.classes if keeps_classifier and start and start.checkpoint else None
    preprocess = _choose_preprocess(options, choose_architecture(options, start), start)
    data = load_data(options, known, preprocess.size)
    if known is not None and start is not None:
        _check_same_classes(start, known, data)
    if options.n_classes is not None and options.n_classes < len(data.classes):
        raise ValueError(
            f"--n-classes is {options.n_classes}, but the data has {len(data.classes)} classes."
        )

    if known is None and options.n_classes is None:
        options = replace(options, n_classes=len(data.classes))
    model, architecture = assemble(options, start)
    set_cudnn_mode(options.cudnn)
    placement = place(model, options)
    criterion = make_criterion(architecture.dense, options.ignore_label)
    feed = Feed(
        data,
        options,
        preprocess,
        Shard(world.rank, world.size, options.batch_size // world.size),
        ignore_index=criterion.ignore_index,
        pin=placement.device.type == "cuda",
    )
    return Trainer(model, architecture, criterion, preprocess, placement, feed, world)


def _check_same_classes(start: Weights, known: list[str], data: Data) -> None:
    if known == data.classes:
        return
    odd = sorted(set(known) ^ set(data.classes))
    detail = f"only one has {odd[0]!r}" if odd else "the order differs"
    raise ValueError(
        f"The data's classes are not those of {start.path} ({detail}): "
        "fine-tune with --retrain and --reset-classifier."
    )


def _choose_preprocess(
    options: Options, architecture: Architecture, start: Weights | None
) -> Preprocess:
    preprocess = default_preprocess(options.dataset, architecture.family)
    if start is not None and (saved := start.checkpoint) is not None:
        if saved.options.get("dataset") == options.dataset:
            preprocess = saved.preprocess
        else:
            preprocess = replace(preprocess, mean=saved.preprocess.mean, std=saved.preprocess.std)
    return replace(preprocess, size=options.image_size or preprocess.size)
