"""Write a plan as Python: a function for forward, and a generator for backward.

The generator yields `(receiver, gradient)` as each is ready, or None while it waits for a tangent.
A stretch that a CUDA graph may replay is a function of its own.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .. import compat
from ..ir import Storage, View
from ..kernels import launch
from ..plan.plan import Plan
from ..plan.stretches import stretches
from . import arena
from .cuda_graphs import Graphs
from .steps import StepWriter, arena_name, dtype_written, flat_view


class Saved(NamedTuple):
    """Where backward finds a storage that forward left: in a variable, or else in the arena."""

    holds: View
    slot: int | None
    offset: int


class Writer(StepWriter):
    def __init__(self, plan: Plan, given: Sequence[View]) -> None:
        super().__init__(plan, given)
        self.names |= {
            "lease": arena.lease,
            "raw_stream": compat.cuda.raw_stream,
            "device": self.device,
        }
        self.saved: dict[Storage, Saved] = {}
        schedule = plan.schedule
        self.stretches = {stretch.start: stretch for stretch in stretches(plan)}
        self.definitions: list[str] = []

        # A graph needs fixed addresses, so there the copies of small inputs follow the arena.
        self.arena_bytes = plan.arena_bytes
        self.snapshots: dict[Storage, int] = {}
        for storage in plan.snapshots if self.stretches else ():
            if storage.device == self.device and storage.nbytes:
                self.snapshots[storage] = self.arena_bytes
                self.arena_bytes += plan.problem.size(storage)
        self.in_backward = False
        saved_inside = any(t.start < schedule.boundary < t.stop for t in self.offsets)
        self.keeps_arena = saved_inside or bool(self.snapshots)

    def steps(self, start: int, stop: int) -> None:
        while start < stop:
            stretch = self.stretches.get(start)
            if stretch is None:
                self.step(start)
                start += 1
                continue
            outer, self.lines, self.dtypes = (self.lines, self.dtypes), [], set()
            for now in stretch:
                self.step(now)
            number, name = len(self.definitions), f"stretch{len(self.definitions)}"
            self.definitions.append(self.function(f"{name}(given, arena)", []))
            self.lines, self.dtypes = outer
            self.lines.append(f"replays[{number}]() if replays else {name}(given, arena)")
            start = stretch.stop

    def function(self, header: str, first: list[str]) -> str:
        start = [f"{arena_name(d)} = arena.view({self.constant(d)})" for d in self.dtypes]
        start = [*first, *start, "base = arena.data_ptr()"] if self.arena_bytes else []
        if self.direct:
            start.append(f"stream = raw_stream({self.device.index})")
        text = "".join(f"    {line}\n" for line in (*start, *self.lines))
        self.lines, self.dtypes = [], set()
        return f"def {header}:\n{text}\n"

    def opening(self) -> list[str]:
        blocks = () if self.in_backward else self.plan.blocks
        lines = [f"if arena is None: arena = lease({self.arena_bytes}, device, {blocks})"]
        return lines + [f"replays = graphs.find(given, arena, {not self.in_backward})"] * bool(
            self.stretches
        )

    def take_snapshots(self) -> None:
        targets, sources = [], []
        for storage, offset in self.snapshots.items():
            name, holds = self.given[storage]
            flat = flat_view(storage, holds.dtype)
            self.saved[storage] = Saved(flat, None, offset)
            self.dtypes.add(holds.dtype)
            geometry = f"{flat.shape}, (1,)"
            targets.append(
                f"{arena_name(flat.dtype)}.as_strided({geometry}, {offset // flat.dtype.itemsize})"
            )
            sources.append(
                name
                if (holds.shape, holds.strides) == (flat.shape, (1,))
                else f"{name}.as_strided({geometry})"
            )
        if targets:
            copy = self.constant(compat.tensors.copy_each)
            self.lines.append(f"{copy}([{', '.join(targets)}], [{', '.join(sources)}])")

    def forward(self, kept: frozenset[Storage]) -> str:
        schedule = self.plan.schedule
        self.steps(0, schedule.boundary)
        self.take_snapshots()
        returns, names = schedule.steps[schedule.boundary], list[str]()
        for tensor in schedule.tensors:
            needed = self.last_use[tensor] > schedule.boundary or (
                returns.reads.get(tensor.storage) is tensor and tensor.storage in kept
            )
            if tensor.start >= schedule.boundary or not needed:
                continue
            if tensor in self.offsets:
                dtype = dtype_written(schedule.steps[tensor.start].op, tensor.storage)
                self.saved[tensor.storage] = Saved(
                    flat_view(tensor.storage, dtype), None, self.offsets[tensor]
                )
            else:
                self.saved[tensor.storage] = Saved(self.variables[tensor].holds, len(names), 0)
                names.append(self.variables[tensor].name)
        outputs = "".join(
            f"{self.tensor(view, returns)}.detach(), " for view in schedule.program.outputs
        )
        self.lines.append(
            f"return [{outputs}], [{', '.join(names)}], {'arena' if self.keeps_arena else None}"
        )
        self.resume = [f"[{', '.join(names)}] = saved", "saved.clear()"]
        return self.function("forward(given, arena=None)", self.opening())

    def backward(self) -> str:
        schedule = self.plan.schedule
        self.lines, self.in_backward, self.moved_inputs = self.resume, True, self.snapshots
        self.steps(schedule.boundary + 1, len(schedule.steps))
        self.lines += ["return", "yield"]
        return self.function("backward(given, saved, arena, tangents)", self.opening())


class Code(NamedTuple):
    forward: Callable[..., Any]
    backward: Callable[..., Any]
    saved: Mapping[Storage, Saved]
    graphs: Graphs


def generate(plan: Plan, given: Sequence[View]) -> Code:
    costs = plan.problem.costs
    writer = Writer(plan, given)
    source = writer.forward(plan.problem.kept) + writer.backward() + "".join(writer.definitions)
    touched = {
        s
        for each in writer.stretches.values()
        for now in each
        for s in plan.schedule.steps[now].op.reads
    }
    touched |= plan.schedule.program.mutated
    resident = [i for i, view in enumerate(given) if view.storage in touched]
    graphs = Graphs(costs.device, resident, plan.pool_bytes)
    names = writer.names | {"graphs": weakref.proxy(graphs)}
    if writer.launches:
        launch.preload(writer.launches.values(), costs.device.index)
        names |= {
            name: launch.bind(each, costs.device.index) for name, each in writer.launches.items()
        }
    exec(compile(source, "<memopt plan>", "exec"), names)
    graphs.stretches = [names[f"stretch{number}"] for number in range(len(writer.definitions))]
    return Code(names.pop("forward"), names.pop("backward"), writer.saved, graphs)
