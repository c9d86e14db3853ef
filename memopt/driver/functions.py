"""Plan a callable that is no module, such as a model together with its loss."""

import contextlib
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from .. import compat
from .manager import Manager
from .options import Options

_DEPTH = 3  # a function, the object that it names, and a list of models in that


class Reached(nn.Module):
    """The modules that a function can reach. It stands in for the model that a function lacks."""

    def __init__(self, function: Callable[..., Any], arguments: Any = ()) -> None:
        super().__init__()
        given = (x for x in compat.tensors.leaves(arguments) if isinstance(x, nn.Module))
        for module in dict.fromkeys([*_modules_in(function, _DEPTH), *given]):
            self.add_module(f"{type(module).__name__}{len(list(self.children()))}", module)
        self.forward = function
        self.training = any(module.training for module in self.children())


def _modules_in(value: Any, depth: int) -> Iterator[nn.Module]:
    if issubclass(type(value), nn.Module):
        yield value
    elif depth and type(value) not in weakref.ProxyTypes:  # a dead one raises at any touch
        for each in _held_by(value):
            yield from _modules_in(each, depth - 1)


def _held_by(value: Any) -> Iterator[Any]:
    if isinstance(value, types.MethodType):
        yield from (value.__self__, value.__func__)
    elif isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, types.FunctionType):
        yield from (value.__globals__.get(name) for name in value.__code__.co_names)
        yield from value.__defaults__ or ()
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # its variable has no value yet
                yield cell.cell_contents
    elif isinstance(value, list | tuple):
        if value and isinstance(value[0], nn.Module):  # else it may be a whole data set
            yield from value
    elif not isinstance(value, type | types.ModuleType):
        yield from list(getattr(value, "__dict__", {}).values())


class PlannedFunction:
    """What `optimize` returns for a callable. Saved models may name it, so it must stay here."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any] | None = None) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.manager = None if options is None else Manager(Options(**options))
        self.frozen: tuple[nn.Parameter, ...] = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Inside an optimized model or function, this one is part of that one's plan.
        if self.manager is None or compat.dynamo.capturing():
            return self.function(*args, **kwargs)
        return self._planned(args, kwargs)

    @compat.dynamo.disable
    def _planned(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert self.manager is not None
        modules = Reached(self.function, (args, kwargs))
        return self.manager.call(modules, self.function, args, kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Callable[..., Any]:
        """In a class, it is a method if the function would have been one."""
        binds = instance is not None and inspect.isfunction(self.function)
        return types.MethodType(self, instance) if binds else self

    def __reduce__(self) -> tuple[Any, ...]:
        options = self.manager and vars(self.manager.options)
        return PlannedFunction, (self.function, options), {"frozen": self.frozen}
