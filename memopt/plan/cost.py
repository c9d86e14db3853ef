"""What an op costs: time from a roofline model, and workspace from a measurement.

Times only rank plans against each other. They are never measured, so equal inputs give equal plans.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ..ir import Form, Op, views_in
from ..kernels import launch
from ..rewrite.loops import kernel_of
from ..rewrite.sliced_calls import PARTS, Sliced
from . import link, workspace


class _Roofline(NamedTuple):
    bytes_per_second: float
    flops: dict[int, float]  # a second, by element size
    overhead: float  # seconds an op
    launch: float  # seconds that the host takes to issue one


# What an H100 sustains inside a training step, and the proportions of one CPU core.
_GPU = _Roofline(2.8e12, {2: 6.5e14, 4: 2.8e14, 8: 4e13}, 4e-6, 3.5e-5)
_CPU = _Roofline(5e9, {2: 5e10, 4: 8e10, 8: 3e10}, 2e-5, 0.0)


@dataclass(eq=False)
class Costs:
    device: torch.device
    triton: bool
    measure: bool = True  # whether library calls may be run to find their workspace
    # Nonzero to plan for CUDA graphs: the most that a replayed op may allocate for itself.
    graph_bytes: int = 0
    measure_below: float = math.inf  # bytes of operands; a larger call cannot be in the plan
    _seconds: dict[Op, float] = field(default_factory=dict)
    _workspace: dict[Op, int] = field(default_factory=dict)

    @property
    def alignment(self) -> int:
        """What the device's allocator rounds sizes up to."""
        return 512 if self.device.type == "cuda" else 64

    @property
    def _roofline(self) -> _Roofline:
        return _GPU if self.device.type == "cuda" else _CPU

    @property
    def link_bytes_per_second(self) -> float:
        can_measure = self.measure and self.device.type == "cuda"
        return link.measured(self.device) if can_measure else link.PCIE_5

    def issuing_seconds(self, ops: Sequence[Op]) -> float:
        launch = self._roofline.launch / (10 if self.graph_bytes else 1)
        return launch * sum(op.form is not Form.DELIVERS for op in ops)

    def total_seconds(self, ops: Sequence[Op]) -> float:
        """The device and the host work side by side, and the slower sets the pace."""
        working, issuing = sum(map(self.seconds, ops)), self.issuing_seconds(ops)
        return max(working, issuing) + 0.05 * min(working, issuing)

    def runs_in_triton(self, op: Op) -> bool:
        if not self.triton or op.form not in (Form.LOOP, Form.KERNEL):
            return False
        dtypes = [view.dtype for view in kernel_of(op)[1]]
        if op.form is Form.LOOP:
            dtypes += [statement.out.dtype for statement in op.body.statements]
        return launch.supports(dtypes)

    def seconds(self, op: Op) -> float:
        if op not in self._seconds:
            self._seconds[op] = self._estimate(op)
        return self._seconds[op]

    def _estimate(self, op: Op) -> float:
        if op.form in (Form.DELIVERS, Form.RETURNS):
            return 0.0
        roof = self._roofline
        if op.waits is not None:
            return roof.overhead + op.waits
        views = list(views_in([op.args, op.results]))
        moved = sum(min(view.nbytes, view.storage.nbytes) for view in views)
        if op.form is Form.LOOP:
            points = torch.Size(op.body.shape).numel()
            moved = sum(min(s.nbytes, 8 * points) for s in (*op.reads, *op.writes))
        moving = (moved + 2 * op.scratch) / roof.bytes_per_second
        if not op.flops:
            return roof.overhead + moving * (1 if op.form in (Form.LOOP, Form.KERNEL) else 1.5)
        computing = op.flops / roof.flops.get(views[0].dtype.itemsize, roof.flops[8])
        if isinstance(op.body, Sliced):  # each slice is launched, and then copied
            moving = 1.75 * moving + 4 * PARTS * roof.overhead
        return 2 * roof.overhead + max(moving, computing) + 0.25 * min(moving, computing)

    def workspace(self, op: Op) -> int:
        if op not in self._workspace:
            if op.form in (Form.LOOP, Form.KERNEL):
                found = 0 if self.runs_in_triton(op) else kernel_of(op)[0].reference_workspace
            else:
                operands = sum(view.nbytes for view in views_in([op.args, op.results]))
                fits = operands < self.measure_below or isinstance(op.body, Sliced)
                found = max(op.scratch, workspace.of(op, self.device, self.measure and fits))
            self._workspace[op] = found
        return self._workspace[op]
