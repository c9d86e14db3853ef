"""Make room in the arena for what large library calls allocate themselves.

Such a call borrows a *hole* for each result, and one for its workspace. The allocator gives a
request the smallest hole that fits, so a result lands in the hole of its own size. A guard after
each hole keeps it from joining the next.
"""

from collections.abc import Mapping, Sequence

from ...ir import Buffer, Form, Instruction, Lifetime, Op, Schedule, Storage
from .sharing import Chain

SMALL_REQUEST = 1 << 20  # the allocator serves up to this from other blocks
GUARD = SMALL_REQUEST + 512
_TIE_BREAK = 512  # results of one size are made in their order, so each hole is a little larger
_ROUNDING = 16 << 10  # of the workspace's parts


def find_loans(schedule: Schedule, chains: Sequence[Chain], least: float) -> dict[Chain, Chain]:
    """For calls that allocate `least` bytes or more: a guarded hole for each chain that they start.

    A workspace is a new chain.
    """
    starting = {chain.lifetimes[0]: chain for chain in chains}
    holes: dict[Chain, Chain] = {}
    for now, instruction in enumerate(schedule.instructions):
        if not _may_borrow(op := instruction.op):
            continue
        made = instruction.writes.values() if op.form is Form.ALLOCATES else ()
        large = [starting[life] for life in made if life.size > SMALL_REQUEST]
        staying = [chain for chain in large if _can_stay(chain)]
        # The others pass through the workspace's hole, and are copied out of it.
        passing = sum(chain.size for chain in large if chain not in staying)
        if instruction.workspace + sum(chain.size for chain in staying) < max(least, 4 * passing):
            continue
        for turn, chain in enumerate(staying):
            holes[chain] = chain._replace(size=chain.size + turn * _TIE_BREAK + GUARD)
        if (size := instruction.workspace + passing) > SMALL_REQUEST:
            workspace = _workspace(instruction, now, size + -size % 512 + _ROUNDING)
            holes[workspace] = workspace._replace(size=workspace.size + GUARD)
    return holes


def _may_borrow(op: Op) -> bool:
    """Not a call that might keep some of what it allocates, as cuBLAS does."""
    kind = op.kind
    known = kind.graph_safe or kind.sliceable or kind.slices > 1
    return op.form in (Form.ALLOCATES, Form.FILLS) and known and not (kind.uses_cublas or op.effect)


def _can_stay(chain: Chain) -> bool:
    first, *later = chain.lifetimes
    is_read = chain.stop > chain.start + 1
    ours = first.role in ("activation", "gradient")
    return is_read and ours and all(life.placeable for life in later)


def _workspace(instruction: Instruction, now: int, size: int) -> Chain:
    op = instruction.op
    storage = Storage("workspace", size, op.operands[0].device)
    return Chain((Lifetime(storage, size, now, now + 1, op.origin, "workspace", True),), size)


def placed(holes: Sequence[Chain], buffers: Sequence[Buffer]) -> Mapping[int, tuple[range, ...]]:
    """By instruction, the bytes of the arena that it borrows, lowest first."""
    offsets = {life: buffer.offset for buffer in buffers for life in buffer.tenants}
    loans: dict[int, tuple[range, ...]] = {}
    for chain in sorted(holes, key=lambda chain: offsets[chain.lifetimes[0]]):
        start = offsets[chain.lifetimes[0]]
        loans[chain.start] = (*loans.get(chain.start, ()), range(start, start + chain.size - GUARD))
    return loans
