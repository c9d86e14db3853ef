"""`optimize`'s arguments, checked, and turned into subjects to plan and to run."""

import contextlib
import functools
import inspect
import reprlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from .. import api
from ..compat.fake import NEEDS_DATA, FakeTensorMode, quiet
from ..compat.prediction import is_bookkeeping
from ..compat.tensors import is_plain, tensor_leaves, tensors_in
from ..driver import batches, examples
from ..driver.options import Options
from ..driver.rehearsal import untouched
from ..errors import BadInput, setting, worded
from ..sizes import format_bytes
from . import meter
from .subject import Subject, converted, keeps_data_aside, storage_bytes, twin_of
from .target import Target

Resize = Callable[[Any], Any]  # changes a call's arguments
_MODEL_ERRORS = (RuntimeError, TypeError, ValueError, LookupError, AttributeError, AssertionError)
_META = torch.device("meta")
_T = TypeVar("_T")


class NeedsData(Exception):
    """The model reads the values of tensors, or has quantised weights, so fake ones will not do."""


class Refused(BadInput):
    """The model fails on its input."""


class Request:
    def __init__(
        self,
        model: nn.Module,
        input_size: Any,
        *,
        card: str | None = None,
        accumulate: int = 1,
        whole_job: bool = False,
        **keywords: Any,
    ) -> None:
        """`keywords` are those of `optimize`, and have its defaults.

        For a `whole_job`, as with `memory` or a card, a language model's shape gets labels too.
        """
        self.model = api.unwrapped(model)
        if isinstance(self.model, torch.jit.ScriptModule):
            raise TypeError("model is TorchScript, which memopt cannot trace. Give its nn.Module")
        if type(accumulate) is not int or accumulate < 1:
            raise BadInput(
                f"{setting('accumulate')} is a count of micro-batches, such as 4; "
                f"got {reprlib.repr(accumulate)}"
            )
        self.options = (api.optimize.__kwdefaults__ or {}) | keywords
        self.memory, device = self.options.pop("memory"), self.options.pop("device")
        Options(self.options["budget"], memory=self.memory)  # for its checks
        inputs, kwargs = self.options.pop("example_inputs"), self.options.pop("example_kwargs")
        if input_size is None and inputs is None and kwargs is None:
            raise BadInput(
                "Give input_size, such as (32, 3, 224, 224), or example_inputs or example_kwargs"
            )
        weights = [*self.model.parameters(), *self.model.buffers()]
        if any(map(nn.parameter.is_lazy, weights)):
            raise BadInput(
                "The model has lazy parameters, whose sizes are unknown. Call it once first"
            )
        tensors = weights or tensors_in((input_size, inputs, kwargs))
        self.home = tensors[0].device if tensors else torch.device("cpu")
        self.target = Target.of(self.home, device, card, self.memory is not None)
        self.device, self.card = self.target.device, card
        self.accumulate, self.input_size = accumulate, input_size
        self.shared: set[int] = set()  # ids of parameters that real subjects need no copy of
        self.likes: list[tuple[int, int]] = []  # as `Likeness` found them, in an eager call
        self.on_meta = any(parameter.is_meta for parameter in self.model.parameters())
        self.whole_job = whole_job or card is not None or self.memory is not None
        self._readings = list(examples.examples_for(self.model, input_size, inputs, kwargs, _blank))
        self.labelled = False
        if self.whole_job and input_size is not None and not batches.is_batch(input_size):
            self._add_labels()
        api.optimize(nn.Identity().train(self.model.training), **self.options)  # for its checks

    def _add_labels(self) -> None:
        """Without them a language model computes no loss, which is much of its memory."""
        args, kwargs, *_ = self._readings[0]
        head = getattr(self.model, "get_output_embeddings", lambda: None)
        if len(args) != 1 or args[0].dtype is not torch.long or "labels" in kwargs:
            return
        if self.trains and "labels" in inspect.signature(self.model.forward).parameters and head():
            kwargs["labels"], self.labelled = args[0], True

    @property
    def trains(self) -> bool:
        mode = self.options["mode"]
        return torch.is_grad_enabled() if mode is None else mode == "training"

    @property
    def cublas_bytes(self) -> int:
        return self.target.cublas_bytes * (1 + self.trains)

    @property
    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """As they were given. Those that were given as shapes are on the meta device."""
        return self._readings[0].args, self._readings[0].kwargs

    def subject(self, fake: bool, resize: Resize | None = None) -> Subject:
        """A new one, not optimized."""
        fake_mode = FakeTensorMode(allow_non_fake_inputs=True) if fake else None
        convert = functools.partial(self._faked, fake_mode) if fake else self._copy_unless_shared
        model, mode = api.restore(twin_of(self.model, convert)), self.options["mode"]
        if mode is not None and model.training != (mode == "training"):
            model.train(mode == "training")
        return self.called(Subject(model, (), {}, self.device, self.trains, fake_mode), resize)

    def called(self, subject: Subject, resize: Resize | None = None) -> Subject:
        """The same subject, with new inputs."""
        given = self.arguments if resize is None else resize(self.arguments)
        mode = subject.fake_mode
        if not mode and (nbytes := storage_bytes(tensor_leaves(given))) > meter.room(self.device):
            raise torch.OutOfMemoryError(
                f"The inputs take {format_bytes(nbytes)}, more than this process has left"
            )

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            if mode is None or (is_plain(tensor) and is_bookkeeping(tensor)):
                return _filled(tensor, self._placed(tensor))
            return self._faked(mode, tensor)

        subject.args, subject.kwargs = converted(given, convert)
        return subject

    def _placed(self, tensor: torch.Tensor) -> torch.device:
        """All goes to the target, unless the model is there and has left this tensor elsewhere."""
        return self.device if tensor.is_meta or self.home != self.device else tensor.device

    def _faked(self, mode: Any, tensor: torch.Tensor) -> torch.Tensor:
        device = self._placed(tensor)
        with mode:
            return examples.blank(tensor, device)

    def _copy_unless_shared(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to(self._placed(tensor), copy=id(tensor) not in self.shared)

    @contextlib.contextmanager
    def leaving_the_model(self) -> Iterator[None]:
        # The gradients are put aside, since a closure in a twin may reach the original's weights.
        gradients = [(parameter, parameter.grad) for parameter in self.model.parameters()]
        trains = self.options["mode"] == "training"
        outside_inference = torch.inference_mode(False) if trains else contextlib.nullcontext()
        with outside_inference, untouched(self.model), quiet(), self.target.standing_in():
            self.model.zero_grad(set_to_none=True)
            try:
                yield
            finally:
                for parameter, gradient in gradients:
                    parameter.grad = gradient

    def run(self, work: Callable[[Subject], _T], fake: bool, resize: Resize | None = None) -> _T:
        """Do it to a new subject. The first reading of the input that the model takes is kept."""
        if fake and any(map(keeps_data_aside, self.model.parameters())):
            raise NeedsData
        readings, refusal = self._readings, None
        for self._readings in ([each] for each in readings):
            subject = self.subject(fake, resize)
            try:
                with self.blaming(subject, resize):
                    return work(subject)
            except Refused as error:
                refusal = refusal or error
        self._readings = readings
        assert refusal is not None
        raise refusal

    @contextlib.contextmanager
    def blaming(self, subject: Subject, resize: Resize | None) -> Iterator[None]:
        """Tell from a bug a model that needs values, or that refuses this input."""
        fake = subject.fake_mode is not None
        try:
            yield
        except _MODEL_ERRORS as error:
            if meter.is_out_of_memory(error):
                raise
            if fake and _for_want_of_data(error):
                if not self.on_meta:
                    raise NeedsData from error
                advice = "Give it real weights", "Build it in a package.module:factory of your own"
                raise BadInput(
                    f"The model depends on the values of its tensors ({_cause(error)}), so it "
                    f"cannot be planned without weights, as on the meta device. {worded(*advice)}"
                ) from error
            if (own := self._error_without_memopt(fake, resize)) is None:
                raise
            advice = (
                "Give the shape of a batch that it accepts, or a batch from your loader",
                "Give --input-size a shape that it accepts",
            )
            raise Refused(
                f"The model fails on {describe(subject)}: {_cause(own)}. {worded(*advice)}"
            ) from own

    def _error_without_memopt(self, fake: bool, resize: Resize | None) -> Exception | None:
        try:
            with (subject := self.subject(fake, resize)).faking():
                subject.step()
        except _MODEL_ERRORS as error:
            if not (meter.is_out_of_memory(error) or (fake and _for_want_of_data(error))):
                return error
        return None


def _blank(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    return examples.blank(like, _META)


def _cause(error: Exception) -> str:
    text = repr(error) if isinstance(error, KeyError) else str(error)
    return text.strip().partition("\n")[0].rstrip(".")


def _for_want_of_data(error: Exception) -> bool:
    words = str(error).lower()
    return isinstance(error, NEEDS_DATA) or any(
        sign in words for sign in ("fake", "meta tensor", "tensor subclass", "data pointer")
    )


def _filled(given: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy of it. For a bare shape, noise, or ones: a token 0 is often padding."""
    if not given.is_meta:
        return given.detach().to(device, copy=True)
    tensor = examples.blank(given, device)
    return tensor.normal_() if tensor.is_floating_point() else tensor.fill_(1)


def describe(each: Subject) -> str:
    shown = (
        f"{'x'.join(map(str, t.shape)) or 'scalar'} {str(t.dtype).removeprefix('torch.')}"
        for t in each.inputs
    )
    return ", ".join(dict.fromkeys(shown)) or "no tensors"
