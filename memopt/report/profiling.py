"""`profile`: predict a step with and without memopt, and then measure both."""

import functools
import math
import reprlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from .. import api, module_state
from ..activity import doing
from ..compat.profiler import profiling
from ..errors import BadInput, MemoptWarning, setting, worded
from ..sizes import format_bytes
from . import curve, meter, records, verdict
from .job import Loop
from .optimizers import OptimizerLike
from .plans import Planning
from .recorder import holding_outputs, record_call
from .records import Job, Side
from .report import Report
from .request import NeedsData, Request, describe
from .subject import Subject, storage_bytes
from .trace import Trace

_COPIED_WEIGHT_BYTES = 256 << 20  # above this, weights that a step only reads are shared
_QUICK_CURVE = curve.USUAL_EFFORT // 12  # where the user waits for a verdict


def profile(
    model: nn.Module,
    input_size: Any = None,
    *,
    optimizer: OptimizerLike | None = None,
    measure: bool | None = None,
    card: str | None = None,
    accumulate: int = 1,
    **options: Any,
) -> Report:
    """Report on one step and on the whole job, eager beside memopt. The model is left as it was.

    Takes the arguments of `optimize`. With `memory` or `card`, the report says whether the job
    fits, and needs no GPU.

    Args:
        optimizer: An optimizer, or a class or function that makes one, whose state is counted.
        measure: Whether to run real steps. With False the report is all prediction, and works for
            a batch that does not fit, or a model on the meta device. By default it is True, unless
            `memory` or `card` is given.
        card: The GPU to plan for, such as "A100", if it is not the one in hand.
        accumulate: The micro-batches in each step of the optimizer.
    """
    if not isinstance(measure, bool | None):
        raise TypeError(f"measure must be True or False; got {reprlib.repr(measure)}")
    if card is not None and options.get("budget") is None and options.get("memory") is None:
        options["memory"] = "auto"
    request = Request(model, input_size, card=card, accumulate=accumulate, **options)
    effort = _QUICK_CURVE if request.whole_job else curve.USUAL_EFFORT
    profiler = Profiler(request, optimizer, measure, curve_effort=effort)
    return profiler.report(type(request.model).__name__)


