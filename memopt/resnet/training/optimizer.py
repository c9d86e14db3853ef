"""Nesterov SGD, new or continued."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...errors import BadInput
from ..checkpoint import Checkpoint
from ..files import read_tensors
from ..options import Options


def make_optimizer(
    model: nn.Module, options: Options, resumed: Checkpoint | None
) -> torch.optim.SGD:
    """Only the momentum buffers are continued. The settings are always those of the options."""
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise BadInput("The network has no parameter that requires a gradient: nothing can train.")
    optimizer = torch.optim.SGD(
        model.parameters(),
        options.lr,
        options.momentum,
        weight_decay=options.weight_decay,
        nesterov=options.momentum > 0,
    )
    if resumed is not None:
        _load_momentum(optimizer, resumed.optimizer, "The checkpoint")
    elif options.optim_state is not None:
        record = read_tensors(Path(options.optim_state))
        _load_momentum(optimizer, _optimizer_state(record), str(options.optim_state))
    return optimizer


def _optimizer_state(record: dict[str, Any]) -> Any:
    match record:
        case {"optimizer": state} | {"optimizer_state_dict": state} | {"optimizer_states": [state]}:
            return state
    return record


def _load_momentum(optimizer: torch.optim.SGD, saved: Any, source: str) -> None:
    parameters = optimizer.param_groups[0]["params"]
    try:
        order = [index for group in saved["param_groups"] for index in group["params"]]
        buffers = {index: state["momentum_buffer"] for index, state in saved["state"].items()}
    except (KeyError, TypeError, AttributeError) as error:
        raise BadInput(f"{source} does not hold the state of an SGD optimizer.") from error
    if len(order) != len(parameters):
        raise BadInput(
            f"{source} has the state of {len(order)} parameters, "
            f"and the network has {len(parameters)}."
        )
    for index, parameter in zip(order, parameters):
        if (buffer := buffers.get(index)) is None:
            continue
        if buffer.shape != parameter.shape:
            raise BadInput(
                f"{source} has momentum of shape {tuple(buffer.shape)} for a parameter of shape "
                f"{tuple(parameter.shape)}."
            )
        optimizer.state[parameter]["momentum_buffer"] = torch.empty_like(parameter).copy_(buffer)
