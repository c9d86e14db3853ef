"""Dynamo, which finds the graphs in a model's Python frames."""

import enum
import functools
import os
import traceback
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import fx

from ..activity import doing
from ..errors import Unsupported, first_line
from .callers import LIBRARIES, fx_is_tracing
from .dynamo_settings import our_settings, tracing
from .variants import History


def disable(function: Callable[..., Any]) -> Any:
    return torch._disable_dynamo(function)


def inside_torch_compile(module: torch.nn.Module) -> torch.nn.Module | None:
    return dict(module.named_children()).get("_orig_mod")


def forget_variants(code: types.CodeType) -> None:
    torch._C._dynamo.eval_frame.reset_code(code)


def traced_code() -> types.CodeType:
    """The code of the frame that Dynamo is compiling."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().f_code


def resumed_code(code: types.CodeType) -> types.CodeType:
    """The function's own code, if this is the rest of it after a graph break."""
    from torch._dynamo.resume_execution import ContinueExecutionCache

    resumes = ContinueExecutionCache.generated_code_metadata.get(code)
    return code if resumes is None else resumes.code


class Obstacle(NamedTuple):
    """What stopped Dynamo, and the user's file and line if that was in the user's code."""

    reason: str
    where: tuple[str, int] | None = None


def _obstacle(message: str, stack: Sequence[Any] | None) -> Obstacle:
    lines = [(f.filename, f.lineno) for f in stack or () if not f.filename.startswith(LIBRARIES)]
    return Obstacle(first_line(message), lines[-1] if lines else None)


def graph_break(graph: fx.GraphModule) -> Obstacle | None:
    """Why a graph ends before its frame does."""
    reason: Any = graph.compile_subgraph_reason
    return _obstacle(reason.reason, reason.user_stack) if reason.graph_break else None


class Verdict(enum.Enum):
    TRACE = "trace the frame"
    RUN = "run it as it is, and offer the frames that it calls"
    RUN_ALL = "run it, and all that it calls, as they are"


class Judge(Protocol):
    """Decides about each frame for which Dynamo has no compiled variant."""

    def before(self, code: types.CodeType) -> Verdict: ...

    def attempts(self, code: types.CodeType) -> Iterator[tuple[History, bool]]:
        """The frame's history and whether to leave sizes open, until a variant is kept."""

    def traced(self, code: types.CodeType, matches: Callable[[Any], bool]) -> bool:
        """Whether to keep the variant, which has these guards."""

    def failed(self, code: types.CodeType, obstacle: Obstacle, for_good: bool) -> None: ...

    def layer_runs(self, layer: torch.nn.Module, arguments: Any) -> None:
        """One of torch.nn's own layers is called outside every graph."""

    def function_runs(self, code: types.CodeType) -> None:
        """The `forward` of a custom `autograd.Function` is called outside every graph."""


# Dynamo starts no graph inside torch.nn, so one break in these would leave all their layers eager.
_SEQUENTIAL = torch.nn.Sequential.forward.__code__
_CONTAINERS = {_SEQUENTIAL} | {
    getattr(torch.nn, f"Transformer{part}").forward.__code__
    for part in ("", "Encoder", "Decoder", "EncoderLayer", "DecoderLayer")
}
_CONTAINER_FILES = {code.co_filename for code in _CONTAINERS}
_OPTIMIZERS = os.path.dirname(torch.optim.__file__)
_LAYERS = os.path.dirname(_SEQUENTIAL.co_filename)


def is_container(code: types.CodeType) -> bool:
    resumes = code.co_name.startswith("torch_dynamo_resume_in")
    return code in _CONTAINERS or (resumes and code.co_filename in _CONTAINER_FILES)


@functools.cache
def _unrolled(length: int) -> types.CodeType:
    """`Sequential.forward` without its loop, in which Dynamo could not resume after a break."""
    names = [f"layer{index}" for index in range(length)]
    body = [f"[{', '.join(names)}] = self", *(f"input = {name}(input)" for name in names)]
    source = "\n    ".join(["def forward(self, input):", *body, "return input"])
    scope: dict[str, Any] = {}
    exec(compile(source, _SEQUENTIAL.co_filename, "exec"), scope)
    return scope["forward"].__code__


def _worth_unrolling(layers: torch.nn.Sequential) -> bool:
    """A frame holds its tensors while it resumes after a break, which only inference minds."""
    stock = (type(each) for each in layers if not isinstance(each, torch.nn.Sequential))
    return torch.is_grad_enabled() or any(k.__module__.startswith("torch.nn.") for k in stock)


_skipped = weakref.WeakKeyDictionary[types.CodeType, bool]()


def _is_skipped(code: types.CodeType) -> bool:
    """By Dynamo's own rules. Asking takes longer than most of the code between graphs."""
    from torch._dynamo import trace_rules

    if code not in _skipped:
        _skipped[code] = trace_rules.check(code)
    return _skipped[code]


def _is_autograd_forward(frame: Any) -> bool:
    code = frame.f_code
    first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
    return code.co_name == "forward" and issubclass(
        type(first), torch.autograd.function.FunctionCtx
    )


