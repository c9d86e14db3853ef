"""Meet every optimizer that steps a capped model's weights, whenever and however it was made."""

import contextlib
import functools
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .. import compat
from . import blocks, jobs, pending
from .jobs import Job
from .residence import move
from .spilling import Spilling
from .stepping import Stepper, can_step

_PIECES = 100  # in a cap: the weights that are stepped at a time
_SPILLED_BEYOND = 8  # the same, for what an unknown optimizer keeps on the card

_thread = threading.local()  # `stepping`: an unknown optimizer, its mode, and what ends that


@functools.cache
def intercept() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    compat.optimizers.wrap_loading(_loading)
    compat.optimizers.wrap_making(_making)
    compat.optimizers.wrap_bucketing(_bucketing, _piece_for)


def _weights(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return (weight for group in optimizer.param_groups for weight in group["params"])


@compat.dynamo.disable
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    end_broken_step()
    if getattr(_thread, "stepping", None) or (job := jobs.with_any_of(_weights(optimizer))) is None:
        return None
    if not (known := optimizer in job.residence.optimizers):
        _take_in(optimizer, job)
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if can_step(optimizer):
        # With no weights, `step` only calls its closure. That is after all other hooks.
        idle = compat.optimizers.stand_in(optimizer, [], optimizer.state)
        return (idle, functools.partial(_step, optimizer, job, closure, known)), {}
    for weight in _weights(optimizer):  # its kernels may want their memory
        pending.settle(weight)
    mode = Spilling(job, job.nbytes // _SPILLED_BEYOND, compat.optimizers.RunningStep())
    with contextlib.ExitStack() as stack:
        stack.callback(job.residence.stepped, _weights(optimizer))
        stack.enter_context(mode)
        _thread.stepping = optimizer, mode, stack.pop_all()
    if not callable(closure):
        return None
    outside = functools.partial(_outside, mode, closure)
    if "closure" in kwargs:
        return args, kwargs | {"closure": outside}
    return (args[0], outside, *args[2:]), kwargs


def _take_in(optimizer: Optimizer, job: Job) -> None:
    """Its state may be from before the cap, or where an earlier cap has left it."""
    for weight in filter(job.owns, _weights(optimizer)):
        for each in compat.tensors.tensor_leaves(optimizer.state.get(weight, {})):
            if each.dim() and compat.tensors.is_plain(each) and each.device != job.device:
                each.data = blocks.empty_like(each, job.device).copy_(each)
    job.residence.optimizers.add(optimizer)


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Ctrl-C takes effect at the end, so that no weight is left between two steps."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    caught: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])


@compat.dynamo.disable
def _step(optimizer: Optimizer, job: Job, closure: Callable[[], Any] | None, known: bool) -> Any:
    """Unless the job has `known` this optimizer before, all of its state is news."""
    loss = None if closure is None else closure()
    with _uninterrupted(), job.limited():
        stepper = Stepper(optimizer, job.residence, job.device, job.nbytes // _PIECES)
        stepper.run()
        job.residence.stepped(stepper.changed if known else _weights(optimizer))
    return loss


def _outside(mode: Spilling, closure: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with compat.optimizers.suspended(mode):
        return closure(*args, **kwargs)


@compat.dynamo.disable
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    stepping = getattr(_thread, "stepping", None)
    if stepping and stepping[0] is optimizer and stepping[1].applies.is_ending():
        _end()


def end_broken_step() -> None:
    """After an exception no hook is called, so the step's mode is still there, doing nothing."""
    stepping = getattr(_thread, "stepping", None)
    if stepping and not stepping[1].applies() and compat.optimizers.is_innermost(stepping[1]):
        _end()


def _end() -> None:
    (*_, stack), _thread.stepping = _thread.stepping, None
    stack.close()


@contextlib.contextmanager
def _loading(optimizer: Optimizer) -> Iterator[None]:
    if (job := jobs.with_any_of(_weights(optimizer))) is None:
        yield
        for each in compat.tensors.tensor_leaves(list(optimizer.state.values())):
            if blocks.on_host(each):  # `torch.load` took it for a capped job's
                move([each], to_host=False)
        return
    job.residence.optimizers.add(optimizer)
    with job.limited():
        with Spilling(job, job.nbytes // _SPILLED_BEYOND):
            yield
        job.residence.stepped(each for each in _weights(optimizer) if each in optimizer.state)


@contextlib.contextmanager
def _making(optimizer: Optimizer) -> Iterator[None]:
    """Some make their state at once. Whose weights it has is known once its base class has them."""

    def is_for(job: Job) -> bool:
        is_own = bool(vars(optimizer).get("param_groups"))  # a trainer's wrapper shows another's
        return is_own and any(map(job.owns, _weights(optimizer)))

    with contextlib.ExitStack() as stack:
        for job in list(jobs.living):
            applies = functools.partial(is_for, job)
            stack.enter_context(Spilling(job, job.nbytes // _SPILLED_BEYOND, applies))
        yield
    for job in filter(is_for, list(jobs.living)):
        if vars(optimizer).get("state"):
            job.residence.optimizers.add(optimizer)
            job.residence.stepped(filter(optimizer.state.__contains__, _weights(optimizer)))


def _bucketing(module: torch.nn.Module) -> contextlib.AbstractContextManager[Any]:
    job = jobs.with_any_of(module.parameters())
    return contextlib.nullcontext() if job is None else Spilling(job, 0)


def _piece_for(module: torch.nn.Module) -> int | None:
    job = jobs.with_any_of(module.parameters())
    return None if job is None else job.nbytes // _PIECES