class Profiler:
    def __init__(
        self,
        request: Request,
        optimizer: OptimizerLike | None,
        measure: bool | None,
        announce: Callable[[str], None] = lambda stage: None,
        curve_effort: int = curve.USUAL_EFFORT,
    ) -> None:
        self.notes: list[str] = []
        if request.whole_job or request.target.named:
            self.notes += ["A job under a cap, or on a named card, is only predicted."] * bool(
                measure
            )
            measure = False
        if measure is not False and request.on_meta:
            raise BadInput(f"A model on the meta device cannot be run. Pass {_no_measuring()}")
        if measure is not False and request.device.type != "cuda" and profiling():
            raise BadInput(
                "The CPU's peak cannot be measured while PyTorch's profiler runs. Stop that first, "
                f"or pass {_no_measuring()}"
            )
        self.request, self.measure, self.announce = request, measure is not False, announce
        self.loop, self.curve_effort = Loop(request, optimizer), curve_effort

    def report(self, name: str) -> Report:
        request = self.request
        with request.leaving_the_model(), warnings.catch_warnings():
            warnings.simplefilter("ignore", MemoptWarning)  # the report says the same
            warnings.filterwarnings("ignore", "Dynamo detected a call to a `functools.lru_cache`")
            eager_call = self._predict_eager()
            crowded = eager_call is not None and not self._has_room("Eager", eager_call.peak)
            eager_figures = None if crowded else self._attempt("Eager", self._measure_eager)
            self.announce("Planning")
            measured = None
            if not crowded or self._plan_has_room():
                measured = self._attempt("memopt", self._measure_memopt)
            planning, figures = measured or (self._dry_planning, ())
            eager_call = eager_call or self._rough_eager(planning)
            eager_trace = holding_outputs(eager_call)
            trace = planning.trace() if planning.forecast.plans else eager_trace
            job = self._job(planning, eager_call)
            tradeoffs = self._tradeoffs(planning, job)
        return Report(
            model=name,
            setting=self._setting(planning.subject, eager_trace),
            resident=self._resident(planning.subject),
            eager=Side(eager_trace, *eager_figures or ()),
            memopt=Side(trace, *figures),
            modules=records.module_rows(request.model, eager_trace, trace),
            decisions=planning.decisions(),
            tradeoffs=tradeoffs,
            notes=(*planning.notes(), *self.notes, *self._caveats(eager_trace)),
            job=job,
        )

    def _job(self, planning: Planning, eager_call: Trace) -> Job:
        limit = verdict.limit_of(self.request)
        eager = self.loop.eager(eager_call, planning.subject, limit)
        ours, host = self.loop.memopt(planning, eager, limit)
        slowdown = self.loop.slowdown(planning, host) if planning.forecast.plans else None
        if limit == math.inf:
            return Job(eager, ours, host, slowdown, None)
        found = verdict.verdict(self.request, planning, int(limit), eager, ours, host)
        return Job(eager, ours, host, slowdown, found)

    def _tradeoffs(self, planning: Planning, job: Job) -> tuple[records.Tradeoff, ...]:
        if not planning.forecast.plans:
            return ()
        if self.curve_effort and not planning.forecast.streams:
            self.announce("Planning for other budgets")
        chosen_by = verdict.chosen_by(self.request, planning, job.memopt)
        return curve.tradeoffs(planning.forecast, chosen_by, self.curve_effort)

    def _resident(self, subject: Subject) -> dict[str, int]:
        """What is there before the step, and after it."""
        return {
            "parameters": storage_bytes(self.request.model.parameters()),
            "buffers": storage_bytes(self.request.model.buffers()),
            "inputs": storage_bytes(subject.inputs),
            "optimizer state": self.loop.optimizer.state,
        }

    def _caveats(self, eager: Trace) -> Iterator[str]:
        request, target = self.request, self.request.target
        if isinstance(request.input_size, int):
            yield "An int input_size names no batch, so this is for a batch of 2."
        if any("rnn" in step.op for step in eager.steps):
            yield "What recurrent layers keep for themselves is not predicted."
        if request.labelled:
            yield "The tokens are also given as labels, so that the loss is counted."
        if self.loop.assumes_adam:
            yield f"No {setting('optimizer')} was given, so the optimizer is taken to be AdamW."
        if target.named and request.card is None:
            other = setting("card")
            yield f"There is no GPU here, so this is for an {target.name}. {other} names another."
        if target.is_card and math.inf > verdict.limit_of(request) > target.capacity:
            auto = worded('memory="auto"', "--memory auto")
            yield (
                f"A job can have {format_bytes(target.capacity)} of this card, as CUDA takes some "
                f"for itself. {auto} asks for that."
            )

    def _predict_eager(self) -> Trace | None:
        try:
            return self._record(fake=True)
        except NeedsData:
            return self._attempt("Eager", lambda: self._record(fake=False))

    def _record(self, fake: bool) -> Trace:
        return self.request.run(self._record_on, fake)

    def _record_on(self, subject: Subject) -> Trace:
        model, fake = subject.model, subject.fake_mode is not None
        attributes = module_state.plain_attributes(model)
        states = module_state.random_states(model)
        with doing("following eager's tensors"):
            trace = record_call(subject, self.loop.on_card)
        self.request.likes = subject.likes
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
            planning = plan_without_running(self.request, self.loop.state_share)
        except RuntimeError as error:
            if not meter.is_out_of_memory(error):
                raise
            raise BadInput(
                "The model depends on the values of its tensors, so one forward must run, and "
                f"there is no memory for that. Give a smaller {setting('input_size')}"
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
        return self.request.run(_measured, fake=False)  # fake tensors let some mistakes through

    def _measure_memopt(self) -> tuple[Planning, tuple[Any, ...]]:
        planning = Planning(self.request.subject(fake=False), self.request, measure=True)
        self.announce("Measuring memopt")
        return planning, _measured(planning.subject)

    def _setting(self, subject: Subject, eager: Trace) -> dict[str, Any]:
        kind, options = subject.device.type, dict(self.request.options)
        cast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        return options | {
            "mode": "training" if eager.boundary < len(eager.steps) else "inference",
            "inputs": describe(subject),
            "autocast": cast and str(cast).removeprefix("torch."),
            "device": self.request.target.name,
            "memory": self.request.memory,
            "accumulate": self.request.accumulate,
            "optimizer": self.loop.steps,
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


def _no_measuring() -> str:
    return worded("measure=False", "--no-measure")


def plan_without_running(request: Request, state_share: float) -> Planning:
    """On fake tensors, unless the model needs real ones for its one forward of discovery."""
    plan = functools.partial(Planning, request=request, measure=False, state_share=state_share)
    try:
        return request.run(plan, fake=True)
    except NeedsData:
        return request.run(plan, fake=False)
