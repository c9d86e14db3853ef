"""What is known about one call of an optimized model while it runs."""

import contextlib
import functools
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch import nn

from .. import compat, host_memory
from ..capture.sizes import Given
from ..compat.dynamo import Judge, Obstacle
from ..compat.variants import History
from ..ir import Values
from ..runtime.forward import Forward
from .glue import Glue
from .graph import Graph
from .planned import Site
from .runner import Runner

Line = tuple[str, int]
Faking = Callable[[], contextlib.AbstractContextManager[Any]]


class EndOfRehearsal(BaseException):
    """Raised at the point where the model would start to run."""


@dataclass
class Attempt:
    """To trace a frame."""

    history: History
    may_leave_open: bool  # sizes that have changed
    is_second: bool  # it could not be traced with those open
    left_open: bool = False


@dataclass
class Call:
    run: Callable[[Graph, Sequence[Any], "Call"], Any]  # runs each graph
    judge: Judge  # says which frames are traced
    glue: Glue
    number: int  # among the model's calls
    module: nn.Module | None = None
    arguments: Any = None
    rehearsal: bool = False  # made by `optimize`: nothing is counted, saved or left changed
    minds_gradients: bool = False  # its budget has a limit, which earlier steps' count towards
    follows_sums: bool = False  # the last call found some, so those after this one will too
    capped: bool = False  # one plan serves whether or not there are any
    may_run: bool = True  # in a rehearsal, as far as graph breaks require
    faking: Faking | None = None  # for a rehearsal on fake tensors: enters their mode

    sites: list[Site] = field(default_factory=list)  # the planned graphs, in their order
    sizes: list[Values] = field(default_factory=list)  # of each site
    turns: Counter[Runner] = field(default_factory=Counter)
    eager: dict[str, Line] = field(default_factory=dict)  # by reason
    whole: bool = False  # one graph does all of it

    traced: dict[CodeType, int] = field(default_factory=dict)  # frames, with their variants before
    glue_frames: set[CodeType] = field(default_factory=set)  # that ran as they are
    attempt: Attempt | None = None  # the latest
    obstacles: list[Obstacle] = field(default_factory=list)  # why some code ran between graphs
    breaks: list[Obstacle] = field(default_factory=list)
    own_nodes: list[range] = field(default_factory=list)  # autograd's numbers for planned graphs'
    last_nodes: list[Any] = field(default_factory=list)  # autograd nodes that fed planned graphs
    unplanned_bytes: int = 0  # of the tensors that eager graphs and layers took or made
    ran_layers: bool = False  # outside every graph
    saved_between: int = 0  # bytes, by the code between graphs
    handed_on: int = 0  # the most bytes of `results` that were alive when a graph started
    results: weakref.WeakSet[torch.UntypedStorage] = field(default_factory=weakref.WeakSet)
    forwards: weakref.WeakSet[Forward] = field(default_factory=weakref.WeakSet)  # of its graphs

    undo: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)
    weights: list[tuple[torch.Tensor, torch.Tensor]] | None = None  # each with its old value

    def next_site(self, runner: Runner, inputs: Sequence[torch.Tensor]) -> Site:
        expected = self.follows_sums and runner.graph.whole and bool(runner.program.tangents)
        found = self.minds_gradients and runner.finds_gradients(inputs)
        accumulates = self.capped or expected or found
        return Site(runner, self.turns[runner], runner.pattern, accumulates)

    def reaches(self, runner: Runner, given: Given) -> Site:
        self.sites.append(self.next_site(runner, given.tensors))
        self.sizes.append(given.values)
        self.turns[runner] += 1
        return self.sites[-1]

    def is_light(self, weight: float) -> bool:
        return self.glue.is_light(weight, self.mode, self.module)

    def starts_running(self) -> None:
        """It is not one graph, so the model's own code will run, and may write to its weights."""
        if not self.may_run:
            raise EndOfRehearsal
        if self.rehearsal and self.module is not None and self.weights is None:
            weights = [p.data for p in self.module.parameters() if compat.tensors.is_plain(p)]
            if 2 * sum(weight.nbytes for weight in weights) > host_memory.available():
                raise EndOfRehearsal  # the first real call finds the graphs instead
            self.weights = [(w, w.to("cpu", copy=True)) for w in weights if not w.is_meta]

    @functools.cached_property
    def mode(self) -> Hashable:
        return torch.is_grad_enabled(), self.module is not None and self.module.training

    @functools.cached_property
    def tensors(self) -> list[torch.Tensor]:
        return [x for x in compat.tensors.leaves(self.arguments) if isinstance(x, torch.Tensor)]

    @functools.cached_property
    def shapes(self) -> tuple[torch.Size, ...]:
        return tuple(torch.Size() if x.is_nested else x.shape for x in self.tensors)

    @property
    def signature(self) -> Hashable:
        return self.mode, self.shapes

    @property
    def size(self) -> int:
        return sum(shape.numel() for shape in self.shapes)


_calls = threading.local()


def current() -> Call:
    return _calls.current


def in_a_call() -> bool:
    return getattr(_calls, "active", False)


@contextlib.contextmanager
def making(call: Call | None) -> Iterator[None]:
    """None stands for a call that runs eagerly."""
    outer = getattr(_calls, "current", None), in_a_call()
    _calls.current, _calls.active = call or outer[0], True
    try:
        yield
    finally:
        _calls.current, _calls.active = outer


def user_line() -> Line:
    """The innermost caller that is neither memopt nor PyTorch."""
    frame, libraries = sys._getframe(), (*compat.callers.LIBRARIES, contextlib.__file__)
    while frame.f_back and frame.f_code.co_filename.startswith(libraries):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno
