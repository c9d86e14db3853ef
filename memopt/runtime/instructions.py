"""Write one instruction of a plan as lines of Python.

Arena tensors are addresses, made into views only for ATen. The rest are variables, deleted at their
last use. Whatever depends on symbolic sizes is an entry of the table `n`, and buffers start `at`.
"""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .. import compat
from ..ir import Form, Instruction, Lifetime, Op, Storage, View, varies
from ..ir import strides as layouts
from ..ir.formulas import Formulas
from ..kernels import launch
from ..ops.housekeeping import COPY_OUT
from ..plan.plan import Plan
from .arena_views import ArenaViews


class Variable(NamedTuple):
    name: str
    holds: View  # what the tensor in it looks like; other views are made from it


@dataclasses.dataclass(frozen=True)
class Stacked:
    """The offset of a buffer, where that depends on the call's sizes."""

    buffer: int


Offset = int | Stacked


def conform(
    tensor: torch.Tensor | None, view: View, for_kernels: bool = False
) -> torch.Tensor | None:
    """The tensor in the layout that was planned, which a library is free not to choose.

    Tracing also mistakes some dtypes. Other library calls want the real one, but not our kernels.
    """
    if tensor is None or tensor.shape != view.shape:
        if view.numel > 2:  # placeholders in attention's results vary harmlessly
            raise RuntimeError(f"memopt expected {view.storage} to have shape {view.shape}")
        return tensor
    dtype = view.dtype if for_kernels else tensor.dtype
    if dtype is tensor.dtype and layouts.same_layout(view.shape, tensor.stride(), view.strides):
        return tensor
    fresh = torch.empty_strided(view.shape, view.strides, dtype=dtype, device=tensor.device)
    return fresh.copy_(tensor)


def dtype_written(op: Op, storage: Storage) -> torch.dtype:
    views = op.kind.run(op)[1] if op.form is Form.LOOP else op.results
    return next(view.dtype for view in views if view is not None and view.storage is storage)


def arena_name(dtype: torch.dtype) -> str:
    return "arena_" + str(dtype).removeprefix("torch.")


def _fills_its_storage(view: View) -> bool:
    whole = not varies(view) and view.nbytes == view.storage.size and not view.offset
    return whole and layouts.is_dense(view.shape, view.strides)


