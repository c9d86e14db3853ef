"""`optimize` and its companions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from torch import fx, jit, nn

from . import compat
from .driver import install, share_keys
from .driver.backend import CompiledGraph
from .driver.call import Call
from .driver.examples import example_for
from .driver.ledger import Status
from .driver.manager import Manager
from .driver.options import Options, one_of
from .driver.rehearsal import can_rehearse, rehearse
from .errors import BadInput
from .runtime import arena

Model = TypeVar("Model", bound=nn.Module)


def unwrapped(model: Any) -> nn.Module:
    """The module to optimize: the one inside any data-parallel or `torch.compile` wrapper."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(model.module)
    inner = compat.dynamo.inside_torch_compile(model)
    return model if inner is None else unwrapped(inner)


def optimize(
    model: Model,
    input_size: int | Sequence[int] | Sequence[Sequence[int]] | None = None,
    *,
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    budget: float | int | str | None = None,
    sharing: str = "packed",
    inplace: bool = True,
    offload: bool | int | str = False,
    mode: str | None = None,
    remove_grads: bool = False,
    kernels: str = "auto",
) -> Model:
    """Make the model train and run in less memory. Returns the same object.

    Args:
        input_size: The shape to plan first, a list of shapes for several inputs, or an int S for
            S x S RGB images in any batch. Other shapes and modes are planned when they arrive.
        example_inputs, example_kwargs: Arguments of a call, instead of `input_size`.
        budget: None for the smallest plan that is nearly the fastest; a fraction of eager's step
            memory; bytes, as an int or a string such as "6GiB"; or "min".
        sharing: "packed", "module_type" or "none".
        inplace: Whether kernels may overwrite their inputs.
        offload: Whether saved tensors may be parked in pinned host memory. True allows a
            quarter of this process's share; bytes, or a size such as "8GiB", set the cap.
        mode: Plan "training" or "inference" now. None follows the model and the grad mode.
        remove_grads: For inference: drop `.grad` and freeze the parameters until `restore`.
        kernels: "auto", "triton" or "torch".

    Raises:
        BudgetError: If no plan for the given input fits the budget.
    """
    module = unwrapped(model)
    if isinstance(module, jit.ScriptModule):
        raise TypeError("model is TorchScript, which cannot be captured: pass the original module")
    options = Options(budget, sharing, inplace, offload, kernels)
    one_of("mode", mode, None, "training", "inference")
    one_of("remove_grads", remove_grads, True, False)
    if remove_grads and (mode == "training" or (mode is None and module.training)):
        raise BadInput(
            'remove_grads=True is for inference: pass mode="inference", or call model.eval()'
        )
    for parameter in list(module.parameters())[:1]:
        options.uses_triton(parameter.device)
    example = example_for(module, input_size, example_inputs, example_kwargs)

    manager, previous = Manager(options), install.installed(module)
    flags = [(parameter, parameter.requires_grad) for parameter in module.parameters()]
    try:
        _set_requires_grad(previous.frozen if previous else (), True)
        frozen = tuple(p for p in module.parameters() if remove_grads and p.requires_grad)
        _set_requires_grad(frozen, False)
        if example is not None and can_rehearse(module):
            _prepare(manager, rehearse(module, manager, example, mode), example.names_batch)
    except BaseException:
        for parameter, flag in flags:
            _set_requires_grad([parameter], flag)
        raise
    if remove_grads:
        module.zero_grad(set_to_none=True)
    install.install(module, manager, frozen)
    return model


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


def restore(model: Model) -> Model:
    """Undo `optimize`, and release its memory. Does nothing to a model that is not optimized."""
    if (forward := install.own(unwrapped(model))) is not None:
        _set_requires_grad(forward.frozen, True)
        install.uninstall(forward)
        arena.release()
    return model


def status(model: nn.Module) -> Status:
    """How the calls since `optimize` ran, and the plans made for them."""
    forward = install.installed(unwrapped(model))
    return forward.manager.status() if forward and forward.manager else Status(0, {}, [])


def share_key(module: Model, key: str) -> Model:
    """Under `sharing="module_type"`, give a module buffers of its own key."""
    unwrapped(module)
    if not isinstance(key, str) or not key:
        raise TypeError(f'key must be a non-empty string, such as "preact"; got {key!r}')
    share_keys.assign(module, key)
    return module


def compile_backend(
    graph: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`torch.compile(model, backend="memopt", options={"budget": 0.25})`; a budget per graph."""
    return CompiledGraph(graph, examples, Options(**(options or {}))).run
