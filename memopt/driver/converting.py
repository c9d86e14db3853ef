"""Keep a model under its cap through `to`, `half`, `cpu` and `cuda`, on it or any module round it.

Each tensor is converted as PyTorch would, and then sent to the host if the job needs that.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .. import compat
from ..host import blocks, jobs, pending
from ..host.residence import move
from ..ir import SNAPSHOT_BYTES
from .moving import data_of, weights_of
from .shares import Shares

Change = Callable[[torch.Tensor], torch.Tensor]


@functools.cache
def intercept() -> None:
    compat.memory.wrap_converting(_convert)


def _convert(apply: Callable[[Change], Any], module: nn.Module, change: Change) -> Any:
    if isinstance(change, _Conversion) or not jobs.living:
        return apply(change)
    reached = set(module.modules())
    with contextlib.ExitStack() as stack:
        for job in list(jobs.living):
            if (model := job.model()) is not None and not reached.isdisjoint(model.modules()):
                change = _Conversion(job, model, change)
                stack.enter_context(job.limited())
                stack.callback(change.finish)
        return apply(change)


class _Conversion:
    def __init__(self, job: jobs.Job, model: nn.Module, change: Change) -> None:
        self.job, self.model, self.change = job, model, change
        tensors = (*model.parameters(), *model.buffers())
        for each in model.parameters():
            pending.settle(each)
        self._ours = {id(each) for t in tensors for each in (t, t.grad) if each is not None}
        cost = sum(map(job.residence.cost, weights_of(model)))
        self._fullness = cost / Shares(job.nbytes).usable
        self._has_changed, self._leaves = False, job.streams

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self._ours:
            return self.change(tensor)
        if self._has_changed:
            blocks.release_idle()  # or the host would hold the model twice
        try:
            result = self.change(tensor)
        except torch.OutOfMemoryError:
            self._clear_the_card()
            result = self.change(tensor)
        old = {each.untyped_storage() for each in data_of(tensor)}
        if new := [each for each in data_of(result) if each.untyped_storage() not in old]:
            self._leaves |= self._fullness * result.itemsize > tensor.itemsize  # if all grow so
            self._clear_the_card()
        for each in new if self._leaves else ():
            if each.device == self.job.device and each.nbytes > SNAPSHOT_BYTES:
                move([each], to_host=True)
        return result

    def _clear_the_card(self) -> None:
        """So that the optimizer's state is on the host before its weights are."""
        if not self._has_changed:
            self._has_changed, self.job.residence.room = True, 0
            self.job.residence.shed()

    def finish(self) -> None:
        if self._has_changed:
            self.job.settle()
            for weight, known in self.job.residence.weights.items():
                for each in () if known.streams else (weight, weight.grad):
                    if each is not None and blocks.on_host(each):
                        move([each], to_host=False)
            self.job.settle()
            blocks.release_idle()