class InstructionWriter:
    def __init__(self, plan: Plan, given: Sequence[View]) -> None:
        """`given` describes the list that the code is passed: inputs, and perhaps saved tensors."""
        self.plan, self.device = plan, plan.schedule.program.device
        self.direct = plan.triton and self.device.type == "cuda" and not launch.interpreting()
        self.given = {v.storage: Variable(f"given[{i}]", v) for i, v in enumerate(given)}
        self.symbolic = plan.schedule.program.symbolic
        self.formulas = Formulas(plan.schedule.program.symbols)
        self.offsets: dict[Lifetime, Offset] = {
            life: Stacked(index) if self.symbolic else buffer.offset
            for index, buffer in enumerate(plan.buffers)
            for life in buffer.tenants
        }
        self.moved_inputs: dict[Storage, int] = {}  # now read from a copy in the arena
        self.variables: dict[Lifetime, Variable] = {}
        self.names: dict[str, Any] = {"empty_strided": torch.empty_strided, "conform": conform}
        self.launches: dict[str, launch.Launch] = {}
        self.lines: list[str] = []
        self.loop_start = 0  # the first line inside the latest `for`
        self.dtypes: set[torch.dtype] = set()  # in which the lines view the arena
        self.views = self.names["views_of"] = ArenaViews(self.device)
        # On the CPU an arena seldom comes back at the same address.
        steady = self.device.type == "cuda" or bool(plan.stretches)
        self.remembers_views = steady and not self.symbolic

        schedule = plan.schedule
        self.current: Instruction = schedule.instructions[0]  # the one being written
        self.last_use = {t: t.start for t in schedule.lifetimes}
        for now, instruction in enumerate(schedule.instructions):
            self.last_use |= dict.fromkeys(instruction.reads.values(), now)
        kernels = (each for each in schedule.instructions if each.in_triton)
        self.read_by_kernels = {life for each in kernels for life in each.reads.values()}
        deliveries = (each for each in schedule.instructions if each.op.form is Form.DELIVERS)
        self.gradients = {t: each.op.args[0] for each in deliveries for t in each.reads.values()}
        self.tangent_of = {v.storage: i for i, v in schedule.program.tangents.items()}

    def number(self, value: Any) -> str:
        """Of a number, or a tuple of them."""
        return self.constant(value) if self.symbolic and varies(value) else repr(value)

    def shifted(self, home: Offset, shift: int, unit: int = 1) -> str:
        """A place in the arena, in units of so many bytes."""
        if isinstance(home, int):
            return repr(home // unit + shift)
        start = f"at[{home.buffer}]" + f" // {unit}" * (unit > 1)
        return start if shift == 0 else f"{start} + {self.number(shift)}"

    def constant(self, value: Any) -> str:
        """A name by which the code can use a value."""
        if self.symbolic and varies(value):
            return f"n[{self.formulas.add(value)}]"
        word = (
            re.sub(r"\W.*|^_+", "", getattr(value, "__name__", "")) or type(value).__name__.lower()
        )
        name = f"{word}_{len(self.names)}"
        self.names[name] = compat.operators.direct(value)
        return name

    def argument(self, value: Any) -> str:
        if isinstance(value, View):
            return self.tensor(value)
        if type(value) in (list, tuple) or isinstance(value, list):
            return "(" + "".join(self.argument(item) + ", " for item in value) + ")"
        return repr(value) if value is None or type(value) in (bool, int) else self.constant(value)

    def home(self, storage: Storage) -> Variable | Offset:
        life = self.current.writes.get(storage) or self.current.reads.get(storage)
        if storage in self.moved_inputs:
            return self.moved_inputs[storage]
        if storage.replaces or life is None:
            return self.given[storage.replaces or storage]
        return self.offsets[life] if life in self.offsets else self.variables[life]

    def in_whole(self, view: View, unit: int) -> tuple[View, str]:
        """A window's view as one of the whole, and what a trip adds to it, in units of bytes."""
        if view.storage.window is None:
            return view, ""
        whole, start, stride = view.storage.window
        offset = view.offset + start // view.dtype.itemsize
        moved = f" + trip * {self.number(stride // unit)}" if stride else ""
        return dataclasses.replace(view, storage=whole, offset=offset), moved

    def tensor(self, view: View) -> str:
        view, moved = self.in_whole(view, view.dtype.itemsize)
        home = self.home(view.storage)
        geometry = f"{self.number(view.shape)}, {self.number(view.strides)}"
        if not isinstance(home, Variable):
            kind = self.current.op.kind
            if self.remembers_views and (kind.graph_safe or kind is COPY_OUT) and not moved:
                return self.remembered(view, home)
            self.dtypes.add(view.dtype)
            offset = self.shifted(home, view.offset, view.dtype.itemsize)
            return f"{arena_name(view.dtype)}.as_strided({geometry}, {offset}{moved})"
        name, holds = home
        if view.dtype != holds.dtype:
            size = self.number(holds.storage.size // holds.dtype.itemsize)
            name = f"{name}.as_strided(({size},), (1,)).view({self.constant(view.dtype)})"
        elif (view.shape, view.strides, view.offset, moved) == (holds.shape, holds.strides, 0, ""):
            return name
        shift = f" + {self.number(view.offset)}" * (view.offset != 0) + moved
        return f"{name}.as_strided({geometry}{shift and f', {name}.storage_offset(){shift}'})"

    def remembered(self, view: View, home: Offset) -> str:
        """A view of the arena that is not made anew in each call."""
        assert isinstance(home, int)
        offset = home // view.dtype.itemsize + view.offset
        return f"views[{self.views.add(view.dtype, view.shape, view.strides, offset)}]"

    def pointer(self, view: View) -> str:
        view, moved = self.in_whole(view, 1)
        home, shift = self.home(view.storage), view.offset * view.dtype.itemsize
        if not isinstance(home, Variable):
            return f"base + {self.shifted(home, shift)}{moved}"
        return f"{home.name}.data_ptr()" + f" + {self.number(shift)}" * (shift != 0) + moved

    def allocate(self) -> None:
        for storage, life in self.current.writes.items():
            if life in self.offsets or storage.replaces:
                continue
            if life.overwrites is not None:
                name, holds = self.variables[life.overwrites]
                self.variables[life] = Variable(name, dataclasses.replace(holds, storage=storage))
                continue
            holds = storage.flat(dtype_written(self.current.op, storage))
            dtype, device = self.constant(holds.dtype), self.constant(storage.device)
            gradient = self.gradients.get(life)
            if gradient and gradient.dtype is holds.dtype and _fills_its_storage(gradient):
                holds = gradient
            name, shape = self.declare(life, holds), self.number(holds.shape)
            layout = f"{shape}, {self.number(holds.strides)}, dtype={dtype}, device={device}"
            self.lines.append(f"{name} = empty_strided({layout})")

    def declare(self, life: Lifetime, holds: View) -> str:
        self.variables[life] = Variable(f"t{len(self.variables)}", holds)
        return self.variables[life].name

    def call(self, now: int, *extra: str, targets: Sequence[View | None] = ()) -> str:
        """One that borrows from the arena leaves its results in the `targets`."""
        op = self.current.op
        arguments = [self.argument(arg) for arg in op.args]
        arguments += [f"{key}={self.argument(value)}" for key, value in op.kwargs.items()]
        run, given = self.constant(op.kind.run), ", ".join([*arguments, *extra])
        if holes := self.plan.loans.get(now):
            return f"lend(arena, {holes}, {self.argument(targets)}, {run}, {given})"
        return f"{run}({given})"

    def allocating_call(self, now: int) -> None:
        made = self.current.op.results
        housed = [v if v and self.current.writes[v.storage] in self.offsets else None for v in made]
        results = [None if home else view for view, home in zip(made, housed)]
        call = self.call(now, targets=housed)
        names = [
            "_" if v is None else self.declare(self.current.writes[v.storage], v) for v in results
        ]
        listed = "," * (now in self.plan.loans)
        self.lines.append(f"{', '.join(names) or '_'}{listed} = {call}")
        if "_" in names:
            self.lines.append("del _")
        for name, view in zip(names, results):
            life = view and self.current.writes[view.storage]
            if view and life and self.last_use[life] > life.start:
                differs = f"{name} is None or {name}.stride() != {self.number(view.strides)}"
                arguments = f"{name}, {self.constant(view)}"
                if life in self.read_by_kernels:
                    differs += f" or {name}.dtype is not {self.constant(view.dtype)}"
                    arguments += ", True"
                self.lines.append(f"if {differs}: {name} = conform({arguments})")

    def kernel(self) -> None:
        kernel, views = self.current.op.kind.run(self.current.op)
        if self.direct and self.current.in_triton:
            name = f"kernel{len(self.launches)}"
            self.launches[name] = kernel.launch()
            sizes = [self.constant(launch.sizes(self.launches[name]))] if self.symbolic else []
            self.lines.append(f"{name}({', '.join([*sizes, 'stream', *map(self.pointer, views)])})")
            return
        tensors = ", ".join(self.tensor(view) for view in views)
        if self.current.in_triton:
            self.lines.append(
                f"{self.constant(launch.run)}({self.constant(kernel.launch())}, {tensors})"
            )
        else:
            self.lines.append(f"{self.constant(kernel)}.reference({tensors})")

    def fetch_tangents(self) -> None:
        for storage, life in self.current.reads.items():
            if storage in self.tangent_of and life not in self.variables:
                output = self.tangent_of[storage]
                view = self.plan.schedule.program.tangents[output]
                self.lines.append(f"while {output} not in tangents: yield None")
                name = self.declare(life, view)
                self.lines.append(
                    f"{name} = conform(tangents.pop({output}), {self.constant(view)})"
                )

    def unshared(self, view: View, now: int) -> str:
        """A tensor that no variable holds, which autograd may keep as `.grad` without a copy."""
        tensor, life = self.tensor(view), self.current.reads.get(view.storage)
        if life and tensor.isidentifier() and self.last_use[life] == now:
            writer = self.plan.schedule.instructions[life.start].op
            if writer.form in (Form.LOOP, Form.KERNEL, Form.FILLS) or writer.kind is COPY_OUT:
                return f"({tensor}, {tensor} := None)[0]"
        return f"{tensor}.detach()"

    def write(self, now: int) -> None:
        self.current = self.plan.schedule.instructions[now]
        op = self.current.op
        self.fetch_tangents()
        if op.form is Form.TILES:
            self.lines.append("")
            self.allocate()
        elif op.form is Form.REPEATS:
            self.lines.append(f"for trip in range({self.number(op.args[0])}):")
            self.loop_start = len(self.lines)
        elif op.form is Form.ENDS:
            self.lines[self.loop_start :] = [
                f"    {line}" for line in self.lines[self.loop_start :]
            ]
            self.lines.append("")
        elif op.form is Form.ALLOCATES:
            self.allocating_call(now)
        elif op.form is Form.DELIVERS:
            self.lines.append(f"yield {op.receiver}, {self.unshared(op.args[0], now)}")
        else:
            self.allocate()
            if op.form is Form.FILLS:
                out = self.argument(op.results if len(op.results) > 1 else op.results[0])
                self.lines.append(self.call(now, f"out={out}"))
            else:
                self.kernel()
        self.lines[-1] += "  " * bool(self.lines[-1]) + f"# {op.name!a} in {op.origin.path!a}"
        successors = {life.overwrites for life in self.current.writes.values()}
        for life in (*self.current.reads.values(), *self.current.writes.values()):
            if life in self.variables and self.last_use[life] == now and life not in successors:
                self.lines.append(f"del {self.variables[life].name}")
