"""Put memopt in front of a module's `forward`, and take it out again.

It is an attribute of the instance, so the class and the `state_dict` stay as they are. It copies
and pickles with the module, and then belongs to the copy. For calls that go round it, see `parts`.
"""

import contextlib
import copy
import dataclasses
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import fx, nn

from .. import compat
from ..errors import BadInput
from . import moving, parts
from .call import in_a_call, user_line
from .coverage import MODEL, Visit
from .manager import Manager
from .options import Options

ATTRIBUTE = "_memopt"
FORMAT = 1  # of the state that `torch.save(model)` stores
_REPLICATE = "_replicate_for_data_parallel"
_OURS = (ATTRIBUTE, _REPLICATE, "__deepcopy__", "__reduce_ex__")


class OptimizedForward:
    def __init__(
        self,
        module: nn.Module,
        previous: Callable[..., Any] | None,
        manager: Manager | None,
        frozen: tuple[nn.Parameter, ...],
    ) -> None:
        self.previous = previous  # someone else's wrapper, if any
        self.manager, self.frozen = manager, frozen
        # A strong reference would be a cycle, and `del model` would free nothing until the next
        # collection. The attributes are kept for a caller who holds on to `model.forward` alone.
        self._kind, self._attributes = type(module), vars(module)
        self._module: Callable[[], nn.Module | None] = weakref.ref(
            module, functools.partial(_module_died, weakref.ref(self))
        )

    @property
    def module(self) -> nn.Module:
        module = self._module()
        if module is None:
            module = self._kind.__new__(self._kind)
            module.__dict__ = self._attributes
        return module

    def target(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """The function that this stands in front of, and its first arguments."""
        if self.previous is not None:
            return self.previous, ()
        module = self.module
        return type(module).forward, (module,)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        module = self.module
        return self.previous or type(module).forward.__get__(module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    @property
    def __func__(self) -> Callable[..., Any]:
        """As a method has. accelerate wraps this, and binds it to the module again."""

        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            own = self if module is self._module() else installed(module) or self
            return own(*args, **kwargs)

        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        parameters = [first, *self.__signature__.parameters.values()]
        vars(forward)["__signature__"] = self.__signature__.replace(parameters=parameters)
        return forward

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__code__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Inside another optimized model, this one is part of that one's plan.
        if self.manager is None or compat.dynamo.capturing():
            function, first = self.target()
            return function(*first, *args, **kwargs)
        return self._planned(args, kwargs)

    @compat.dynamo.disable
    def _planned(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        forward, caller = self, compat.callers.calling_module(sys._getframe())
        if caller is not self._module() and caller is not None and installed(caller) is self:
            forward = self._twin(caller)  # `copy.copy` gave it the original's attributes
        assert forward.manager is not None
        function, first = forward.target()
        forward.manager.find_cap(forward.module)
        return forward.manager.call(forward.module, function, (*first, *args), kwargs)

    def _twin(self, module: nn.Module) -> "OptimizedForward":
        twin = OptimizedForward(module, self.previous, self.manager, self.frozen)
        _attach(twin, module)
        return twin

    def replicate(self) -> nn.Module:
        """`nn.DataParallel` copies a module's attributes, and this one would call the original."""
        module = self.module
        replica = getattr(type(module), _REPLICATE)(module)
        self._twin(replica)
        return replica

    def detach(self) -> None:
        attributes = self._attributes
        for name in _OURS:
            attributes.pop(name, None)
        compat.interception.release(attributes)
        if attributes.get("forward") is self:
            del attributes["forward"]
            if self.previous is not None:
                attributes["forward"] = self.previous

    def __getstate__(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "module": self.module,
            "previous": self.previous,
            "manager": self.manager and dataclasses.asdict(self.manager.options),
            "frozen": self.frozen,
            "parts": parts.watched(self),  # the module itself is still empty when this is loaded
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state["format"]) > FORMAT:
            raise BadInput(
                f"This model was saved by a newer memopt (format {version}). Upgrade memopt"
            )
        manager = state["manager"] and Manager(Options(**state["manager"]))
        OptimizedForward.__init__(
            self, state["module"], state["previous"], manager, state["frozen"]
        )
        if manager is not None:
            compat.interception.intercept(state["module"], _model_called)
            parts.watch(self, state.get("parts", {}))


def _module_died(
    forward: weakref.ref[OptimizedForward],
    _: object,
    exiting: Callable[[], bool] = sys.is_finalizing,  # by then this file's globals may be gone
) -> None:
    alive = forward()
    if alive is not None and alive.manager is not None and not exiting():
        alive.detach()


def _model_called(module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Handles `model(...)`, which may no longer lead to memopt's `forward`."""
    forward, outermost = installed(module), vars(module).get("forward")
    if forward is None or forward.manager is None or outermost is forward or in_a_call():
        return call(*args, **kwargs)
    if forward._module() is module and _was_peeled_off(forward, outermost):
        is_plain = outermost is None or _function_of(outermost) is type(module).forward
        forward.previous = None if is_plain else outermost
        vars(module)["forward"] = forward
    ledger = forward.manager.ledger
    before, result = ledger.total, call(*args, **kwargs)
    if ledger.total == before and parts.is_a_real_call():
        ledger.coverage.add(MODEL, Visit(0, 0))
        ledger.count_eager(parts.BYPASSED, user_line())
    elif parts.is_a_real_call():
        ledger.coverage.add_the_rest(result)
    return result


def _was_peeled_off(forward: OptimizedForward, outermost: Any) -> bool:
    """Whether someone has unwrapped `forward` down to a function that memopt stood in front of."""
    function: Any = forward.__wrapped__
    while function is not None and _function_of(function) is not _function_of(outermost):
        function = getattr(function, "__wrapped__", None)
    return function is not None or outermost is None


def _function_of(method: Any) -> Any:
    return method.__func__ if inspect.ismethod(method) else method


def installed(module: nn.Module) -> OptimizedForward | None:
    return vars(module).get(ATTRIBUTE)


def _attach(forward: OptimizedForward, module: nn.Module) -> None:
    replicate = functools.partial(OptimizedForward.replicate, forward)
    vars(module).update({ATTRIBUTE: forward, "forward": forward, _REPLICATE: replicate})
    compat.interception.intercept(module, _model_called)
    if isinstance(module, fx.GraphModule):  # it copies itself from its graph, not its attributes
        vars(module)["__deepcopy__"] = functools.partial(_deepcopy, forward)
        vars(module)["__reduce_ex__"] = functools.partial(_reduce, forward)


@contextlib.contextmanager
def _lifted(forward: OptimizedForward) -> Iterator[dict[str, Any]]:
    """The plain module, for a moment. Gives the state that would optimize a copy of it."""
    attributes = vars(forward.module)
    ours = {name: attributes.pop(name) for name in (*_OURS, "forward") if name in attributes}
    try:
        yield forward.__getstate__() | {"module": None, "previous": None, "parts": {}}
    finally:
        attributes.update(ours)


def _deepcopy(forward: OptimizedForward, memo: dict[int, Any]) -> nn.Module:
    with _lifted(forward) as state:
        return reinstalled(copy.deepcopy, (forward.module, memo), copy.deepcopy(state, memo))


def _reduce(forward: OptimizedForward, protocol: int) -> tuple[Any, ...]:
    with _lifted(forward) as state:
        return reinstalled, (*forward.module.__reduce_ex__(protocol), state)


def reinstalled(make: Callable[..., nn.Module], args: Any, state: dict[str, Any]) -> nn.Module:
    """Saved models name this function, so it must stay where it is."""
    module, forward = make(*args), OptimizedForward.__new__(OptimizedForward)
    forward.__setstate__(state | {"module": module})
    _attach(forward, module)
    parts.watch(forward, parts.found_in(module, installed))
    return module


def install(module: nn.Module, manager: Manager, frozen: tuple[nn.Parameter, ...]) -> None:
    forward = own(module)
    if forward is not None and not _is_called(forward):
        uninstall(forward)
        forward = None
    if forward is None:
        forward = OptimizedForward(module, vars(module).get("forward"), manager, frozen)
        _attach(forward, module)
    forward.manager, forward.frozen = manager, frozen
    parts.watch(forward, parts.found_in(module, installed))


def _is_called(forward: OptimizedForward) -> bool:
    """Not if someone has put another `forward` in its place, as unwrapping does."""
    outermost = forward._attributes.get("forward")
    return (
        outermost is not None and inspect.unwrap(outermost, stop=lambda f: f is forward) is forward
    )


def own(module: nn.Module) -> OptimizedForward | None:
    """Like `installed`, but never the one that a shallow copy shares with its original."""
    forward = installed(module)
    return forward if forward is None or forward._module() is module else forward._twin(module)


def uninstall(forward: OptimizedForward) -> None:
    manager, module = forward.manager, forward.module
    if manager and manager.options.memory is not None and manager.cap is None:  # an unused copy
        moving.take_back(module, next(module.parameters()).device)
    parts.unwatch(forward)
    forward.detach()
    forward.manager = None  # if someone has wrapped it since, it now just passes calls on
