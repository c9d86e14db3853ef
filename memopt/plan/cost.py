"""What an op costs on a machine: time from a roofline model, and workspace from a trial.

Times only rank plans against each other. They are never measured, so equal inputs give equal plans.
"""

import math
from collections.abc import Sequence

from ..ir import Form, Op, Storage, hint
from ..kernels import product_work
from .machine import Machine

_INSTRUCTION = 24  # the tensor cores' flops that take as long
_DOUBT = 1.05  # our own product must be clearly faster than the library's


def side_by_side(working: float, issuing: float) -> float:
    """The seconds that the device and the host take together. The slower sets the pace."""
    return max(working, issuing) + 0.05 * min(working, issuing)


class Costs:
    def __init__(
        self, machine: Machine, may_replay: bool = False, largest_trial: float = math.inf
    ) -> None:
        """If the plan `may_replay` CUDA graphs, a launch is priced as if most were in those.

        A call is tried out only if its operands are smaller than `largest_trial`.
        """
        self.machine, self.roofline = machine, machine.roofline()
        self.may_replay, self.largest_trial = may_replay, largest_trial
        self._seconds: dict[Op, float] = {}
        self._workspace: dict[Op, int] = {}
        self._at_hints: dict[Op, Op] = {}

    def _plain(self, op: Op) -> Op:
        if op not in self._at_hints:
            self._at_hints[op] = op.at_hints()
        return self._at_hints[op]

    def issuing_seconds(self, ops: Sequence[Op]) -> float:
        launch = self.roofline.launch / (5 if self.may_replay else 1)
        return launch * sum(op.form is not Form.DELIVERS for op in ops)

    def total_seconds(self, ops: Sequence[Op], working: float = 0, launches: int = 0) -> float:
        """`working` and `launches` are the seconds and the launches beyond the ops' own."""
        working += sum(map(self.seconds, ops))
        issuing = self.issuing_seconds(ops) * (1 + launches / max(1, len(ops)))
        return side_by_side(working, issuing)

    def in_triton(self, op: Op) -> bool:
        return self.machine.triton and op.kind.in_triton(self._plain(op))

    def seconds(self, op: Op) -> float:
        if op not in self._seconds:
            self._seconds[op] = self._estimate(self._plain(op))
        return self._seconds[op]

    def _estimate(self, op: Op) -> float:
        if op.form in (Form.DELIVERS, Form.RETURNS):
            return 0.0
        roof, kind = self.roofline, op.kind
        if kind.link_bytes is not None:
            return roof.overhead + kind.link_bytes(op) / roof.link_bytes_per_second
        if op.nest.products:
            return self._with_products(product_work.work(kind.run(op)[0].loop))
        moving = (moved_bytes(op) + 2 * kind.scratch(op)) / roof.bytes_per_second
        if instructions := kind.instructions(op):
            return roof.overhead + math.hypot(moving, _INSTRUCTION * instructions / roof.flops[2])
        if not (flops := kind.flops(op)):
            return roof.overhead + moving * (1 if op.form in (Form.LOOP, Form.KERNEL) else 1.5)
        computing = flops / roof.flops.get(op.operands[0].dtype.itemsize, roof.flops[8])
        if kind.slices > 1:  # each is launched, and then copied
            moving = 1.75 * moving + 4 * kind.slices * roof.overhead
        return 2 * roof.overhead + max(moving, computing) + 0.25 * min(moving, computing)

    def _with_products(self, work: product_work.Work) -> float:
        roof = self.roofline
        moving, computing = work.nbytes / roof.bytes_per_second, work.flops / roof.flops[2]
        return 2 * roof.overhead + _DOUBT * (moving**4 + computing**4) ** 0.25

    def workspace(self, op: Op) -> int:
        if op not in self._workspace:
            plain = self._plain(op)
            found = 0 if self.in_triton(op) else op.kind.workspace(plain, self._measured)
            self._workspace[op] = max(op.kind.scratch(plain), found)
        return self._workspace[op]

    def _measured(self, op: Op) -> int | None:
        trials = self.machine.trials
        return trials.workspace(op) if trials and operand_bytes(op) < self.largest_trial else None


def moved_bytes(op: Op) -> int:
    """A loop may touch only a slice of a storage, and of one with a window only that."""
    if op.form is not Form.LOOP:
        return sum(min(view.nbytes, view.storage.nbytes) for view in op.operands)
    refs = {ref for each in op.nest.statements for ref in (*each.inputs, each.out)}
    points, touched = math.prod(op.nest.shape), dict[Storage, int]()
    for ref in refs:
        if ref.storage is not None:
            touched[ref.storage] = touched.get(ref.storage, 0) + points * ref.dtype.itemsize
    stored = {*op.reads, *op.writes}
    return sum(min(s.nbytes, nbytes) for s, nbytes in touched.items() if s.window or s in stored)


def operand_bytes(op: Op) -> int:
    return sum(hint(view.nbytes) for view in op.operands)
