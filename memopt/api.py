"""`optimize` and its companions."""

import contextlib
import dataclasses
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MethodType
from typing import Any, TypeVar, cast

import torch
from torch import fx, jit, nn

from . import compat
from .driver import install, parts, share_keys
from .driver.backend import CompiledGraph
from .driver.call import Call
from .driver.cap import Cap
from .driver.examples import Example, examples_for
from .driver.functions import PlannedFunction, Reached
from .driver.ledger import Status
from .driver.manager import Manager
from .driver.options import Options, one_of
from .driver.rehearsal import can_rehearse, rehearse
from .errors import BadInput, first_line
from .runtime import arena

Model = TypeVar("Model", bound=nn.Module)
Target = TypeVar("Target", bound=Callable[..., Any])  # a module, or any other callable


def unwrapped(model: Any) -> nn.Module:
    """The module to optimize: the one inside any data-parallel or `torch.compile` wrapper."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(model.module)
    inner = compat.dynamo.inside_torch_compile(model)
    return model if inner is None else unwrapped(inner)


def _is_function(model: Any) -> bool:
    """Whether it is a callable other than a module. Raises if it is neither."""
    if isinstance(model, type):
        raise TypeError(f"model is the class {model.__name__}: pass an instance of it")
    if not callable(model):
        raise TypeError(
            f"model must be a torch.nn.Module or a function; got {type(model).__name__}"
        )
    return not isinstance(model, nn.Module)


def _planned_function(model: Any) -> PlannedFunction | None:
    function = model.__func__ if isinstance(model, MethodType) else model
    return function if isinstance(function, PlannedFunction) else None


def optimize(
    model: Target,
    input_size: Any = None,
    *,
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    budget: float | int | str | None = None,
    memory: int | str | None = None,
    device: torch.device | str | int | None = None,
    sharing: str = "packed",
    inplace: bool = True,
    offload: bool | int | str = False,
    mode: str | None = None,
    remove_grads: bool = False,
    kernels: str = "auto",
) -> Target:
    """Make the model train and run in less memory. Returns the same object.

    Any other callable, such as a function that calls a model and computes its loss, is left as
    it is, and a planned one is returned.

    Args:
        input_size: What to plan first: a batch from the loader, a shape, a list of shapes for
            several inputs, or an int S for S x S RGB images in any batch. Other shapes and modes
            are planned when they arrive.
        example_inputs, example_kwargs: Arguments of a call, instead of `input_size`.
        budget: None for the smallest plan that is nearly the fastest; a fraction of eager's step
            memory; bytes, as an int or a string such as "6GiB"; or "min".
        memory: Instead of `budget`, a cap on all that the job reserves on the card: a size such
            as "8GiB", a percentage of the card, or "auto" for what is free. Weights, gradients and
            optimizer state that do not fit live in the host's memory.
        device: Where the model is to run, if it is not there yet.
        sharing: "packed", "module_type" or "none".
        inplace: Whether kernels may overwrite their inputs.
        offload: Whether saved tensors may be parked in pinned host memory. True allows a
            quarter of this process's share; bytes, or a size such as "8GiB", set the cap.
        mode: Plan "training" or "inference" now. None follows the model and the grad mode.
        remove_grads: For inference: drop `.grad` and freeze the parameters until `restore`.
        kernels: "auto", "triton" or "torch".

    Raises:
        BudgetError: If no plan for the given input fits the budget, or the cap.
        MemoryError: If the host has too little memory for what does not fit the cap.
    """
    module: nn.Module
    function: PlannedFunction | None = None
    previous: PlannedFunction | install.OptimizedForward | None
    if _is_function(model):
        function = previous = (
            model if isinstance(model, PlannedFunction) else PlannedFunction(model)
        )
        module = Reached(function.function, (input_size, example_inputs, example_kwargs))
    else:
        previous = install.installed(module := unwrapped(model))
    if isinstance(module, jit.ScriptModule) or isinstance(model, torch.ScriptFunction):
        raise TypeError("model is TorchScript, which cannot be captured: pass the original module")
    options = Options(budget, sharing, inplace, offload, kernels, memory)
    one_of("mode", mode, None, "training", "inference")
    one_of("remove_grads", remove_grads, True, False)
    if remove_grads and (mode == "training" or (mode is None and module.training)):
        raise BadInput(
            'remove_grads=True is for inference: pass mode="inference", or call model.eval()'
        )
    if function is not None and (memory is not None or device is not None):
        raise BadInput("memory and device are for a module, whose weights memopt can place")
    target = _device_for(module, device, memory)
    if device is not None or next(module.parameters(), None) is not None:
        options.uses_triton(target)
    if previous and previous.manager and previous.manager.cap:
        previous.manager.cap.release()
        previous.manager = Manager(dataclasses.replace(previous.manager.options, memory=None))

    cap = None if memory is None else Cap(module, memory, target)
    manager = Manager(options, cap=cap)
    flags = [(parameter, parameter.requires_grad) for parameter in module.parameters()]
    try:
        _set_requires_grad(previous.frozen if previous else (), True)
        frozen = tuple(p for p in module.parameters() if remove_grads and p.requires_grad)
        _set_requires_grad(frozen, False)
        if cap is not None:
            cap.residence.trains = mode == "training" or (mode is None and cap.residence.trains)
            if input_size is None and example_inputs is None and example_kwargs is None:
                cap.check()
            cap.adopt()
        elif device is not None:
            module.to(target)
        given = example_inputs, example_kwargs
        if device is not None:
            given = compat.tensors.map_tensors(lambda each: each.to(target), given)
        with _as_if_installed(module):
            _plan_first_call(module, manager, examples_for(module, input_size, *given), mode)
    except BaseException:
        if cap is not None:
            cap.release()
        for parameter, flag in flags:
            _set_requires_grad([parameter], flag)
        raise
    if remove_grads:
        module.zero_grad(set_to_none=True)
    if function is None:
        install.install(module, manager, frozen)
        return model
    function.manager, function.frozen = manager, frozen
    return cast(Target, function)


def _device_for(module: nn.Module, device: Any, memory: Any) -> torch.device:
    if device is None:
        found = next((each.device for each in module.parameters()), torch.device("cpu"))
        if memory is not None and found.type != "cuda":
            raise BadInput('memory caps a GPU, and the model is not on one: add device="cuda"')
        return found
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise BadInput(
            f"device={reprlib.repr(device)} cannot be used: {first_line(error)}"
        ) from error


@contextlib.contextmanager
def _as_if_installed(module: nn.Module) -> Iterator[None]:
    """Intercept the submodules now. In torch 2.11, doing so after a trace makes that one stale."""
    found = {} if isinstance(module, Reached) else parts.found_in(module, install.installed)
    new = [part for part in found.values() if compat.interception.handler_of(part) is None]
    for part in new:
        compat.interception.intercept(part, lambda _, call, args, kwargs: call(*args, **kwargs))
    try:
        yield
    finally:
        for part in new:
            compat.interception.release(vars(part))


def _plan_first_call(
    module: nn.Module, manager: Manager, examples: Iterable[Example], mode: str | None
) -> None:
    """Plan the first example that the model accepts. If none is, say why not the likeliest."""
    refusal: Exception | None = None
    for example in examples:
        if not can_rehearse(module):
            return
        with manager.capped():
            try:
                call = rehearse(module, manager, example, mode)
            except (ValueError, KeyError, AttributeError) as error:
                if isinstance(error, BadInput):  # of the options, such as the cap
                    raise
                refusal = refusal or error
                continue
            return _prepare(manager, call, example.names_batch)
    if refusal is not None:
        raise refusal


def _prepare(manager: Manager, call: Call, names_batch: bool) -> None:
    for reason, where in call.eager.items():
        manager.ledger.warn_eager(reason, where)
    if call.sites and names_batch:
        if error := manager.steps.shortfall(call.sites):
            raise error
        for site in call.sites:
            site.compiled(manager.steps.plan_for(site))


def _set_requires_grad(parameters: Sequence[nn.Parameter], value: bool) -> None:
    for parameter in parameters:
        if parameter.requires_grad != value:
            parameter.requires_grad = value


def restore(model: Target) -> Target:
    """Undo `optimize`, and release its memory. Does nothing to a model that is not optimized."""
    if _is_function(model):
        if (function := _planned_function(model)) is not None:
            _set_requires_grad(function.frozen, True)
            function.manager, function.frozen = None, ()
            arena.release()
    elif (forward := install.own(unwrapped(model))) is not None:
        _set_requires_grad(forward.frozen, True)
        if forward.manager and forward.manager.cap:
            forward.manager.cap.release()
        install.uninstall(forward)
        arena.release()
    return model


def status(model: Callable[..., Any]) -> Status:
    """How the calls since `optimize` ran, and the plans made for them."""
    found = _planned_function(model) if _is_function(model) else install.installed(unwrapped(model))
    return found.manager.status() if found and found.manager else Status(0, {}, [], optimized=False)


def share_key(module: Model, key: str) -> Model:
    """Under `sharing="module_type"`, give a module buffers of its own key."""
    unwrapped(module)
    if not isinstance(key, str) or not key:
        raise TypeError(
            f'key must be a non-empty string, such as "preact"; got {reprlib.repr(key)}'
        )
    share_keys.assign(module, key)
    return module


def compile_backend(
    graph: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`torch.compile(model, backend="memopt", options={"budget": 0.25})`; a budget per graph."""
    if (options or {}).get("memory") is not None:
        raise BadInput("memory caps a whole job, so it is an option of memopt.optimize alone")
    return CompiledGraph(graph, examples, Options(**(options or {}))).run
