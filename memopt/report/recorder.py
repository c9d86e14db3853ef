"""Follow storages from their first write until they are freed, on fake or real tensors.

The model's own code runs under autograd, so the lifetimes are eager's: they include what a Python
variable keeps alive, which a captured graph does not show.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from ..compat.autograd import nodes_made, running_node
from ..compat.fake import FakeTensor
from ..compat.operators import TorchDispatchMode, mutates
from ..compat.tensors import tensor_leaves, view_base
from . import workspaces
from .likeness import Likeness
from .subject import Subject, losses
from .trace import GRADIENTS, OUTPUTS, SAVED, TEMPORARIES, Lifetime, Step, Trace, short_name

aten = torch.ops.aten
_DEVICE = torch.ops.prim.device.default
_ALIVE = -1
# Backward does these in place, to what is no view, except while a mode such as this one watches.
_IN_PLACE = (aten.add.Tensor, aten.scatter_add.default, aten.scatter.src, aten.index_add.default)


class Recorder(TorchDispatchMode):
    def __init__(self, device: torch.device, on_card: bool) -> None:
        super().__init__()
        self.device, self.on_card = device, on_card
        self.steps: list[Step] = []
        self.lives: list[Lifetime] = []
        self.overwritten: set[int] = set()  # ids of storages
        self._alive: dict[int, tuple[int, weakref.ref[Any]]] = {}  # by the storage's id
        self._modules = [0]
        self._node_modules: dict[int, int] = {}
        self._sums: list[tuple[int, int]] = []  # (step, the gradient that it adds to)

    def follow(self, module: nn.Module, number: int, likeness: Likeness) -> None:
        """Note when the module runs. Hooks would turn some of PyTorch's fast paths off."""

        def forward(inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            steps, lives = len(self.steps), len(self.lives)
            self._modules.append(number)
            try:
                result = inner(*args, **kwargs)
            finally:
                self._modules.pop()
            if module in likeness.layers:
                ops = (step.op for step in self.steps[steps:])
                sizes = (life.nbytes for life in self.lives[lives:])
                likeness.saw(number, args, kwargs, result, (*ops, *sizes))
            return result

        wrapper = functools.partial(forward, module.forward)
        vars(module)["forward"] = functools.update_wrapper(wrapper, module.forward)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is _DEVICE and type(args[0]) is FakeTensor:  # most calls, so spare the other modes
            return args[0].device
        result = op(*args, **(kwargs or {}))
        if op.namespace != "prim":
            self._record(op, args, tensor_leaves((args, kwargs)), tensor_leaves(result))
        return result

    def _record(
        self, op: Any, args: Any, inputs: list[torch.Tensor], results: list[torch.Tensor]
    ) -> None:
        module, node = self._modules[-1], running_node()
        if node is None or len(self._modules) > 1:
            self._node_modules.setdefault(nodes_made() - 1, module)
        else:
            module = self._node_modules.get(node, self.steps[-1].module if self.steps else 0)
        given = self._storages(inputs)
        new = {key: each for key, each in self._storages(results).items() if key not in given}
        if not (new or mutates(op)):
            return
        if mutates(op):
            self.overwritten.update(self._storages(results or inputs))
        now = len(self.steps)
        for key, storage in new.items():
            if key not in self._alive and (nbytes := storage.nbytes()):
                watcher = weakref.ref(storage, functools.partial(self._freed, key))
                self._alive[key] = len(self.lives), watcher
                nbytes += -nbytes % 512 if self.on_card else 0
                self.lives.append(Lifetime(module, nbytes, now, _ALIVE, TEMPORARIES))
        if node is not None and op in _IN_PLACE and view_base(inputs[0]) is inputs[0]:
            self._sums += [(now, index) for index in self.indices(inputs[:1])]
        workspace = workspaces.estimate(op, args, results, self.on_card) if new else 0
        self.steps.append(Step(short_name(op.overloadpacket.__name__), module, workspace))

    def _storages(self, tensors: Iterable[torch.Tensor]) -> dict[int, torch.UntypedStorage]:
        here = (t for t in tensors if t.layout == torch.strided and t.device == self.device)
        return {id(storage): storage for storage in (t.untyped_storage() for t in here)}

    def indices(self, tensors: Iterable[torch.Tensor]) -> list[int]:
        return [self._alive[key][0] for key in self._storages(tensors) if key in self._alive]

    def _freed(self, key: int, _: object) -> None:
        index, _ = self._alive.pop(key)
        self.lives[index] = self.lives[index]._replace(stop=len(self.steps))

    def trace(self, boundary: int, named: Mapping[str, Iterable[int]]) -> Trace:
        """`named` gives the category of some lifetimes, by their indices."""
        steps = tuple(self.steps) or (Step("return", 0),)
        categories = {i: name for name, each in named.items() for i in each}
        stops = [len(steps) if t.stop == _ALIVE else t.stop for t in self.lives]
        for now, index in self._sums:
            stops[index] -= stops[index] == now + 1
        lives = []
        for index, (life, stop) in enumerate(zip(self.lives, stops)):
            usual = SAVED if life.start < boundary < stop else TEMPORARIES
            lives.append(life._replace(stop=stop, category=categories.get(index, usual)))
        return Trace(steps, tuple(lives), boundary if self.steps else 1)


def record_step(subject: Subject) -> Trace:
    """Run one eager step, whose outputs are held to its end. This uses the subject up."""
    return holding_outputs(record_call(subject, subject.device.type == "cuda"))


def record_call(subject: Subject, on_card: bool) -> Trace:
    """As `record_step`, but beside a loss the other outputs are let go before backward."""
    recorder, likeness = Recorder(subject.device, on_card), Likeness(subject.model)
    for number, module in enumerate(subject.model.modules()):
        recorder.follow(module, number, likeness)
    with subject.faking(), recorder:
        outputs = subject.forward()
        boundary, returned = len(recorder.steps), recorder.indices(outputs)
        outputs = losses(outputs) or outputs
        subject.backward(outputs)
    subject.likes = list(likeness.found())
    weights = enumerate(subject.model.parameters())
    subject.only_read = {
        n for n, p in weights if id(p.untyped_storage()) not in recorder.overwritten
    }
    leaves = (*subject.model.parameters(), *subject.inputs)
    gradients = [leaf.grad for leaf in leaves if leaf.is_leaf and leaf.grad is not None]
    return recorder.trace(boundary, {OUTPUTS: returned, GRADIENTS: recorder.indices(gradients)})


def holding_outputs(trace: Trace) -> Trace:
    end = len(trace.steps)
    lives = (t._replace(stop=end) if t.category == OUTPUTS else t for t in trace.tensors)
    return Trace(trace.steps, tuple(lives), trace.boundary)
