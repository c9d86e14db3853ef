"""What the scheduler is given: ops in order, and how each forward result can be made again."""

import copy
import dataclasses
import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from ..ir import RETURN, Form, Op, Origin, Program, Schedule, Storage
from .cost import Costs
from .parking import Parking
from .step import NO_CUDA_GRAPHS, Allowance, Axis, FusedProducts, InPlace, Pruned, TiledForms


class Recipes:
    """For each result of forward, an op that makes it again, if that is safe."""

    def __init__(self, program: Program) -> None:
        self.off_limits = program.off_limits | program.tables
        self.writers = {s: op for op in program.ops[: program.boundary] for s in op.writes}
        self.found: dict[Storage, Op | None] = {}

    def __getitem__(self, storage: Storage) -> Op | None:
        if storage not in self.found:
            self.found[storage] = self._make(storage)
        return self.found[storage]

    def written_by(self, ops: Iterable[Op]) -> "Recipes":
        """These recipes, but with other ops as the writers of their results."""
        other = copy.copy(self)
        other.writers, other.found = self.writers | {s: op for op in ops for s in op.writes}, {}
        return other

    def _make(self, storage: Storage) -> Op | None:
        op = self.writers.get(storage)
        if op is None or not op.kind.recomputable or storage.replaces:
            return None
        if op.form is Form.LOOP and len(op.writes) > 1:
            # Its other results are inputs now: layer norm is redone from its kept statistics.
            nest = op.nest.needed_for([storage], set(op.writes) - {storage})
            op = op.with_nest(nest, [storage])
        return None if self.off_limits.intersection(op.reads) else op


@dataclass(frozen=True, eq=False)
class Problem:
    program: Program
    ops: tuple[Op, ...]  # with one that RETURNS between forward and backward
    recipes: Recipes
    costs: Costs
    given: frozenset[Storage]  # held by someone else, and never overwritten
    kept: frozenset[Storage] = frozenset()  # saved in case other outputs get gradients
    inplace: bool = True
    parking: Parking = field(default_factory=Parking)
    allowance: Allowance = NO_CUDA_GRAPHS  # only once it is scheduled: one search serves all
    accumulated: tuple[tuple[int, ...], ...] = ()  # as the graph call has it
    workspaces: dict[Op, int] = field(default_factory=dict)  # as far as they are known
    cap: int = 0  # these two are the policy's, where weights stream
    lookahead: int = 0
    axis: Axis | None = None  # if runs of its schedule may be tiled
    tiled_to: int = 0  # bytes: then a peak that is low enough
    tiling_share: float = math.inf  # and the most time that the loops may add, as a share
    _sizes: dict[Storage, int] = field(default_factory=dict)

    def droppable(self, storage: Storage) -> bool:
        return self.recipes[storage] is not None

    def saves_outside(self, whole: bool) -> bool:
        """Among several graphs the arena is then free for the others. CUDA graphs must keep it."""
        return not (whole or self.allowance.nbytes)

    def size(self, storage: Storage) -> int:
        """Bytes that it takes on the device being planned."""
        if storage not in self._sizes:
            here = storage.device == self.program.device
            self._sizes[storage] = here * (
                storage.nbytes + -storage.nbytes % self.costs.roofline.alignment
            )
        return self._sizes[storage]


def _returns(reads: Iterable[Storage], program: Program) -> Op:
    delivered = {s for op in program.ops if op.form is Form.DELIVERS for s in op.writes}
    tangents = tuple(v.storage for v in program.tangents.values() if v.storage not in delivered)
    reads = tuple(dict.fromkeys(reads))
    return Op("return", RETURN, reads, tangents, Origin(), False)


def _backward_reads(program: Program) -> dict[Storage, None]:
    return dict.fromkeys(s for op in program.ops[program.boundary :] for s in op.reads)


def problems(
    pruned: Pruned,
    costs: Costs,
    inplace: bool,
    tiled_forms: TiledForms = lambda *_: [[]],
    fused_products: FusedProducts = lambda program, *_: program,
    in_place: InPlace = lambda program, _: program,
) -> Iterator[list[Problem]]:
    """Forward and the expected backward in their forms, in rounds. The plain one is the first."""
    full, recipes = pruned.full, Recipes(pruned.full)
    kept = _out_of_reach(full, pruned.expected.without_unused(), recipes)
    plain = pruned.expected.without_unused(also=kept)
    known = set(plain.ops)

    def posed(program: Program) -> Iterator[Problem]:
        own, own_kept = recipes, kept
        if program is not plain:
            forward = program.ops[: program.boundary]
            own = recipes.written_by(op for op in forward if op not in known)
            own = own.written_by(program.pieced.values()) if program.pieced else own
            own_kept = kept | _out_of_reach(full, program, recipes)
            if not own_kept.keys() <= {s for op in forward for s in op.writes}:
                return
        returns = _returns([*(view.storage for view in program.outputs), *own_kept], program)
        ops = (*program.ops[: program.boundary], returns, *program.ops[program.boundary :])
        given = frozenset(view.storage for view in program.inputs)
        yield Problem(program, ops, own, costs, given, frozenset(own_kept), inplace)

    def fused(program: Program) -> list[Problem]:
        fuses = costs.machine.fuses_products
        merged = fused_products(program, kept, costs.seconds) if fuses else program
        return list(posed(merged)) or list(posed(program))

    def variants(program: Program) -> list[Problem]:
        """Concatenating in place is faster. Without it, more can be dropped and tiled."""
        pieced = in_place(program, kept) if costs.machine.triton else program
        found = fused(pieced) if pieced is not program else []
        return (
            found
            if found and program is not plain and not full.tangents
            else fused(program) + found
        )

    for number, forms in enumerate(tiled_forms(plain, kept, costs.workspace)):
        yield [each for form in [plain] * (not number) + list(forms) for each in variants(form)]


def _out_of_reach(full: Program, pruned: Program, recipes: Recipes) -> dict[Storage, None]:
    """What the backward of other outputs would need, and could not recompute."""
    seen, kept = set(_backward_reads(pruned)), dict[Storage, None]()
    pending = list(_backward_reads(full))
    while pending:
        storage = pending.pop()
        if storage in recipes.writers and storage not in seen:
            seen.add(storage)
            if (recipe := recipes[storage]) is None:
                kept[storage] = None
            else:
                pending.extend(recipe.reads)
    return kept


def backward_only(
    pruned: Pruned, forward: Schedule, saved: Collection[Storage], costs: Costs, inplace: bool
) -> Problem:
    """A backward that leaves what forward saved as it is, so that another can follow."""
    both = pruned.expected.without_unused()
    program = dataclasses.replace(both, ops=both.ops[both.boundary :], outputs=())
    given = frozenset([*(view.storage for view in program.inputs), *saved])
    copies = (op for op in (*forward.fetches, *forward.program.slices) if op.reads[0] in given)
    recipes = Recipes(pruned.full).written_by(copies)
    return Problem(
        program, (_returns((), program), *program.ops), recipes, costs, given, inplace=inplace
    )
