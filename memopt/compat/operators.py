"""ATen operators and their schemas."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _python_dispatch

Operator = torch._ops.OpOverload
_UNDECLARED_VIEWS = (  # their schemas do not say that the results share the argument's memory
    torch.ops.aten._unsafe_view.default,
    torch.ops.aten.unsafe_split.Tensor,
    torch.ops.aten.unsafe_split_with_sizes.default,
)
TorchDispatchMode = _python_dispatch.TorchDispatchMode


def is_view(op: Any) -> bool:
    return isinstance(op, Operator) and (op.is_view or op in _UNDECLARED_VIEWS)


def direct(function: Any) -> Any:
    """An operator without its Python wrapper; anything else as it is."""
    return function._op if isinstance(function, Operator) else function


def is_custom_operator(target: Any) -> bool:
    packet = getattr(target, "overloadpacket", target)
    is_operator = isinstance(packet, torch._ops.OpOverloadPacket)
    return is_operator and not packet._qualified_op_name.startswith("aten::")


def mutates(op: Any) -> bool:
    return op._schema.is_mutable


def updates_statistics(op: Any, args: Sequence[Any], kwargs: Any) -> bool:
    """Whether the call writes to running statistics, which such operators' schemas do not say."""
    reads_only = any(part in op.__name__ for part in ("backward", "functional", "_no_"))
    training = argument(op, args, kwargs, "training") is not False
    return not reads_only and training and argument(op, args, kwargs, "running_mean") is not None


def argument(op: Any, args: Sequence[Any], kwargs: Any, name: str) -> Any:
    """The value of a named argument in a call, or None if the operator has none of that name."""
    for position, formal in enumerate(op._schema.arguments):
        if formal.name == name:
            return (
                args[position] if position < len(args) else kwargs.get(name, formal.default_value)
            )
    return None


def with_argument(op: Any, args: Sequence[Any], name: str, value: Any) -> list[Any]:
    """Positional arguments, with the named one replaced."""
    return [value if formal.name == name else a for formal, a in zip(op._schema.arguments, args)]


def runs_on_onednn(image: torch.Tensor, weight: torch.Tensor, settings: Sequence[Any]) -> bool:
    select: Any = torch._C._select_conv_backend  # type: ignore[attr-defined]
    return select(image, weight, None, *settings).name.startswith("Mkldnn")
