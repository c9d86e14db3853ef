"""`optimize`'s arguments, checked, and turned into subjects to plan and to run."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from .. import api
from ..compat.fake import NEEDS_DATA, FakeTensorMode, quiet
from ..compat.tensors import tensor_leaves
from ..driver import examples
from ..driver.rehearsal import untouched
from ..errors import BadInput
from ..sizes import format_bytes
from . import meter, subject
from .subject import Subject

MODEL_ERRORS = (RuntimeError, TypeError, ValueError, LookupError, AttributeError, AssertionError)


class NeedsData(Exception):
    """The model looks at the values of tensors, so it cannot run on fake ones."""


class Request:
    def __init__(self, model: nn.Module, input_size: Any, **keywords: Any) -> None:
        """`keywords` are those of `optimize`, and have its defaults."""
        self.model = api.unwrapped(model)
        if isinstance(self.model, torch.jit.ScriptModule):
            raise TypeError("model is TorchScript, which memopt cannot trace. Give its nn.Module")
        self.options = (api.optimize.__kwdefaults__ or {}) | keywords
        inputs, kwargs = self.options.pop("example_inputs"), self.options.pop("example_kwargs")
        self.input_size, self.inputs, self.kwargs = input_size, inputs, kwargs
        self.runs_when_fake = False  # once it is known to, a failure there is memopt's own
        self.device = subject.device_of(self.model, (inputs, kwargs))
        self.shared: set[int] = set()  # parameters that real subjects need no copy of
        self.on_meta = any(parameter.is_meta for parameter in self.model.parameters())
        if input_size is None and inputs is None and kwargs is None:
            raise BadInput(
                "Give input_size, such as (32, 3, 224, 224), or example_inputs or example_kwargs"
            )
        api.optimize(self.subject(fake=True).model, **self.options)  # for its checks

    def subject(self, fake: bool, resize: Callable[[Any], Any] | None = None) -> Subject:
        """A new one, not optimized. `resize` changes its arguments, while they are still fake."""
        fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        to_fake = subject.faking(fake_mode)
        model = api.restore(subject.twin_of(self.model, to_fake))
        given = self.inputs, self.kwargs
        inputs, kwargs = faked = subject.converted(given, to_fake)
        with fake_mode:
            example = examples.example_for(model, self.input_size, inputs, kwargs, examples.blank)
            assert example is not None
            args, kwargs = example.args, example.kwargs
            if resize is not None:
                args, kwargs = resize((args, kwargs))
        if not fake:
            self._check_room(subject.storage_bytes(tensor_leaves((args, kwargs))))
            copy = subject.copying(self.model, self.shared)
            model = api.restore(subject.twin_of(self.model, copy))
            originals = dict(zip(map(id, tensor_leaves(faked)), tensor_leaves(given)))
            args, kwargs = subject.converted(
                (args, kwargs), lambda each: _filled(each, originals.get(id(each)))
            )
        mode = self.options["mode"]
        if mode is not None and model.training != (mode == "training"):
            model.train(mode == "training")
        training = torch.is_grad_enabled() if mode is None else mode == "training"
        return Subject(model, args, kwargs, self.device, training, fake_mode if fake else None)

    def _check_room(self, input_bytes: int) -> None:
        if input_bytes > meter.room(self.device):
            raise torch.OutOfMemoryError(
                f"The inputs take {format_bytes(input_bytes)}, more than this process has left"
            )

    @contextlib.contextmanager
    def leaving_the_model(self) -> Iterator[None]:
        trains = self.options["mode"] == "training"
        with (
            torch.inference_mode(False) if trains else contextlib.nullcontext(),
            untouched(self.model),
            subject.gradients_kept(self.model),
            quiet(),
        ):
            yield

    @contextlib.contextmanager
    def running(self, each: Subject) -> Iterator[None]:
        """Tell a model that needs real values from one that cannot take this input."""
        try:
            yield
        except MODEL_ERRORS as error:
            if meter.is_out_of_memory(error):
                raise
            text = repr(error) if isinstance(error, KeyError) else str(error)
            cause = text.strip().partition("\n")[0].rstrip(".")
            if each.fake_mode is not None and _for_want_of_data(error):
                if not self.on_meta:
                    raise NeedsData(cause) from error
                raise BadInput(
                    f"The model depends on the values of its tensors ({cause}), so it cannot be "
                    "planned on the meta device. Give it real weights"
                ) from error
            if each.fake_mode is not None and self.runs_when_fake:
                raise
            raise BadInput(
                f"The model fails on {describe(each)}: {cause}. Give the shape of a batch that it "
                "accepts, or for tokens, masks and keywords give example_inputs and example_kwargs"
            ) from error


def _for_want_of_data(error: Exception) -> bool:
    words = str(error).lower()
    return isinstance(error, NEEDS_DATA) or any(
        sign in words for sign in ("fake", "meta tensor", "tensor subclass", "data pointer")
    )


def _filled(fake: torch.Tensor, original: torch.Tensor | None) -> torch.Tensor:
    if original is not None:
        return original.detach().clone()
    tensor = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device)
    return tensor.normal_() if tensor.is_floating_point() else tensor.zero_()


def describe(each: Subject) -> str:
    shown = (
        f"{'x'.join(map(str, t.shape)) or 'scalar'} {str(t.dtype).removeprefix('torch.')}"
        for t in each.inputs
    )
    return ", ".join(shown) or "no tensors"
