"""`optimize`'s arguments, checked, and turned into subjects to plan and to run."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from .. import api
from ..compat.fake import NEEDS_DATA, FakeTensorMode, quiet
from ..compat.tensors import tensor_leaves, tensors_in
from ..driver import examples
from ..driver.rehearsal import untouched
from ..errors import BadInput
from ..sizes import format_bytes
from . import meter
from .subject import Subject, converted, keeps_data_aside, storage_bytes, twin_of

Resize = Callable[[Any], Any]  # changes a call's arguments, while they are still fake
_MODEL_ERRORS = (RuntimeError, TypeError, ValueError, LookupError, AttributeError, AssertionError)


class NeedsData(Exception):
    """The model reads the values of tensors, or has quantised weights, so fake ones will not do."""


class Request:
    def __init__(self, model: nn.Module, input_size: Any, **keywords: Any) -> None:
        """`keywords` are those of `optimize`, and have its defaults."""
        self.model = api.unwrapped(model)
        if isinstance(self.model, torch.jit.ScriptModule):
            raise TypeError("model is TorchScript, which memopt cannot trace. Give its nn.Module")
        self.options = (api.optimize.__kwdefaults__ or {}) | keywords
        if any([self.options.pop("memory"), self.options.pop("device")]):
            raise BadInput("A report is of one step, where the model is: give no memory or device")
        inputs, kwargs = self.options.pop("example_inputs"), self.options.pop("example_kwargs")
        self.input_size, self.inputs, self.kwargs = input_size, inputs, kwargs
        tensors = [*self.model.parameters(), *self.model.buffers(), *tensors_in((inputs, kwargs))]
        self.device = _placed(tensors[0].device) if tensors else torch.device("cpu")
        self.shared: set[int] = set()  # ids of parameters that real subjects need no copy of
        self.on_meta = any(parameter.is_meta for parameter in self.model.parameters())
        if input_size is None and inputs is None and kwargs is None:
            raise BadInput(
                "Give input_size, such as (32, 3, 224, 224), or example_inputs or example_kwargs"
            )
        api.optimize(self.subject(fake=True).model, **self.options)  # for its checks

    def subject(self, fake: bool, resize: Resize | None = None) -> Subject:
        """A new one, not optimized."""
        fake_mode = FakeTensorMode(allow_non_fake_inputs=True)

        def to_fake(tensor: torch.Tensor) -> torch.Tensor:
            device = _placed(tensor.device)
            with fake_mode:
                return examples.blank(tensor, device)

        model = api.restore(twin_of(self.model, to_fake))
        given = self.inputs, self.kwargs
        inputs, kwargs = faked = converted(given, to_fake)
        with fake_mode:
            example = examples.example_for(model, self.input_size, inputs, kwargs, examples.blank)
            assert example is not None
            args, kwargs = example.args, example.kwargs
            if resize is not None:
                args, kwargs = resize((args, kwargs))
        if not fake:
            if (nbytes := storage_bytes(tensor_leaves((args, kwargs)))) > meter.room(self.device):
                raise torch.OutOfMemoryError(
                    f"The inputs take {format_bytes(nbytes)}, more than this process has left"
                )
            model = api.restore(twin_of(self.model, self._copy_unless_shared))
            originals = dict(zip(map(id, tensor_leaves(faked)), tensor_leaves(given)))
            args, kwargs = converted((args, kwargs), lambda t: _filled(t, originals.get(id(t))))
        mode = self.options["mode"]
        if mode is not None and model.training != (mode == "training"):
            model.train(mode == "training")
        training = torch.is_grad_enabled() if mode is None else mode == "training"
        return Subject(model, args, kwargs, self.device, training, fake_mode if fake else None)

    def _copy_unless_shared(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach() if id(tensor) in self.shared else tensor.detach().clone()

    @contextlib.contextmanager
    def leaving_the_model(self) -> Iterator[None]:
        # The gradients are put aside, since a closure in a twin may reach the original's weights.
        gradients = [(parameter, parameter.grad) for parameter in self.model.parameters()]
        trains = self.options["mode"] == "training"
        outside_inference = torch.inference_mode(False) if trains else contextlib.nullcontext()
        with outside_inference, untouched(self.model), quiet():
            self.model.zero_grad(set_to_none=True)
            try:
                yield
            finally:
                for parameter, gradient in gradients:
                    parameter.grad = gradient

    @contextlib.contextmanager
    def running(self, fake: bool, resize: Resize | None = None) -> Iterator[Subject]:
        """Give a subject, and tell from a bug a model that needs values or refuses this input."""
        if fake and any(map(keeps_data_aside, self.model.parameters())):
            raise NeedsData
        subject = self.subject(fake, resize)
        try:
            yield subject
        except _MODEL_ERRORS as error:
            if meter.is_out_of_memory(error):
                raise
            if fake and _for_want_of_data(error):
                if not self.on_meta:
                    raise NeedsData from error
                raise BadInput(
                    f"The model depends on the values of its tensors ({_cause(error)}), so it "
                    "cannot be planned on the meta device. Give it real weights"
                ) from error
            if (own := self._error_without_memopt(fake, resize)) is None:
                raise
            raise BadInput(
                f"The model fails on {describe(subject)}: {_cause(own)}. Give the shape of a batch "
                "that it accepts, or for tokens, masks and keywords give example_inputs and "
                "example_kwargs"
            ) from own

    def _error_without_memopt(self, fake: bool, resize: Resize | None) -> Exception | None:
        try:
            with (subject := self.subject(fake, resize)).faking():
                subject.step()
        except _MODEL_ERRORS as error:
            if not (meter.is_out_of_memory(error) or (fake and _for_want_of_data(error))):
                return error
        return None


def _placed(device: torch.device) -> torch.device:
    """A model on the meta device is planned for the GPU, if there is one."""
    if device.type != "meta":
        return device
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def _cause(error: Exception) -> str:
    text = repr(error) if isinstance(error, KeyError) else str(error)
    return text.strip().partition("\n")[0].rstrip(".")


def _for_want_of_data(error: Exception) -> bool:
    words = str(error).lower()
    return isinstance(error, NEEDS_DATA) or any(
        sign in words for sign in ("fake", "meta tensor", "tensor subclass", "data pointer")
    )


def _filled(fake: torch.Tensor, original: torch.Tensor | None) -> torch.Tensor:
    if original is not None:
        return original.detach().clone()
    tensor = examples.blank(fake, fake.device)
    return tensor.normal_() if tensor.is_floating_point() else tensor.zero_()


def describe(each: Subject) -> str:
    shown = (
        f"{'x'.join(map(str, t.shape)) or 'scalar'} {str(t.dtype).removeprefix('torch.')}"
        for t in each.inputs
    )
    return ", ".join(shown) or "no tensors"
