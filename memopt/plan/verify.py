"""Check a plan by acting it out on an imaginary arena. This shares no logic with the planner."""

import bisect

from ..ir import Form, Instruction, Lifetime, Op, Storage, hint
from ..ops.transfers import HALVES
from .plan import Plan


class InvalidPlan(AssertionError):
    """A fault in memopt's planner."""


def _ranges(plan: Plan) -> dict[Lifetime, tuple[int, int]]:
    """The bytes of the arena that each of its tensors takes."""
    schedule = plan.schedule
    ranges: dict[Lifetime, tuple[int, int]] = {}
    for buffer in plan.buffers:
        for life in buffer.tenants:
            if (
                life.storage.nbytes > buffer.nbytes
                or buffer.offset + buffer.nbytes > plan.arena_bytes
            ):
                raise InvalidPlan(f"{life} does not fit buffer {buffer.key}, or that the arena")
            allocated = schedule.instructions[life.start].op.form is Form.ALLOCATES
            if life in ranges or (allocated and life.start not in plan.loans):
                raise InvalidPlan(f"{life} has two homes")
            ranges[life] = (buffer.offset, buffer.offset + life.storage.nbytes)
    return ranges


def verify(plan: Plan) -> None:
    schedule, given = plan.schedule, plan.schedule.given
    ranges = _ranges(plan)
    occupants: list[tuple[int, int, Lifetime]] = []  # disjoint, by offset
    intact: dict[Storage, Lifetime] = {}
    destroyed_by: dict[Lifetime, Lifetime | str] = {}
    handed_over: set[Lifetime] = set()
    outputs = {view.storage for view in schedule.program.outputs}
    for now, instruction in enumerate(schedule.instructions):
        for storage in instruction.op.reads:
            life = instruction.reads.get(storage)
            if life is None and storage in given:
                if now > schedule.boundary and storage in schedule.program.off_limits:
                    raise InvalidPlan(f"instruction {now} reads {storage}, which may have changed")
                continue
            if life is None or intact.get(storage) is not life or now > life.stop:
                raise InvalidPlan(f"instruction {now} reads {storage}, which is not there")
            if life in destroyed_by:
                raise InvalidPlan(
                    f"instruction {now} reads {life}, overwritten by {destroyed_by[life]}"
                )
            returned = instruction.op.form is Form.RETURNS and storage in outputs
            if returned or instruction.op.form is Form.DELIVERS:
                handed_over.add(life)
                if life in ranges:
                    raise InvalidPlan(f"{life} goes to the caller, but lives in the arena")

        for hole in plan.loans.get(now, ()):
            for start, stop, victim in occupants:
                if start < hole.stop and hole.start < stop:
                    if victim in instruction.reads.values():
                        raise InvalidPlan(f"instruction {now} borrows the memory of {victim}")
                    destroyed_by.setdefault(victim, f"the loan to instruction {now}")

        for life in instruction.writes.values():
            continued = _continued(instruction, life)
            if continued and (life.overwrites, ranges.get(life)) != (
                continued,
                ranges.get(continued),
            ):
                raise InvalidPlan(f"{life} does not take over the memory of {continued}")
            victims = [life.overwrites] if life.overwrites else []
            if life in ranges:
                start, stop = ranges[life]
                first = bisect.bisect_right(occupants, start, key=lambda each: each[1])
                last = bisect.bisect_left(occupants, stop, key=lambda each: each[0])
                victims += [each[2] for each in occupants[first:last]]
                occupants[first:last] = [(start, stop, life)]
            for victim in victims:
                _check_overwrite(instruction, life, victim, ranges, handed_over)
                destroyed_by[victim] = life
            intact[life.storage] = life
            if instruction.op.form in (Form.RETURNS, Form.DELIVERS):
                handed_over.add(life)
    _check_effects(plan)
    _check_loops(plan)
    _check_copies(plan)
    _check_loans(plan, ranges)
    if schedule.program.symbolic:
        _check_order(plan)


def _continued(instruction: Instruction, life: Lifetime) -> Lifetime | None:
    """The input whose contents the op expects to find in its result's memory."""
    op = instruction.op
    source = dict(op.reuses).get(life.storage) if op.form is Form.TILES else op.continues
    return instruction.reads[source] if source else None


def _check_loans(plan: Plan, ranges: dict[Lifetime, tuple[int, int]]) -> None:
    for now, holes in plan.loans.items():
        instruction = plan.schedule.instructions[now]
        if any(now in stretch for stretch in plan.stretches):
            raise InvalidPlan(f"instruction {now} borrows inside a CUDA graph")
        edges = [
            -1,
            *(edge for hole in holes for edge in (hole.start, hole.stop)),
            plan.arena_bytes,
        ]
        if edges != sorted(set(edges)):
            raise InvalidPlan(f"the holes of instruction {now} do not lie apart in the arena")
        filled = instruction.writes.values() if instruction.op.form is Form.FILLS else ()
        for start, stop in (ranges[life] for life in filled if life in ranges):
            if any(start < hole.stop and hole.start < stop for hole in holes):
                raise InvalidPlan(f"instruction {now} borrows the memory of its own result")


