"""What is planned: a step, which is one call of a model and its backward, as a list of graph calls.

While one graph runs, all before it hold what they saved and, in backward, all after it have left
their gradients. A model without graph breaks has a step of length one.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ..ir import Op, Program, Storage
from .machine import CUBLAS_BYTES

# Other forms of a program, given what must stay whole and ops' workspaces. They come in rounds with
# ever lower floors. Those of a round compete, and those of the first with the program itself.
TiledForms = Callable[
    [Program, Collection[Storage], Callable[[Op], int]], Iterable[Iterable[Program]]
]


# The program with loops merged into its products, given what must be written and ops' times.
FusedProducts = Callable[[Program, Collection[Storage], Callable[[Op], float]], Program]
# The program with concatenations done in place, given what must be written.
InPlace = Callable[[Program, Collection[Storage]], Program]


class Split(NamedTuple):
    """How an op's storages divide along an axis. Both are empty if it cannot be tiled."""

    along: frozenset[Storage] = frozenset()  # a tile of the op needs only a tile of these
    in_one_piece: frozenset[Storage] = frozenset()  # of those: a tile is one range of bytes


class Axis(Protocol):
    """The one along which any run of a program's ops may be tiled."""

    count: int  # its length
    most_tiles: int
    largest: int  # bytes in a tensor that has it

    def split(self, op: Op) -> Split: ...

    def rolled(
        self,
        ops: Sequence[Op],
        tiles: int,
        wanted: Collection[Storage],
        overwritten: Mapping[Storage, Storage],
        backward: bool,
    ) -> list[Op]:
        """A loop that makes what is wanted, some of it over inputs, and ops that round its sums."""


class Pruned(NamedTuple):
    full: Program  # with the backward of every output
    expected: Program  # with that of the outputs that are expected to get gradients


class Footprint(NamedTuple):
    peak: int
    saved: int  # between forward and backward
    gradients: int


@dataclass(frozen=True, eq=False)
class GraphCall:
    ours: Pruned
    eager: Pruned  # eager's own sequence of operators
    eager_footprint: Footprint
    tiled_forms: TiledForms
    # If the parameters have gradients already: the receivers, in the groups in which autograd adds
    # theirs to those and lets them go.
    accumulated: tuple[tuple[int, ...], ...] = ()
    fused_products: FusedProducts = lambda program, *_: program
    axis_of: Callable[[Program], Axis] | None = None
    concatenated: InPlace = lambda program, _: program


class Allowance(NamedTuple):
    """What a plan may spend on CUDA graphs. Without bytes it has none."""

    nbytes: int = 0  # for the temporaries of replayed calls
    cublas: bool = False  # whether those include cuBLAS's, which needs another workspace for that

    @property
    def fixed_bytes(self) -> int:
        return CUBLAS_BYTES * self.cublas


NO_CUDA_GRAPHS = Allowance()


class Policy(NamedTuple):
    """The user's options, beyond the budget."""

    sharing: str = "packed"
    share_keys: Mapping[str, str] = {}  # by module path
    inplace: bool = True
    host_bytes: int = 0  # for parked tensors
    cap: int = 0  # on the whole job
    lookahead: int = 0  # where weights stream, the bytes by which copies may raise the peak

    @property
    def is_resident_cap(self) -> bool:
        """Its plans park only what the link has time for. If that is too little, weights stream."""
        return bool(self.cap and not self.lookahead)


@dataclass(frozen=True)
class Step:
    calls: tuple[GraphCall, ...]  # a graph is here once for each time that it runs
    policy: Policy
    whole: bool = True  # one graph does all of it, so no other can use its arena meanwhile
    unplanned_bytes: int = 0  # saved by code between the graphs
    handed_on_bytes: int = 0  # of the graphs' results, held by that code


def gradient_bytes(program: Program) -> int:
    """Of those that stay on the card."""
    storages = (program.inputs[r.position].storage for r in program.receivers if r.is_input)
    staying = program.parameters - program.streamed
    return sum(storage.nbytes for storage in storages if storage in staying)


def held_bytes(step: Step) -> int:
    """Of the gradients that earlier steps have left."""
    return sum(gradient_bytes(call.ours.full) for call in set(step.calls) if call.accumulated)
