"""The model's input within a labelled sample, and the tensor to keep within its output."""

import inspect
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from .gpu import GPU
from .readers import as_tensor, is_record

Output = str | int | Callable[[Any], torch.Tensor] | None
_LABELS = ("y", "target", "targets", "label", "labels", "label_ids")


class Inputs:
    """Several inputs of one shape, such as tokens and their mask, travel stacked in one array."""

    def __init__(self, model: nn.Module) -> None:
        self.model = inner = model
        while isinstance(inner, GPU):
            inner = inner.module
        try:
            self._parameters = list(inspect.signature(inner.forward).parameters)
        except ValueError:  # a traced module has no signature
            self._parameters = []
        self._keys: list[str] | None = None  # chosen from the first dict

    def pick(self, item: Any, batch: bool, certain: bool) -> Any:
        """The input in a sample or a `batch`. Unless that is `certain`, a sample may be a batch.

        What is ambiguous is returned whole, for `as_tensor` to refuse.
        """
        if isinstance(item, Mapping):
            return self._from_dict(item, batch, certain)
        if not is_record(item) or len(item) > 2:
            return item
        if len(item) == 2:
            first, second = map(_shape, item)
            numbered = not first and second  # as `enumerate` gives
            masked = first == second and any("mask" in name for name in self._parameters)
            if numbered or masked or (not certain and _could_be_batches(first, second)):
                return item
        return item[0]

    def _from_dict(self, item: Mapping[str, Any], batch: bool, certain: bool) -> Any:
        if self._keys is None:
            self._keys = self._choose(item)
            labels = (_shape(item[key]) for key in _LABELS if key in item)
            first = _shape(item[self._keys[0]]) if self._keys else ()
            if not certain and any(_could_be_batches(first, each) for each in labels):
                self._keys = []
        if len(self._keys) < 2:
            return item[self._keys[0]] if self._keys else item
        parts = [as_tensor(item[key]) for key in self._keys]
        if len({(part.shape, part.is_floating_point()) for part in parts}) > 1:
            raise TypeError(
                f"The model's inputs {', '.join(self._keys)} differ in shape or kind, and extract "
                "can only pass several that are alike. Leave out those that it does not need."
            )
        return torch.stack(parts, dim=int(batch))

    def _choose(self, item: Mapping[str, Any]) -> list[str]:
        """The keys that `forward` names, or else the only one that can be an input."""
        keys = [key for key in item if key not in _LABELS]
        if named := [name for name in self._parameters if name in keys]:
            return named
        arrays = keys if len(keys) == 1 else [key for key in keys if len(_shape(item[key])) > 1]
        return arrays if len(arrays) == 1 else []

    def call(self, batch: torch.Tensor) -> Any:
        keys = self._keys or []
        if len(keys) > 1:
            return self.model(**dict(zip(keys, batch.transpose(0, 1).contiguous())))
        if keys and keys[0] in self._parameters[1:]:
            return self.model(**{keys[0]: batch})
        return self.model(batch)


def _shape(value: Any) -> tuple[int, ...]:
    try:
        return tuple(np.shape(value))
    except (ValueError, TypeError):  # a ragged label, such as a list of boxes
        return ()


def _could_be_batches(inputs: tuple[int, ...], labels: tuple[int, ...]) -> bool:
    return bool(labels) and inputs[:1] == labels[:1]


def check_output(output: Any) -> None:
    if not (output is None or isinstance(output, str | int) or callable(output)):
        raise TypeError(
            f"output must be a name, an index or a function, not {reprlib.repr(output)}."
        )


def kept(result: Any, output: Output) -> torch.Tensor:
    """The tensor that `output` asks for, or by default the model's main one."""
    if callable(output):
        if not isinstance(chosen := output(result), torch.Tensor):
            raise TypeError(f"output must return one tensor, not a {type(chosen).__name__}.")
        return chosen
    if output is None and isinstance(result, torch.Tensor):
        return result
    parts = _parts(result)
    tensors = [name for name, value in parts.items() if isinstance(value, torch.Tensor)]
    name: Any = output
    if output is None and tensors and (len(tensors) == 1 or hasattr(result, "to_tuple")):
        name = "logits" if "logits" in tensors else tensors[0]  # Hugging Face's main one is first
    elif isinstance(output, int) and -len(parts) <= output < len(parts):
        name = list(parts)[output]
    if name in tensors:
        return parts[name]
    choices = f"one of {', '.join(map(repr, tensors[:8]))}, or " if tensors else ""
    problem = "not one tensor" if output is None else f"with no part {output!r} that is a tensor"
    raise TypeError(
        f"The model returns a {type(result).__name__}, {problem}. "
        f"Give as output= {choices}a function that picks what to keep."
    )


def _parts(result: Any) -> dict[Any, Any]:
    if isinstance(result, tuple | list):
        return dict(zip(getattr(result, "_fields", range(len(result))), result))
    return dict(result if isinstance(result, Mapping) else getattr(result, "__dict__", {}))
