"""How a batch from a loader becomes the arguments of a model's call."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from ..compat.tensors import map_tensors, tensors_in

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_TARGETS = ("y", "target", "targets", "label", "labels")
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def is_batch(value: Any) -> bool:
    return not isinstance(value, DataLoader | Dataset | type) and bool(tensors_in(value))


def readings(model: nn.Module, batch: Any, kwargs: Mapping[str, Any]) -> list[Arguments]:
    """The calls that `forward`'s signature allows, likeliest first. There is at least one.

    A dict is tried as keywords, then whole, then as a tuple of its values. A tuple is tried
    without the labels that `forward` does not ask for, then with them, then whole.
    """
    batch, signature = _beside_weights(model, batch), _signature(model)
    whole: Arguments = (batch,), {}
    found = [whole]
    if isinstance(batch, Mapping):
        tensors = tuple(filter(tensors_in, batch.values()))
        found = [((), dict(batch)), *_named(signature, batch), whole, *_spread(signature, tensors)]
    elif isinstance(batch, tuple | list):
        fields = dict(zip(getattr(batch, "_fields", ()), batch))
        found = [*_named(signature, fields), *_spread(signature, tuple(batch)), whole]
    if list(signature.parameters)[:1] == ["batch"]:
        found.insert(0, whole)
    calls = [(args, {**named, **kwargs}) for args, named in found]
    allowed = {(*map(id, args), *named): (args, named) for args, named in _bound(signature, calls)}
    return list(allowed.values()) or calls[:1]


def _beside_weights(model: nn.Module, batch: Any) -> Any:
    """A loader's batch is on the host, wherever the model is."""
    weight = next(model.parameters(), None)
    if weight is None or weight.is_cpu or weight.is_meta:
        return batch

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(weight.device) if tensor.is_cpu else tensor

    return map_tensors(moved, batch, share=True)


def _signature(model: nn.Module) -> inspect.Signature:
    try:
        return inspect.signature(model.forward)
    except ValueError:  # a built-in function has none
        return inspect.signature(lambda *args, **kwargs: None)


def _named(signature: inspect.Signature, batch: Mapping[str, Any]) -> Iterator[Arguments]:
    if named := {key: value for key, value in batch.items() if key in signature.parameters}:
        bound = signature.bind_partial(**named)
        yield bound.args, bound.kwargs


def _spread(signature: inspect.Signature, values: tuple[Any, ...]) -> Iterator[Arguments]:
    count = 0
    for each in signature.parameters.values():
        asked_for = not count or each.default is each.empty or each.name in _TARGETS
        if not (asked_for and each.kind in _POSITIONAL):
            break
        count += 1
    yield values[: max(1, count)], {}
    yield values, {}


def _bound(signature: inspect.Signature, calls: list[Arguments]) -> Iterator[Arguments]:
    for args, kwargs in calls:
        with contextlib.suppress(TypeError):
            signature.bind(*args, **kwargs)
            yield args, kwargs
