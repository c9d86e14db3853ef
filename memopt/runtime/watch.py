"""Notice that a tensor has changed between forward and a backward that reads it.

Versions are enough for what eager's backward would read too. Recomputation reads more, and `.data`,
fused optimizers and NumPy write without touching a version. So forward takes fingerprints, and
backward compares them before it gives out any gradient.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch

from .. import compat
from ..ir import Form, Storage, View
from ..plan.plan import Plan
from .fingerprints import Fingerprinter


class Reads(NamedTuple):
    every: frozenset[Storage]
    recomputing: frozenset[Storage]  # those that are read to do a part of forward again

    @staticmethod
    def union(parts: Iterable["Reads"]) -> "Reads":
        return Reads(*(frozenset().union(*each) for each in zip(((), ()), *parts)))


def reads_by_delivery(plan: Plan, outputs: Iterable[View]) -> dict[int, Reads]:
    """For each gradient in turn, the inputs and outputs that are read since the one before."""
    program, found, since = plan.schedule.program, {}, []
    shared = {view.storage for view in (*program.inputs, *outputs)} - program.streamed
    returned = {t for t in plan.schedule.lifetimes if t.role == "output"}
    as_in_eager = program.eager_saves - program.inlined
    for each in plan.schedule.instructions[plan.schedule.boundary + 1 :]:
        given = (s for s in each.op.reads if s not in each.reads or each.reads[s] in returned)
        read = frozenset(shared.intersection(given))
        since.append(Reads(read, read if each.recomputed else read - as_in_eager))
        if each.op.form is Form.DELIVERS:
            found[each.op.receiver], since = Reads.union(since), []
    return found


class Comparison(NamedTuple):
    is_ready: Callable[[], bool]
    finish: Callable[[], None]  # waits for the device, and raises if a value has changed


class Watch:
    """One call's tensors, and how they were when its forward ended."""

    def __init__(
        self, plan: Plan, take: Fingerprinter, tensors: Mapping[Storage, torch.Tensor]
    ) -> None:
        program, self.take, self.tensors = plan.schedule.program, take, tensors
        self.copied = frozenset(plan.snapshots)
        self.versions = dict(zip(tensors, compat.tensors.versions(tensors.values())))
        self.homes = dict(zip(tensors, map(torch.Tensor.detach, tensors.values())))
        # The host cannot wait inside the user's own CUDA graph. Its warm-up steps are watched.
        captured = program.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        self.steady = frozenset(() if captured else tensors) - program.tables
        self.before = take(self.steady, tensors)

    def follow_copy(self, storage: Storage, copy: torch.Tensor) -> None:
        """Backward will read this in the tensor's place."""
        self.tensors, self.homes[storage] = {**self.tensors, storage: copy}, copy
        self.versions[storage] = compat.tensors.version(copy)

    def check(self, reads: Reads) -> Comparison:
        """Raise if a version has moved, and start to compare the values."""
        read = reads.every - self.copied
        for storage, version in zip(read, compat.tensors.versions([self.tensors[s] for s in read])):
            if version != self.versions[storage]:
                home = self.homes[storage]
                raise _changed(home.dtype, home.shape, storage in reads.recomputing)
        return self.compare(reads.recomputing - self.copied | self._moved(read))

    def _moved(self, storages: frozenset[Storage]) -> frozenset[Storage]:
        """Those whose `.data` was assigned. Eager may have saved a view of the old memory."""
        moved = []
        for storage in storages:
            now, home = self.tensors[storage], self.homes[storage]
            if now.device != home.device or not (now.is_set_to(home) or storage.nbytes == 0):
                forms = {(t.device, t.dtype, t.shape, t.stride()) for t in (now, home)}
                if len(forms) > 1 or storage not in self.steady:
                    raise _changed(home.dtype, home.shape, True)
                moved.append(storage)
        return frozenset(moved)

    def compare_all(self) -> Comparison:
        """For a backward that runs the whole forward again."""
        return self.compare(self.steady | self._moved(self.steady))

    def compare(self, storages: frozenset[Storage]) -> Comparison:
        # Not the tensors themselves, which may now be freed.
        shapes, before = {s: self.homes[s].shape for s in storages}, self.before
        views = self.take.views
        now = self.take(storages & self.steady, self.tensors)

        def finish() -> None:
            for storage, value in now.values.items():
                if value != before.values[storage]:
                    raise _changed(views[storage].dtype, shapes[storage], True)

        return Comparison(now.have_arrived, finish)


def _changed(dtype: torch.dtype, shape: torch.Size, recomputing: bool) -> RuntimeError:
    message = (
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation since forward: a {dtype} tensor of shape {list(shape)}."
    )
    if recomputing:
        message += (
            " memopt recomputes part of forward from it. Change it, or step its optimizer, only "
            "after backward; or run forward again after the change. What the model itself updates, "
            "such as a codebook, belongs in a buffer."
        )
    return RuntimeError(message)