def _check_copies(plan: Plan) -> None:
    """Each is awaited by an op that reads both its ends, which have therefore lasted until then.

    Nothing else uses its target meanwhile, and none is under way when the caller has control.
    """
    starts, finishes = map(set, zip(*HALVES.values()))
    under_way: dict[Storage, Op] = {}  # by target
    for now, instruction in enumerate(plan.schedule.instructions):
        op = instruction.op
        arrived = [under_way[each] for each in op.reads if each in under_way]
        if op.kind in finishes:
            if len(arrived) != 1 or set(op.reads) != {*arrived[0].reads, *arrived[0].writes}:
                raise InvalidPlan(f"instruction {now} awaits a copy that is not under way")
            del under_way[arrived[0].writes[0]]
        elif arrived:
            raise InvalidPlan(f"instruction {now} reads {arrived[0].writes[0]} before it arrives")
        elif op.kind in starts:
            under_way[op.writes[0]] = op
        elif op.form is Form.RETURNS and under_way:
            break
    if under_way:
        raise InvalidPlan(f"the copies to {list(under_way)} are not awaited in time")


def _check_loops(plan: Plan) -> None:
    """One trip of each loop has been acted out. The next finds the same, if what it needs lasts."""
    instructions, opened, repeated = plan.schedule.instructions, 0, 0
    for now, instruction in enumerate(instructions):
        opened = now if instruction.op.form is Form.TILES else opened
        repeated = now if instruction.op.form is Form.REPEATS else repeated
        if instruction.op.form is not Form.ENDS:
            continue
        lasting, trips = set(instruction.reads.values()), hint(instructions[repeated].op.args[0])
        for each in instructions[opened + 1 : now]:
            if each.op.effect:
                raise InvalidPlan(f"{each.op.name} has an effect, but is in a loop")
            for storage in each.op.touched():
                if not (storage.window and storage.window.whole in plan.schedule.program.pieced):
                    _check_window(storage, each, instructions[opened], trips)
        for each in instructions[repeated:now]:
            for life in set(each.reads.values()) - lasting:
                if life.start < repeated:
                    raise InvalidPlan(f"{life} is read in a loop, but does not last through it")


def _check_window(storage: Storage, user: Instruction, loop: Instruction, trips: int) -> None:
    if storage.window is None:
        return
    whole, start, stride = storage.window
    if whole not in (loop.writes if storage in user.op.writes else user.op.reads):
        raise InvalidPlan(f"{user.op.name} has no right to {storage}")
    if hint(start) + hint(stride) * (trips - 1) + storage.nbytes > whole.nbytes:
        raise InvalidPlan(f"{storage} runs past the end of {whole}")


def _check_order(plan: Plan) -> None:
    """Whatever the sizes, no two buffers that are in use together can overlap.

    That is so if the order has one above the other, directly or through others, since each buffer
    is as large as its tenants and starts where those below it end.
    """
    below, above = [0] * len(plan.buffers), [0] * len(plan.buffers)  # sets, as bits
    for lower, upper in plan.order:
        if above[upper] or lower == upper:
            raise InvalidPlan(f"buffer {upper} is moved after another was stacked on it")
        below[upper] |= below[lower] | 1 << lower
        above[lower] |= 1 << upper
    for lower, upper in reversed(plan.order):
        above[lower] |= above[upper]
    instructions = plan.schedule.instructions
    home = {life: index for index, buffer in enumerate(plan.buffers) for life in buffer.tenants}
    last_use = {life: now for now, each in enumerate(instructions) for life in each.reads.values()}
    in_use = 0
    for now, instruction in enumerate(instructions):
        written = [life for life in instruction.writes.values() if life in home]
        for life in written:
            index = home[life]
            if in_use & ~(below[index] | above[index] | 1 << index):
                raise InvalidPlan(f"at some sizes {life} may overlap a tensor that is in use")
            in_use |= 1 << index
        for life in (*instruction.reads.values(), *written):
            if life in home and last_use.get(life, now) == now:
                in_use &= ~(1 << home[life])
        for life in written:  # one may have taken over a buffer that was just given up
            in_use |= (last_use.get(life, now) > now) << home[life]


def _check_overwrite(
    instruction: Instruction,
    life: Lifetime,
    victim: Lifetime,
    ranges: dict[Lifetime, tuple[int, int]],
    theirs: set[Lifetime],
) -> None:
    if victim in theirs:
        raise InvalidPlan(f"{life} overwrites {victim}, which is the caller's")
    if victim in instruction.writes.values():
        raise InvalidPlan(f"{life} and {victim} are written to the same place by one op")
    if victim in instruction.reads.values():
        allowed = (life.storage, victim.storage) in instruction.op.reuses
        allowed = allowed or victim.storage is instruction.op.continues
        if not allowed or ranges.get(life) != ranges.get(victim):
            raise InvalidPlan(f"{life} overwrites {victim} while {instruction.op.name} reads it")


def _check_effects(plan: Plan) -> None:
    """Random ops, collectives and updates of inputs run exactly once, in their order."""

    def effects(ops: list[Op]) -> list[tuple[Storage, ...]]:
        ordered = (op for op in ops if op.effect and op.form not in (Form.RETURNS, Form.DELIVERS))
        return [
            tuple(s for s in op.writes if s.replaces or op.form is not Form.LOOP) for op in ordered
        ]

    ops = [instruction.op for instruction in plan.schedule.instructions]
    if effects(ops) != effects(list(plan.schedule.program.ops)):
        raise InvalidPlan("an op with an effect is repeated, missing or out of order")
