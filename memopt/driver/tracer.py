"""Run one model's calls under Dynamo, which hands each graph that it finds back to the call."""

import math
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx, nn

from .. import compat
from ..activity import logger
from ..errors import Unsupported
from ..terminal import printable
from .call import Call, current, making, user_line
from .frames import Frames
from .glue import weight_of
from .graph import Graph


def _enter(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def backend(module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
    call, code, broken = current(), compat.dynamo.traced_code(), compat.dynamo.graph_break(module)
    assert call.module is not None
    paths = {id(each): path for path, each in call.module.named_modules()}
    call.whole = code == _enter.__code__ and broken is None
    foreign = code.co_filename.startswith(compat.callers.LIBRARIES)
    where = user_line() if foreign else (code.co_filename, code.co_firstlineno)
    if call.faking:  # capture takes no fake tensors, but reads no values either
        examples = [
            compat.fake.hollow_example(x) if compat.fake.is_fake(x) else x for x in examples
        ]
    tokens = attempt.history.tokens if (attempt := call.attempt) else ()
    graph = Graph(module, examples, paths, call.whole, where, tokens)
    if graph.sizes.names and attempt and attempt.may_leave_open:
        if graph.obstacle is not None:
            report = logger.error if graph.fault else logger.info
            report("each size needs its own trace: %s\n%s", printable(graph.obstacle), graph.fault)
            raise Unsupported(graph.obstacle)
        attempt.left_open = True
        compat.variants.give_way_to_fixed(attempt.history)
    weight = math.inf if call.whole or graph.sizes.names else weight_of(module)

    def run(*inputs: Any) -> Any:
        call = current()
        if broken is not None:
            call.breaks.append(broken)
        if not graph.whole:
            call.glue.saw_graph(code, call.mode, weight)
            if not call.faking and call.is_light(weight):
                return graph.plainly(*inputs)
        return call.run(graph, inputs, call)

    return run


def _forward_of(kind: type[nn.Module]) -> Any:
    return getattr(kind, "forward", None)  # TorchScript's classes have none


class Tracer:
    def __init__(self, backend: Callable[..., Any] = backend) -> None:
        self._backend = backend
        self.frames = Frames(_enter.__code__.replace())  # Dynamo caches by code object
        weakref.finalize(self, compat.dynamo.forget_variants, self.frames.entry).atexit = False
        self._forwards: dict[type[nn.Module], Callable[..., Any]] = {}  # as they were traced
        # Dynamo keeps its graphs among these, so threads that start together must share them.
        self._globals = {"__name__": __name__, "__builtins__": __builtins__}
        self._hooked: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._compiled: Callable[..., Any] | None = None

    def forget_if_patched(self) -> bool:
        """Dynamo's guards do not notice that a class has been given another `forward`."""
        if all(_forward_of(kind) is traced for kind, traced in list(self._forwards.items())):
            return False
        for code in {self.frames.entry, *(code for code, _ in self.frames.limits)}:
            compat.dynamo.forget_variants(code)
        self.frames, self._forwards = Frames(self.frames.entry), {}
        return True

    def run(self, call: Call, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._compiled is None:
            entry = types.FunctionType(self.frames.entry, self._globals)
            self._compiled = compat.dynamo.compile_scoped(
                entry, self._backend, lambda: current().judge
            )
        if not call.number and call.module is not None:
            self._note_hooks(call.module)
        for module in self._hooked:
            compat.callers.drop_repeated_hooks(module)
        try:
            with making(call):
                return self._compiled(function, *args, **kwargs)
        finally:
            if call.traced and call.module is not None:
                kinds = map(type, call.module.modules())
                self._forwards |= {kind: _forward_of(kind) for kind in kinds}
                self._note_hooks(call.module)

    def _note_hooks(self, model: nn.Module) -> None:
        self._hooked = weakref.WeakSet(filter(compat.callers.gradient_hooks, model.modules()))
