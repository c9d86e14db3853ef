"""`profile`: predict a step with and without memopt, and then measure both."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from .. import api, module_state
from ..compat.profiler import profiling
from ..errors import BadInput, MemoptWarning
from . import meter, optimizers, records
from .optimizers import OptimizerLike
from .plans import Planning
from .recorder import record_step
from .records import Side
from .report import Report
from .request import NeedsData, Request, Resize, describe
from .subject import Subject, storage_bytes
from .trace import Trace

_COPIED_WEIGHT_BYTES = 256 << 20  # above this, weights that a step only reads are shared


def profile(
    model: nn.Module,
    input_size: int | Sequence[int] | Sequence[Sequence[int]] | None = None,
    *,
    optimizer: OptimizerLike | None = None,
    measure: bool = True,
    **options: Any,
) -> Report:
    """Report on one step, eager beside memopt. The model is left as it was.

    Takes the arguments of `optimize`, and:

    Args:
        optimizer: An optimizer, or a class or function that makes one, whose state is counted.
        measure: Whether to run real steps. With False the report is all prediction, and works for
            a batch that does not fit, or a model on the meta device.
    """
    if not isinstance(measure, bool):
        raise TypeError(f"measure must be True or False; got {measure!r}")
    request = Request(model, input_size, **options)
    return Profiler(request, optimizer, measure).report(type(request.model).__name__)


class Profiler:
    def __init__(
        self,
        request: Request,
        optimizer: OptimizerLike | None,
        measure: bool,
        announce: Callable[[str], None] = lambda stage: None,
    ) -> None:
        if measure and request.on_meta:
            raise BadInput("A model on the meta device cannot be run. Pass measure=False")
        if measure and request.device.type != "cuda" and profiling():
            raise BadInput(
                "The CPU's peak cannot be measured while PyTorch's profiler runs. Stop that first, "
                "or pass measure=False"
            )
        self.request, self.measure, self.announce = request, measure, announce
        self.optimizer = optimizers.memory_of(optimizer, request.model, request.device)
        self.notes: list[str] = []

    def report(self, name: str) -> Report:
        request = self.request
        with request.leaving_the_model(), warnings.catch_warnings():
            warnings.simplefilter("ignore", MemoptWarning)  # the report says the same
            eager_trace = self._predict_eager()
            crowded = eager_trace is not None and not self._has_room("Eager", eager_trace.peak)
            eager_figures = None if crowded else self._attempt("Eager", self._measure_eager)
            self.announce("Planning")
            measured = None
            if not crowded or self._plan_has_room():
                measured = self._attempt("memopt", self._measure_memopt)
            planning, figures = measured or (self._dry_planning, ())
            eager_trace = eager_trace or self._rough_eager(planning)
            trace = planning.trace() if planning.forecast.plans else eager_trace
            self.announce("Planning for other budgets")
            tradeoffs = planning.tradeoffs() if planning.forecast.plans else []
        subject = planning.subject
        if isinstance(request.input_size, int):
            self.notes.append("An int input_size names no batch, so this is for a batch of 2.")
        if any("rnn" in step.op for step in eager_trace.steps):
            self.notes.append("What recurrent layers keep for themselves is not predicted.")
        return Report(
            model=name,
            setting=self._setting(subject, eager_trace),
            resident=resident_bytes(request, subject, self.optimizer.state),
            eager=Side(eager_trace, *eager_figures or ()),
            memopt=Side(trace, *figures),
            modules=records.module_rows(request.model, eager_trace, trace),
            decisions=planning.decisions(),
            tradeoffs=tuple(tradeoffs),
            notes=(*planning.notes(), *self.notes),
        )

    def _predict_eager(self) -> Trace | None:
        try:
            return self._record(fake=True)
        except NeedsData:
            return self._attempt("Eager", lambda: self._record(fake=False))

    def _record(self, fake: bool) -> Trace:
        with self.request.running(fake) as subject:
            model = subject.model
            attributes = module_state.plain_attributes(model)
            states = module_state.random_states(model)
            trace = record_step(subject)
        # A model that counts its calls, or draws lots, may write to its weights in a later step.
        steady = attributes == module_state.plain_attributes(model)
        large = storage_bytes(model.parameters()) > _COPIED_WEIGHT_BYTES
        if fake and large and steady and not module_state.moved_on(states):
            weights = enumerate(self.request.model.parameters())
            self.request.shared = {id(p) for n, p in weights if n in subject.only_read}
        return trace

    def _rough_eager(self, planning: Planning) -> Trace:
        if not planning.forecast.plans:
            raise BadInput(
                "The model depends on the values of its tensors and none of it was captured, so "
                "nothing can be predicted. Measure it, with a batch that fits"
            )
        self.notes.append("Eager's peak is estimated from the captured graphs, and may be low.")
        return planning.rough_eager_trace()

    @functools.cached_property
    def _dry_planning(self) -> Planning:
        try:
            planning = plan_without_running(self.request)
        except RuntimeError as error:
            if not meter.is_out_of_memory(error):
                raise
            raise BadInput(
                "The model depends on the values of its tensors, so one forward must run, and "
                "there is no memory for that. Give a smaller input_size or example"
            ) from error
        if planning.subject.fake_mode is None:
            self.notes.append(
                "The model depends on the values of its tensors, so one forward was run, saving "
                "nothing, to find its graphs."
            )
        return planning

    def _has_room(self, side: str, peak: float) -> bool:
        if not self.measure:
            return True
        needed = peak + storage_bytes(self.request.subject(fake=True).inputs)
        if needed <= meter.room(self.request.device):
            return True
        self.notes.append(f"{side} would run out of memory, so its figures are predicted only.")
        return False

    def _plan_has_room(self) -> bool:
        """Whether the plan fits where eager does not. What it leaves out may need eager's peak."""
        planning = self._dry_planning
        covered = planning.forecast.plans and not planning.forecast.eager
        return self._has_room("memopt", planning.forecast.peak_bytes if covered else math.inf)

    def _attempt(self, side: str, function: Callable[[], Any]) -> Any:
        """Its result, or None if nothing is to be run or it runs out of memory."""
        if not self.measure:
            return None
        try:
            return function()
        except RuntimeError as error:
            if not meter.is_out_of_memory(error):
                raise
            note = f"{side} ran out of memory, so its figures are predicted only."
            self.notes += [note] * (note not in self.notes)
        meter.at_rest(self.request.device)  # only now is the traceback, with its tensors, gone
        return None

    def _measure_eager(self) -> tuple[Any, ...]:
        self.announce("Measuring eager")
        with self.request.running(fake=False) as subject:  # fake tensors let some mistakes through
            return _measured(subject)

    def _measure_memopt(self) -> tuple[Planning, tuple[Any, ...]]:
        planning = Planning(self.request.subject(fake=False), self.request.options, measure=True)
        self.announce("Measuring memopt")
        return planning, _measured(planning.subject)

    def _setting(self, subject: Subject, eager: Trace) -> dict[str, Any]:
        kind, options = subject.device.type, dict(self.request.options)
        cast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        return options | {
            "mode": "training" if eager.boundary < len(eager.steps) else "inference",
            "inputs": describe(subject),
            "autocast": cast and str(cast).removeprefix("torch."),
            "device": meter.device_name(subject.device),
            "torch": str(torch.__version__),
        }


def _measured(subject: Subject) -> tuple[int, int | None, float]:
    try:
        subject.step()
        usage = meter.peak(subject.step, subject.device)
        seconds = meter.median_seconds(subject.step, subject.device)
    finally:
        api.restore(subject.model)
    # The base is taken last, so that it has cuBLAS's workspace and nothing that memopt kept.
    return *usage.above(meter.at_rest(subject.device)), seconds


def plan_without_running(request: Request, resize: Resize | None = None) -> Planning:
    """On fake tensors, unless the model needs real ones for its one forward of discovery."""
    try:
        with request.running(True, resize) as subject:
            return Planning(subject, request.options, measure=False)
    except NeedsData:
        return Planning(request.subject(False, resize), request.options, measure=False)


def resident_bytes(request: Request, subject: Subject, optimizer_state: int) -> dict[str, int]:
    """What is there before the step, and after it."""
    return {
        "parameters": storage_bytes(request.model.parameters()),
        "buffers": storage_bytes(request.model.buffers()),
        "inputs": storage_bytes(subject.inputs),
        "optimizer state": optimizer_state,
    }
