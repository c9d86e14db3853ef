"""Write a plan as Python: a function for forward, and a generator for backward.

The generator yields `(receiver, gradient)` as each is ready, or None while it waits for a tangent.
A stretch that a CUDA graph may replay is a function of its own.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .. import compat
from ..ir import Storage, Values, View
from ..kernels import launch
from ..plan.plan import Plan
from . import arena
from .cuda_graphs import CudaGraphs
from .instructions import InstructionWriter, Offset, arena_name, dtype_written


class Saved(NamedTuple):
    """Where backward finds a storage that forward left: in a variable, or else in the arena."""

    holds: View
    slot: int | None
    offset: Offset


class Writer(InstructionWriter):
    def __init__(self, plan: Plan, given: Sequence[View]) -> None:
        super().__init__(plan, given)
        self.names |= {
            "lease": arena.lease,
            "lend": arena.lend,
            "raw_stream": compat.cuda.raw_stream,
            "device": self.device,
        }
        self.saved: dict[Storage, Saved] = {}
        self.stretches = {stretch.start: stretch for stretch in plan.stretches}
        self.definitions: list[str] = []
        self.replays: list[tuple[str, int]] = []  # each CUDA graph's function, and its trip

        # A CUDA graph needs fixed addresses, so there the copies of small inputs follow the arena.
        self.arena_bytes = plan.arena_bytes
        self.snapshots: dict[Storage, int] = {}
        for storage, size in plan.snapshots.items() if self.stretches else ():
            if storage.device == self.device and storage.nbytes:
                self.snapshots[storage] = self.arena_bytes
                self.arena_bytes += size
        self.in_backward = False

    def instructions(self, start: int, stop: int) -> None:
        while start < stop:
            stretch = self.stretches.get(start)
            if stretch is None:
                self.write(start)
                start += 1
                continue
            outer, self.lines, self.dtypes = (self.lines, self.dtypes), [], set()
            for now in stretch:
                self.write(now)
            name, trips = f"stretch{len(self.definitions)}", self.distinct_trips(stretch)
            self.definitions.append(self.function(f"{name}(given, arena, trip)", []))
            self.lines, self.dtypes = outer
            trip = "trip" if trips > 1 else "0"
            replay = f"replays[{len(self.replays)}{' + trip' * (trips > 1)}]()"
            self.lines.append(f"{replay} if replays else {name}(given, arena, {trip})")
            self.replays += [(name, each) for each in range(trips)]
            start = stretch.stop

    def distinct_trips(self, stretch: range) -> int:
        """One, unless it is in a loop and works on another tile in each trip."""
        instructions = self.plan.schedule.instructions[stretch.start : stretch.stop]
        windows = (s.window for each in instructions for s in each.op.touched() if s.window)
        return instructions[0].trips if any(window.stride for window in windows) else 1

    def function(self, header: str, first: list[str]) -> str:
        start = [f"{arena_name(d)} = arena.view({self.constant(d)})" for d in self.dtypes]
        start += ["views = views_of(arena)"] * any("views[" in line for line in self.lines)
        start = [*first, *start, "base = arena.data_ptr()"] if self.arena_bytes else []
        if self.symbolic:
            start[:0] = ["n, fit = sized", "at = fit.offsets"]
        if self.direct:
            start.append(f"stream = raw_stream({self.device.index})")
        text = "".join(f"    {line}\n" for line in (*start, *self.lines))
        self.lines, self.dtypes = [], set()
        return f"def {header}:\n{text}\n"

    def opening(self) -> list[str]:
        plan = self.plan
        nbytes, beside = f"{self.arena_bytes}", f"{plan.blocks}, {plan.outside_bytes}"
        if self.symbolic:
            nbytes, beside = "fit.arena_bytes", "fit.blocks, fit.outside_bytes"
        rest = "(), 0" if self.in_backward else beside
        lines = [f"if arena is None: arena = lease({nbytes}, device, {rest}, {bool(plan.loans)})"]
        if self.stretches:
            lines.append(f"replays = cuda_graphs.find(given, arena, {not self.in_backward})")
        return lines

    def take_snapshots(self) -> None:
        targets, sources = [], []
        for storage, offset in self.snapshots.items():
            name, holds = self.given[storage]
            flat = storage.flat(holds.dtype)
            self.saved[storage] = Saved(flat, None, offset)
            geometry = f"{flat.shape}, (1,)"
            targets.append(self.remembered(flat, offset))
            sources.append(
                name
                if (holds.shape, holds.strides) == (flat.shape, (1,))
                else f"{name}.as_strided({geometry})"
            )
        if targets:
            copy = self.constant(compat.tensors.copy_each)
            self.lines.append(f"{copy}([{', '.join(targets)}], [{', '.join(sources)}])")

    def forward(self) -> str:
        schedule = self.plan.schedule
        self.instructions(0, schedule.boundary)
        self.take_snapshots()
        self.current = returns = schedule.instructions[schedule.boundary]
        names: list[str] = []
        for life in schedule.lifetimes:
            needed = self.last_use[life] > schedule.boundary or (
                returns.reads.get(life.storage) is life and life.storage in schedule.kept
            )
            if life.start >= schedule.boundary or not needed:
                continue
            if life in self.offsets:
                dtype = dtype_written(schedule.instructions[life.start].op, life.storage)
                self.saved[life.storage] = Saved(life.storage.flat(dtype), None, self.offsets[life])
            else:
                self.saved[life.storage] = Saved(self.variables[life].holds, len(names), 0)
                names.append(self.variables[life].name)
        outputs = "".join(f"{self.tensor(view)}.detach(), " for view in schedule.program.outputs)
        kept_arena = "arena" if self.plan.keeps_arena() else None
        self.lines.append(f"return [{outputs}], [{', '.join(names)}], {kept_arena}")
        self.resume = [f"[{', '.join(names)}] = saved", "saved.clear()"]
        return self.function("forward(given, sized, arena=None)", self.opening())

    def backward(self) -> str:
        schedule = self.plan.schedule
        self.lines, self.in_backward, self.moved_inputs = self.resume, True, self.snapshots
        self.instructions(schedule.boundary + 1, len(schedule.instructions))
        self.lines += ["return", "yield"]
        return self.function("backward(given, sized, saved, arena, tangents)", self.opening())

    def source(self) -> str:
        return self.forward() + self.backward() + "".join(self.definitions)


def source(plan: Plan, kernels: bool = False) -> str:
    """The Python that runs a plan, for reading. With `kernels`, their Triton source follows."""
    writer = Writer(plan, plan.schedule.program.inputs)
    text = writer.source() + writer.formulas.source() * writer.symbolic
    ops = (
        each.op
        for each in plan.schedule.instructions
        if kernels and each.op.kind.in_triton(each.op)
    )
    functions = dict.fromkeys(op.kind.run(op)[0].launch().function for op in ops)
    return "\n".join([text, *map(inspect.getsource, functions)])


class Code(NamedTuple):
    forward: Callable[..., Any]
    backward: Callable[..., Any]
    saved: Mapping[Storage, Saved]
    cuda_graphs: CudaGraphs
    table: Callable[[Values], list[Any]]


def generate(plan: Plan, given: Sequence[View]) -> Code:
    """Write a plan's code, and compile it and its kernels."""
    writer, schedule = Writer(plan, given), plan.schedule
    text, device = writer.source(), schedule.program.device
    replayed = [schedule.instructions[now].op for stretch in plan.stretches for now in stretch]
    touched = schedule.program.mutated.union(*(op.reads for op in replayed))
    resident = [index for index, view in enumerate(given) if view.storage in touched]
    cuda_graphs = CudaGraphs(
        device, resident, plan.pool_bytes, any(op.kind.uses_cublas for op in replayed)
    )
    names = writer.names | {"cuda_graphs": weakref.proxy(cuda_graphs)}
    if writer.launches:
        launch.preload(writer.launches.values(), device.index)
        bind = launch.bind_open if writer.symbolic else launch.bind
        names |= {name: bind(each, device.index) for name, each in writer.launches.items()}
    exec(compile(text, "<memopt plan>", "exec"), names)
    cuda_graphs.stretches = [functools.partial(names[f], trip=n) for f, n in writer.replays]
    functions = names.pop("forward"), names.pop("backward")
    return Code(*functions, writer.saved, cuda_graphs, writer.formulas.compiled())
