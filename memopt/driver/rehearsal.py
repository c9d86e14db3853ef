"""Plan a model's call ahead of time, and leave the model as it was."""

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .. import compat, module_state
from ..errors import BudgetError, first_line
from . import planned
from .call import Call, EndOfRehearsal, Faking
from .examples import Example
from .fallbacks import is_lazy
from .functions import Reached
from .install import installed
from .manager import Manager

_BAD_INPUT = (RuntimeError, TypeError, ValueError, IndexError, AssertionError)


def can_rehearse(model: nn.Module) -> bool:
    """Lazy modules would be initialised by it, and FSDP has its weights only in a real call."""
    return not is_lazy(model) and not compat.fsdp.is_sharded(model)


@contextlib.contextmanager
def untouched(model: nn.Module) -> Iterator[None]:
    """Restore buffers, attributes and random state afterwards."""
    held = (value for module in model.modules() for value in vars(module).values())
    lists = [(value, list(value)) for value in held if type(value) is list]
    slots = [(m, name, b) for m in model.modules() for name, b in m.named_buffers(recurse=False)]
    values = [buffer.detach().clone() for _, _, buffer in slots]
    # Assigning to `.data` or resizing leaves the same tensor, but in other memory or another shape.
    tensors = (*model.parameters(), *model.buffers())
    homes = [(t, t.data) for t in tensors if compat.tensors.is_plain(t) and not t.is_meta]
    try:
        with module_state.revisiting(model, (), {}):
            yield
    finally:
        for tensor, home in homes:
            if tensor.device != home.device or not tensor.is_set_to(home):
                tensor.data = home
        for items, old_items in lists:
            items[:] = old_items
        for (module, name, buffer), value in zip(slots, values):
            if getattr(module, name, None) is not buffer:
                setattr(module, name, buffer)
            if buffer.layout == torch.strided and not (buffer.is_meta or buffer.equal(value)):
                buffer.data.copy_(value)


@contextlib.contextmanager
def in_mode(model: nn.Module, mode: str | None) -> Iterator[None]:
    """Use inside `untouched`, which puts the training flags back."""
    if mode is None:
        yield
        return
    if model.training != (mode == "training"):  # else keep the user's frozen layers as they are
        model.train(mode == "training")
    with torch.set_grad_enabled(mode == "training"):
        yield


def rehearse_call(
    manager: Manager, model: nn.Module, args: Any, kwargs: Any, faking: Faking | None = None
) -> Call:
    """Capture a call. It runs, saving nothing, only as far as graph breaks require."""
    forward = installed(model)
    previous = vars(model).get("forward") if forward is None else forward.previous
    function, args = (previous, args) if previous else (type(model).forward, (model, *args))
    call = manager.begin(model, (args, kwargs))
    call.rehearsal, call.faking = True, faking
    # What a function changes could not be undone, and a capped model's weights not be copied.
    call.may_run = not (isinstance(model, Reached) or call.capped)
    try:
        with contextlib.suppress(EndOfRehearsal):
            manager.make(call, function, args, kwargs)
    finally:
        with torch.no_grad():
            while call.undo:
                tensor, before = call.undo.pop()
                tensor.copy_(before)
            for weight, before in call.weights or ():
                if not weight.cpu().equal(before):
                    weight.copy_(before)
    return call


def rehearse(model: nn.Module, manager: Manager, example: Example, mode: str | None) -> Call:
    """Capture the example's call in this mode. If the model refuses it, raise a ValueError."""
    if example.hollow:  # enough for one whole graph, which is planned without being run
        with untouched(model), in_mode(model, mode), contextlib.suppress(Exception):
            call = rehearse_call(manager, model, example.args, example.kwargs)
            if call.whole:
                return call
        example = example.filled()

    def attempt() -> Call:
        try:
            return rehearse_call(manager, model, example.args, example.kwargs)
        except _BAD_INPUT:
            # The model's own hooks may be counting calls, so they run only if it needs them.
            if (
                hooked := compat.callers.through_pre_hooks(model, example.args, example.kwargs)
            ) is None:
                raise
        return rehearse_call(manager, model, *hooked)

    with untouched(model), in_mode(model, mode):
        try:
            return attempt()
        except _BAD_INPUT as error:
            files = {frame.filename for frame in traceback.extract_tb(error.__traceback__)}
            if isinstance(error, torch.OutOfMemoryError | BudgetError) or planned.__file__ in files:
                raise  # not the model's fault
            cause = first_line(error)
            raise ValueError(
                f"The model fails on {example.description}: {cause}. Give the shape of a batch "
                "that it accepts, or for tokens, masks and keywords give example_inputs and "
                "example_kwargs"
            ) from error
