"""`build` and `setup`, and how the memory options reach `memopt.optimize`."""

from dataclasses import replace

from torch import Tensor, nn

from .. import api as core
from .blocks import PreactBlock
from .checkpoint import read_start
from .criterion import make_criterion
from .loading import load_network
from .models import Architecture, ResNet
from .options import NET_TYPES, Options, check_choice, inherit_memory
from .placement import place, set_cudnn_mode


def build(
    net_type: str = "resnet",
    dataset: str = "imagenet",
    depth: int | None = None,
    *,
    shortcut_type: str | None = None,
    n_classes: int | None = None,
) -> nn.Module:
    """A freshly initialised network on the CPU. What is left as None follows the dataset."""
    check_choice("net_type", net_type, NET_TYPES)
    shape = Options(net_type=net_type, dataset=dataset, depth=depth, n_classes=n_classes)
    return ResNet(Architecture.from_options(replace(shape, shortcut_type=shortcut_type or None)))


def setup(options: Options) -> tuple[nn.Module, nn.Module]:
    """The network and its criterion, on the GPU if there is one.

    The weights come from `options.resume`, else from `options.retrain`, else are new. The memory
    options apply last, so they hold wherever the weights came from.
    """
    if not isinstance(options, Options):
        raise TypeError(f"options must be a memopt.resnet.Options; got {type(options).__name__}")
    start = read_start(options)
    if options.resume is not None and start is not None and start.checkpoint is not None:
        options = inherit_memory(options, start.checkpoint.options)
        if options.ignore_label == Options.ignore_label:
            options = replace(options, ignore_label=start.checkpoint.options["ignore_label"])
    model, architecture = load_network(options, start, allow_nan=True)
    set_cudnn_mode(options.cudnn)
    place(model, options)
    if saves_memory(options):
        optimize(model, options)
    return model, make_criterion(architecture.dense, options.ignore_label)


def saves_memory(options: Options) -> bool:
    return bool(options.share_grad_input or options.optnet) or options.budget is not None


def optimize(model: nn.Module, options: Options, example: Tensor | None = None) -> None:
    """Given an `example` batch, plan now, so that an impossible budget is an error."""
    if options.share_grad_input:
        _mark_forks(model)
    sharing = "module_type" if options.share_grad_input else "packed"
    core.optimize(model, example_inputs=example, budget=options.budget, sharing=sharing)


def _mark_forks(model: nn.Module) -> None:
    """Give own keys to the batch norms on the trunk, which outlive those inside the blocks."""
    for module in model.modules():
        if isinstance(module, PreactBlock) and module.preact == "both":
            core.share_key(module.bn1, "preact")
        elif isinstance(module, ResNet) and module.final_bn is not None:
            core.share_key(module.final_bn, "last")
