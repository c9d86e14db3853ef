"""`setup`: from options to a network that is ready to train."""

from dataclasses import replace

from torch import Tensor, nn

import memopt
from memopt.resnet.blocks import PreactBlock
from memopt.resnet.criterion import make_criterion
from memopt.resnet.machine import place, set_cudnn_mode
from memopt.resnet.models import ResNet
from memopt.resnet.network import assemble, read_start
from memopt.resnet.options import Options, inherit_memory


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
    model, architecture = assemble(options, start)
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
    memopt.optimize(
        model,
        example_inputs=None if example is None else (example,),
        budget=options.budget,
        sharing="module_type" if options.share_grad_input else "packed",
    )


def _mark_forks(model: nn.Module) -> None:
    """These batch norms sit on the trunk, and outlive those inside the blocks."""
    for module in model.modules():
        if isinstance(module, PreactBlock) and module.preact == "both":
            memopt.share_key(module.bn1, "preact")
        elif isinstance(module, ResNet) and module.final_bn is not None:
            memopt.share_key(module.final_bn, "last")