class _FrameHook:
    """What Python calls in place of Dynamo's own hook.

    Dynamo keeps its variants, its count of them and its decisions to skip on the code object, which
    the user's own `torch.compile` shares. So our decisions stay with the judge, our variants do not
    count, and our settings hold only under Dynamo's lock. A compiled call pays nothing for this.
    """

    def __init__(self, stock: Any, entry: types.CodeType, judge: Callable[[], Judge]) -> None:
        self._torchdynamo_orig_backend = stock  # Dynamo follows these links to the backend
        self.entry, self.judge = entry, judge
        # The layer in between would swallow the exception that says why a frame is skipped.
        self.convert = stock._torchdynamo_orig_backend._inner_convert
        stock._torchdynamo_orig_backend = self.convert

    def __call__(self, frame: Any, *state: Any) -> Any:
        code, judge = frame.f_code, self.judge()
        container = is_container(code)
        if code.co_filename.startswith(_OPTIMIZERS):  # Dynamo would rewrite their state
            return _as_it_is(Verdict.RUN_ALL)
        if not container and _is_skipped(code):
            if code.co_name == "forward" and code.co_filename.startswith(_LAYERS):
                layer = frame.f_locals.get("self")
                if isinstance(layer, torch.nn.Module):
                    judge.layer_runs(layer, list(frame.f_locals.values()))
                    return _as_it_is(Verdict.RUN)
            return self._torchdynamo_orig_backend(frame, *state)
        if _is_autograd_forward(frame):
            # The Function was not captured. It chooses what it saves, so a plan would gain nothing.
            judge.function_runs(code)
            return _as_it_is(Verdict.RUN_ALL)
        if code is _SEQUENTIAL and not _worth_unrolling(frame.f_locals["self"]):
            return _as_it_is(Verdict.RUN)
        verdict = judge.before(code)
        if verdict is Verdict.TRACE and (result := self.trace(frame, container, judge)):
            return result
        if code is self.entry:  # another compiler may have marked these to be skipped
            frames = torch._C._dynamo.eval_frame
            usual = frames._FrameExecStrategy(*[frames._FrameAction.DEFAULT] * 2)
            for each in _CONTAINERS:
                frames.set_code_exec_strategy(each, usual)
        return _as_it_is(verdict)

    def trace(self, frame: Any, container: bool, judge: Judge) -> Any:
        from torch._dynamo import exc

        code, stock = frame.f_code, self._torchdynamo_orig_backend
        if code is _SEQUENTIAL:
            names = ("f_globals", "f_locals", "f_builtins", "closure", "f_lineno")
            fields = {name: getattr(frame, name) for name in names}
            frame = types.SimpleNamespace(f_code=_unrolled(len(frame.f_locals["self"])), **fields)
        result = None
        for history, leave_open in judge.attempts(code):
            obstacle, for_good, result = Obstacle(""), True, None
            name = "the model" if code is self.entry else code.co_qualname
            try:
                with (
                    doing(f"tracing {name}{' for changing sizes' * leave_open}"),
                    our_settings(history, leave_open),
                ):
                    if container:
                        result = self.convert(frame, None, stock.hooks, {})
                    else:
                        result = stock(frame, None, {})
            except exc.TorchDynamoException as error:
                if isinstance(error, exc.BackendCompilerFailed) and not (
                    leave_open and isinstance(error.inner_exception, Unsupported)
                ):
                    raise error.inner_exception from None
                # If it is no limit of Dynamo's, the model fails on this input, and eager says how.
                obstacle = _obstacle(str(error), getattr(error, "real_stack", None))
                for_good = isinstance(error, exc.Unsupported | exc.UserError)
                continue
            if (guarded := result.guarded_code) is not None:  # else it has no use for tensors
                # A variant counts towards a limit only if the frame has all these among its locals.
                guarded.guard_manager.id_matched_objs["<memopt>"] = weakref.ref(_FrameHook)
                if judge.traced(code, guarded.guard_manager.check):
                    return result
                result = None
        judge.failed(code, obstacle, for_good)
        return result if code is not self.entry and not container else None


def _as_it_is(verdict: Verdict) -> Any:
    from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy

    inner = FrameAction.SKIP if verdict is Verdict.RUN_ALL else FrameAction.DEFAULT
    return ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, inner), apply_to_code=False)


def capturing() -> bool:
    """Whether the caller is being captured, for an optimized model or by `torch.export`."""
    if torch.compiler.is_exporting():  # where Dynamo sees this call, 2.11 takes it to be true
        return True
    hook = torch._C._dynamo.eval_frame.get_eval_frame_callback()
    return getattr(tracing, "active", False) or isinstance(hook, _FrameHook)


capturing._dynamo_marked_constant = True  # type: ignore[attr-defined]


def compile_scoped(
    function: Callable[..., Any], backend: Callable[..., Any], judge: Callable[[], Judge]
) -> Callable[..., Any]:
    """`torch.compile` that leaves no trace on anything else."""
    import torch._dynamo

    validates = torch.distributions.Distribution._validate_args
    context: Any = torch._dynamo.optimize(backend)
    torch.distributions.Distribution.set_default_validate_args(validates)
    if hasattr(context, "callback"):  # it has none under TORCHDYNAMO_DISABLE
        context.callback = _FrameHook(context.callback, function.__code__, judge)
    compiled = context(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        while True:
            try:
                return compiled(*args, **kwargs)
            except RuntimeError as error:  # raised at the door, for another thread's tracing
                at_door = len(list(traceback.walk_tb(error.__traceback__))) == 2
                if not (at_door and "using FX to symbolically" in str(error)) or fx_is_tracing():
                    raise

    return call
