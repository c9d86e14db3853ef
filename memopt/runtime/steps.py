"""Write one step of a plan as lines of Python.

Arena tensors are addresses, made into views only for ATen. The rest are variables, deleted at their
last use.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .. import compat
from .. import strides as layouts
from ..ir import Form, Op, Step, Storage, Tensor, View
from ..kernels import launch
from ..plan.plan import Plan
from ..rewrite.loops import kernel_of


class Variable(NamedTuple):
    name: str
    holds: View  # what the tensor in it looks like; other views are made from it


def conform(tensor: torch.Tensor | None, view: View) -> torch.Tensor | None:
    """The tensor in the layout that was planned, which a library is free not to choose."""
    if tensor is None or tensor.shape != view.shape:
        if view.numel > 2:  # placeholders in attention's results vary harmlessly
            raise RuntimeError(f"memopt expected {view.storage} to have shape {view.shape}")
        return tensor
    if layouts.same_layout(view.shape, tensor.stride(), view.strides):
        return tensor
    fresh = torch.empty_strided(view.shape, view.strides, dtype=tensor.dtype, device=tensor.device)
    return fresh.copy_(tensor)


def flat_view(storage: Storage, dtype: torch.dtype) -> View:
    return View(storage, dtype, (storage.nbytes // dtype.itemsize,), (1,))


def dtype_written(op: Op, storage: Storage) -> torch.dtype:
    views = kernel_of(op)[1] if op.form is Form.LOOP else op.results
    return next(view.dtype for view in views if view is not None and view.storage is storage)


def arena_name(dtype: torch.dtype) -> str:
    return "arena_" + str(dtype).removeprefix("torch.")


class StepWriter:
    def __init__(self, plan: Plan, given: Sequence[View]) -> None:
        """`given` describes the list that the code is passed: inputs, and perhaps saved tensors."""
        self.plan, self.costs = plan, plan.problem.costs
        self.device = self.costs.device
        self.direct = self.costs.triton and self.device.type == "cuda" and not launch.interpreting()
        self.given = {v.storage: Variable(f"given[{i}]", v) for i, v in enumerate(given)}
        self.offsets = {t: buffer.offset for buffer in plan.buffers for t in buffer.tenants}
        self.moved_inputs: dict[Storage, int] = {}  # now read from a copy in the arena
        self.variables: dict[Tensor, Variable] = {}
        self.names: dict[str, Any] = {"empty": torch.empty, "conform": conform}
        self.launches: dict[str, launch.Launch] = {}
        self.lines: list[str] = []
        self.dtypes: set[torch.dtype] = set()  # in which the lines view the arena

        schedule = plan.schedule
        self.last_use = {t: t.start for t in schedule.tensors}
        for now, step in enumerate(schedule.steps):
            self.last_use |= dict.fromkeys(step.reads.values(), now)
        self.tangent_of = {v.storage: i for i, v in schedule.program.tangents.items()}

    def constant(self, value: Any) -> str:
        name = f"c{len(self.names)}"
        self.names[name] = value
        return name

    def argument(self, value: Any, step: Step) -> str:
        if isinstance(value, View):
            return self.tensor(value, step)
        if type(value) in (list, tuple) or isinstance(value, list):
            return "(" + "".join(self.argument(item, step) + ", " for item in value) + ")"
        return repr(value) if value is None or type(value) in (bool, int) else self.constant(value)

    def home(self, storage: Storage, step: Step) -> Variable | int:
        tensor = step.writes.get(storage) or step.reads.get(storage)
        if storage in self.moved_inputs:
            return self.moved_inputs[storage]
        if storage.replaces or tensor is None:
            return self.given[storage.replaces or storage]
        return self.offsets[tensor] if tensor in self.offsets else self.variables[tensor]

    def tensor(self, view: View, step: Step) -> str:
        home = self.home(view.storage, step)
        geometry = f"{view.shape}, {view.strides}"
        if isinstance(home, int):
            self.dtypes.add(view.dtype)
            offset = home // view.dtype.itemsize + view.offset
            return f"{arena_name(view.dtype)}.as_strided({geometry}, {offset})"
        name, holds = home
        if view.dtype != holds.dtype:
            size = holds.storage.nbytes // holds.dtype.itemsize
            name = f"{name}.as_strided(({size},), (1,)).view({self.constant(view.dtype)})"
        elif (view.shape, view.strides, view.offset) == (holds.shape, holds.strides, 0):
            return name
        shift = f", {name}.storage_offset() + {view.offset}" if view.offset else ""
        return f"{name}.as_strided({geometry}{shift})"

    def pointer(self, view: View, step: Step) -> str:
        home, shift = self.home(view.storage, step), view.offset * view.dtype.itemsize
        if isinstance(home, int):
            return f"base + {home + shift}"
        return f"{home.name}.data_ptr()" + (f" + {shift}" if shift else "")

    def allocate(self, step: Step) -> None:
        for storage, tensor in step.writes.items():
            if tensor in self.offsets or storage.replaces:
                continue
            if tensor.overwrites is not None:
                name, holds = self.variables[tensor.overwrites]
                self.variables[tensor] = Variable(name, dataclasses.replace(holds, storage=storage))
                continue
            holds = flat_view(storage, dtype_written(step.op, storage))
            dtype, device = self.constant(holds.dtype), self.constant(storage.device)
            name = self.declare(tensor, holds)
            self.lines.append(f"{name} = empty({holds.numel}, dtype={dtype}, device={device})")

    def declare(self, tensor: Tensor, holds: View) -> str:
        self.variables[tensor] = Variable(f"t{len(self.variables)}", holds)
        return self.variables[tensor].name

    def call(self, step: Step, *extra: str) -> str:
        op = step.op
        arguments = [self.argument(arg, step) for arg in op.args]
        arguments += [f"{key}={self.argument(value, step)}" for key, value in op.kwargs.items()]
        return (
            f"{self.constant(compat.operators.direct(op.body))}({', '.join([*arguments, *extra])})"
        )

    def allocating_call(self, step: Step) -> None:
        results = step.op.results
        call = self.call(step)
        names = ["_" if v is None else self.declare(step.writes[v.storage], v) for v in results]
        self.lines.append(f"{', '.join(names) or '_'} = {call}")
        if "_" in names:
            self.lines.append("del _")
        for name, view in zip(names, results):
            if (
                view is not None
                and self.last_use[step.writes[view.storage]] > step.writes[view.storage].start
            ):
                differs = f"{name} is None or {name}.stride() != {view.strides}"
                self.lines.append(f"if {differs}: {name} = conform({name}, {self.constant(view)})")

    def kernel(self, step: Step) -> None:
        kernel, views = kernel_of(step.op)
        if self.direct and self.costs.runs_in_triton(step.op):
            name = f"k{len(self.launches)}"
            self.launches[name] = kernel.launch()
            self.lines.append(f"{name}(stream, {', '.join(self.pointer(v, step) for v in views)})")
            return
        tensors = ", ".join(self.tensor(view, step) for view in views)
        if self.costs.runs_in_triton(step.op):
            self.lines.append(
                f"{self.constant(launch.run)}({self.constant(kernel.launch())}, {tensors})"
            )
        else:
            self.lines.append(f"{self.constant(kernel.reference)}({tensors})")

    def fetch_tangents(self, step: Step) -> None:
        for storage, tensor in step.reads.items():
            if storage in self.tangent_of and tensor not in self.variables:
                output = self.tangent_of[storage]
                view = self.plan.schedule.program.tangents[output]
                self.lines.append(f"while {output} not in tangents: yield None")
                name = self.declare(tensor, view)
                self.lines.append(
                    f"{name} = conform(tangents.pop({output}), {self.constant(view)})"
                )

    def step(self, now: int) -> None:
        step = self.plan.schedule.steps[now]
        op = step.op
        self.fetch_tangents(step)
        if op.form is Form.ALLOCATES:
            self.allocating_call(step)
        elif op.form is Form.DELIVERS:
            # A new tensor object, which autograd may keep as `.grad` without copying it.
            gradient = self.tensor(op.args[0], step)
            self.lines.append(f"yield {op.body}, {gradient}.detach()")
        else:
            self.allocate(step)
            if op.form is Form.FILLS:
                out = self.argument(op.results if len(op.results) > 1 else op.results[0], step)
                self.lines.append(self.call(step, f"out={out}"))
            else:
                self.kernel(step)
        self.lines[-1] += f"  # {op.name!a} in {op.origin.path!a}"
        successors = {tensor.overwrites for tensor in step.writes.values()}
        for tensor in (*step.reads.values(), *step.writes.values()):
            if (
                tensor in self.variables
                and self.last_use[tensor] == now
                and tensor not in successors
            ):
                self.lines.append(f"del {self.variables[tensor].name}")
