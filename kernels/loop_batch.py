"""Many small loops in one launch, such as the casts of a model's weights.

The loops have one source, and differ in their pointers and sizes. The kernel takes a set of those
for each loop. A program picks the set that it belongs to, and then runs that source as it is, in
the place of several of the loop's own programs.
There are always `MOST_LOOPS` sets, so one binary serves batches of any length.
"""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from .fused_loop import FusedLoop
from .launch import Launch, define, scalar_type
from .tiling import ceil_div

MOST_LOOPS = 32
_PARAMETER_BYTES = 4000  # a launch passes 4 KiB, some of them Triton's own
# Picking a set reads every parameter. With a program for each of the loops' own, that holds the
# casts of ViT-B's weights to a quarter of an H200's bandwidth.
_PROGRAMS = 528
_PROGRAM = "tl.program_id(0)"
_Item = TypeVar("_Item")


def family(launch: Launch) -> Hashable | None:
    """What the loops of a batch have in common. None if this one cannot be in any."""
    scalars = tuple(map(scalar_type, launch.scalars))
    nbytes = 8 * len(launch.dtypes) + 4 * (len(scalars) + 2)
    if MOST_LOOPS * nbytes > _PARAMETER_BYTES or "i64" in scalars or launch.constants:
        return None
    return launch.function, launch.dtypes, scalars, launch.warps


def padded(items: Sequence[_Item]) -> list[_Item]:
    """One for each set. Those that are left over repeat the last, and get no programs."""
    return [*items, *[items[-1]] * (MOST_LOOPS - len(items))]


@dataclass(frozen=True)
class LoopBatch:
    """Takes the tensors of each of the `padded` loops in turn."""

    loops: tuple[FusedLoop, ...]

    @property
    def reference_workspace(self) -> int:
        return max(loop.reference_workspace for loop in self.loops)

    def reference(self, *tensors: torch.Tensor) -> None:
        count = len(tensors) // MOST_LOOPS
        for number, loop in enumerate(self.loops):
            loop.reference(*tensors[number * count : (number + 1) * count])

    def launch(self) -> Launch:
        launches = [loop.launch() for loop in self.loops]
        turns = max(1, ceil_div(sum(each.programs for each in launches), _PROGRAMS))
        counts = (ceil_div(each.programs, turns) for each in launches)
        starts = list(itertools.accumulate(counts, initial=0))
        sets = zip(padded(launches), padded(starts))
        return dataclasses.replace(
            launches[0],
            function=_for_many(launches[0].function, len(launches[0].dtypes)),
            dtypes=launches[0].dtypes * MOST_LOOPS,
            scalars=(*(n for e, start in sets for n in (*e.scalars, e.programs, start)), turns),
            programs=starts[-1],
        )


@functools.cache
def _for_many(function: Callable[..., None], pointers: int) -> Callable[..., None]:
    names = [*inspect.signature(function).parameters, "programs", "first_program"]
    groups, sets = (names[:pointers], names[pointers:]), range(MOST_LOOPS)
    parameters = [f"{name}_{number}" for group in groups for number in sets for name in group]
    lines = [f"{name} = {name}_0" for name in names] + ["own = 0"]
    lines += [f"own += ({_PROGRAM} >= first_program_{number}).to(tl.int32)" for number in sets[1:]]
    for number in sets[1:]:
        lines.append(f"is_own = own == {number}")
        lines += [f"{name} = tl.where(is_own, {name}_{number}, {name})" for name in names]
    lines.append(f"turn = ({_PROGRAM} - first_program) * turns")
    lines += ["last_turn = tl.minimum(turn + turns, programs)", "while turn < last_turn:"]
    lines += inspect.getsource(function).replace(_PROGRAM, "turn").splitlines()[1:]
    lines.append("    turn += 1")
    header = f"def kernel({', '.join(parameters)}, turns):\n"
    return define(header + "".join(f"    {line}\n" for line in lines))
