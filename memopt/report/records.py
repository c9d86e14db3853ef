"""What a report holds."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from .subject import storage_bytes
from .trace import SAVED, Trace


@dataclass(frozen=True)
class Side:
    """Eager's step, or memopt's. What was not measured is None."""

    trace: Trace = field(repr=False)
    allocated_bytes: int | None = None
    reserved_bytes: int | None = None
    seconds: float | None = None

    @property
    def predicted_bytes(self) -> int:
        return self.trace.peak

    @property
    def categories(self) -> dict[str, int]:
        """The predicted peak, divided up."""
        return self.trace.categories


class ModuleRow(NamedTuple):
    """Bytes of one module's own, without its children's."""

    path: str
    type: str
    parameters: int
    eager_saved: int
    memopt_saved: int
    eager_at_peak: int
    memopt_at_peak: int


ACTIONS = ("eager", "tiled", "sliced", "deferred", "recomputed", "streamed", "offloaded", "fused")


class Decision(NamedTuple):
    action: str  # one of ACTIONS
    what: str
    why: str
    nbytes: int  # of the results
    modules: tuple[int, ...]  # one entry for each time that it is done


class Tradeoff(NamedTuple):
    nbytes: int
    time: float  # modelled, as a ratio to the chosen plan's
    chosen: bool
    argument: str = ""  # of `optimize`, that selects it: `budget="6GiB"`


class Parts(NamedTuple):
    """The bytes of a whole job in one place. They add up to its peak."""

    weights: int
    gradients: int
    optimizer_state: int
    activations: int  # what a step needs beyond the gradients, with its batch
    optimizer_step: int  # what the optimizer's temporaries need beyond that
    allocator: int  # reserved around the tensors, and libraries' lasting workspaces

    @property
    def total(self) -> int:
        return sum(self)


class Verdict(NamedTuple):
    memory_bytes: int
    eager_fits: bool
    fits: bool
    advice: str  # the line to paste if it fits, and else what would


class Job(NamedTuple):
    eager: Parts
    memopt: Parts
    host: Parts  # what memopt keeps there
    slowdown: float | None  # memopt's time for a step over eager's, modelled
    verdict: Verdict | None  # if there is a `memory` or a card to hold it to


@dataclass(frozen=True, repr=False)
class Findings:
    """The data of a `Report`, which every form of it is drawn from."""

    model: str
    setting: dict[str, Any]
    resident: dict[str, int]
    eager: Side
    memopt: Side
    modules: tuple[ModuleRow, ...]
    decisions: tuple[Decision, ...]
    tradeoffs: tuple[Tradeoff, ...]
    notes: tuple[str, ...]
    job: Job | None = None  # reports of format 1 have none


def module_rows(model: nn.Module, eager: Trace, ours: Trace) -> tuple[ModuleRow, ...]:
    modules = list(model.named_modules())
    columns = [[0] * len(modules) for _ in range(4)]
    saved = ([t for t in trace.tensors if t.category == SAVED] for trace in (eager, ours))
    for column, lives in zip(columns, (*saved, eager.at_peak, ours.at_peak)):
        for life in lives:
            column[life.module] += life.nbytes
    rows, counted = [], {}  # a tied weight goes to the first module that has it
    for (path, module), *figures in zip(modules, *columns):
        own = {id(p.untyped_storage()): p for p in module.parameters(recurse=False)}
        weights = storage_bytes(p for key, p in own.items() if key not in counted)
        counted.update(own)
        rows.append(ModuleRow(path, type(module).__name__, weights, *figures))
    return tuple(rows)


def by_type(rows: Iterable[ModuleRow]) -> list[ModuleRow]:
    """A row of sums for each type of module, those with the most at eager's peak first."""
    sums: dict[str, list[int]] = {}
    for _, kind, *figures in rows:
        sums[kind] = [a + b for a, b in zip(figures, sums.get(kind, [0] * len(figures)))]
    totals = (ModuleRow("", kind, *figures) for kind, figures in sums.items() if any(figures))
    return sorted(totals, key=lambda row: -row.eager_at_peak)
