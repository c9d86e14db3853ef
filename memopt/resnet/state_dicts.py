"""Finding a network's state dict in what training scripts save around it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from ..errors import BadInput
from .files import unsafe
from .salvage import Foreign

_USUAL_KEYS = ("state_dict", "model", "model_state_dict", "net", "model_state", "module", "state")
_DEEPEST = 4
# What a training module holds beside its network, and that has no part in the network's output.
_BYSTANDER = re.compile(r"(^|_)(criterion|loss|metrics?|acc|accuracy|ema|n_averaged)(_|$)")


def find_state(record: dict[str, Any], path: Path) -> dict[str, Any]:
    """The record itself, what it has under a usual key, or else its only dict of tensors."""
    for _ in range(_DEEPEST):
        keys = [key for key in _USUAL_KEYS if _holds_tensors(record.get(key))][:1]
        keys = keys or [key for key, value in record.items() if _is_state(value)]
        if not keys or (keys[0] not in _USUAL_KEYS and _is_state(record)):
            break
        if len(keys) > 1:
            raise BadInput(
                f"{path} holds several sets of weights ({', '.join(map(str, keys))}): "
                "save the one you want on its own."
            )
        record = record[keys[0]]
    if not any(isinstance(value, Tensor) for value in record.values()):
        if origin := foreign_origin([*map(record.get, _USUAL_KEYS), record]):
            raise unsafe(path, origin)
        raise BadInput(f"{path} holds no model weights.")
    return {str(key): value for key, value in record.items()}


def _within(value: object, kinds: Any, depth: int = _DEEPEST) -> Iterator[object]:
    """`value` and what lies in its containers of these kinds. A file may nest them without end."""
    yield value
    if depth and isinstance(value, kinds):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _within(item, kinds, depth - 1)


def _holds_tensors(value: object) -> bool:
    return isinstance(value, dict) and any(isinstance(x, Tensor) for x in _within(value, dict))


def _is_state(value: object) -> bool:
    return isinstance(value, dict) and any(
        isinstance(item, Tensor) and str(name).endswith("weight") for name, item in value.items()
    )


def foreign_origin(value: object) -> str | None:
    """The type of the first object in `value` that was not loaded, if there is one."""
    found = (x for x in _within(value, dict | list | tuple) if isinstance(x, Foreign))
    return next((x.origin for x in found), None)


def unwrappings(state: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """`state`, then what is left as each wrapper comes off: DDP, torch.compile, Lightning's.

    A wrapper with other layers beside the network stays on, since they change its output.
    """
    yield state
    state = {re.sub(r"^(module\.)+|\b_orig_mod\.", "", key): value for key, value in state.items()}
    while state:
        yield state
        names = {key.partition(".")[0] for key in state}
        if len(names) > 1:
            names = {name for name in names if not _BYSTANDER.search(name)}
        if len(names) != 1:
            return
        prefix = f"{names.pop()}."
        state = {key[len(prefix) :]: item for key, item in state.items() if key.startswith(prefix)}
