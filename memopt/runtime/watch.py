"""Notice that a tensor has changed between forward and a backward that reads it.

Versions are enough for what eager's backward would read too. Recomputation reads more, and `.data`,
fused optimizers and NumPy write without touching a version. So forward takes fingerprints, and
backward compares them, once it has queued its first stage: the device then has work meanwhile.
"""

import functools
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
    shared = {view.storage for view in (*program.inputs, *outputs)}
    returned = {t for t in plan.schedule.lifetimes if t.role == "output"}
    as_in_eager = program.eager_saves - program.inlined
    for each in plan.schedule.instructions[plan.schedule.boundary + 1 :]:
        given = (s for s in each.op.reads if s not in each.reads or each.reads[s] in returned)
        read = frozenset(shared.intersection(given))
        since.append(Reads(read, read if each.recomputed else read - as_in_eager))
        if each.op.form is Form.DELIVERS:
            found[each.op.receiver], since = Reads.union(since), []
    return found


class Watch:
    """One call's tensors, and how they were when its forward ended."""

    def __init__(
        self, plan: Plan, take: Fingerprinter, tensors: Mapping[Storage, torch.Tensor]
    ) -> None:
        program, self.take, self.tensors = plan.schedule.program, take, tensors
        self.copied = frozenset(plan.snapshots)
        self.versions = {storage: compat.tensors.version(each) for storage, each in tensors.items()}
        # The host cannot wait inside the user's own CUDA graph. Its warm-up steps are watched.
        captured = program.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        self.steady = frozenset(() if captured else tensors) - program.mutated - program.tables
        self.before = functools.cache(take(self.steady, tensors))

    def check(self, reads: Reads) -> Callable[[], None]:
        """Raise if a version has moved. Returns a function that raises if a value has."""
        for storage in reads.every - self.copied:
            if compat.tensors.version(self.tensors[storage]) != self.versions[storage]:
                raise _changed(self.take.views[storage], storage in reads.recomputing)
        return self.compare(reads.recomputing - self.copied)

    def compare(self, storages: frozenset[Storage]) -> Callable[[], None]:
        views, before = self.take.views, self.before  # and not the tensors, which may now be freed
        now = self.take(storages & self.steady, self.tensors)

        def finish() -> None:
            for storage, value in now().items():
                if value != before()[storage]:
                    raise _changed(views[storage], True)

        return finish


def _changed(view: View, recomputing: bool) -> RuntimeError:
    message = (
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation since forward: a {view.dtype} tensor of shape {list(view.shape)}."
    )
    if recomputing:
        message += (
            " memopt recomputes part of forward from it. Change it, or step its optimizer, only "
            "after backward; or run forward again after the change."
        )
    return RuntimeError(message)
