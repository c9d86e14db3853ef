"""Weights that live on the host. The card has a copy of each only while it is needed.

To the search, fetching one is a way to make it: so a weight is dropped and made again like any
other tensor. The schedule then starts each fetch early, to hide it behind the work before.
"""

import dataclasses
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from ..ir import Form, Op, Origin, Program, Storage, View, is_symbolic
from ..ops import transfers
from ..ops.slices import in_slices
from .problem import Problem
from .step import Policy
from .timeline import Drop

_LARGE_CALL = 1 / 4  # of the cap
_tickets = weakref.WeakKeyDictionary[Storage, Storage]()  # all plans of a call must agree on them


def streamed(program: Program, positions: Iterable[int], lookahead: int) -> Program:
    """With these inputs marked, if they are weights that the program only reads.

    A large copy that it keeps for an output that nobody has read yet goes to the host.
    """
    storages = {program.inputs[position].storage for position in positions} & program.parameters
    ops, outputs = list(program.ops), list(program.outputs)
    for deferral in program.deferred:
        for source, index in deferral.kept.items():
            copy = outputs[index]
            if copy.storage is source or is_symbolic(source.size) or 4 * source.nbytes < lookahead:
                continue
            home = dataclasses.replace(copy.storage, device=transfers.HOST)
            outputs[index] = dataclasses.replace(copy, storage=home)
            at = next(at for at, op in enumerate(ops) if copy.storage in op.writes)
            operands: Any = {"args": (source.flat(copy.dtype),), "results": (outputs[index],)}
            ops[at] = Op(
                "kept", transfers.SEND, (source,), (home,), ops[at].origin, False, **operands
            )
    marked = frozenset(storages - program.mutated)
    return dataclasses.replace(program, ops=tuple(ops), outputs=tuple(outputs), streamed=marked)


def with_fetches(problem: Problem, policy: Policy) -> Problem:
    program = problem.program
    if not program.streamed:
        return problem
    direct = {op: _from_the_host(op, program) for op in problem.ops if _needs_no_copy(op, program)}
    ops = tuple(
        direct.get(op) or _in_slices_if_large(op, problem, policy.cap) for op in problem.ops
    )
    origins = {storage: op.origin for op in reversed(ops) for storage in op.reads}
    fetches = [
        op
        for view in program.inputs
        if view.storage in program.streamed
        for op in _fetch(view, origins.get(view.storage, Origin()), bool(program.tangents))
    ]
    recipes = problem.recipes.written_by(
        [*fetches, *(o for o in direct.values() if o.results and not o.backward)]
    )
    given = problem.given - program.streamed
    return dataclasses.replace(
        problem, ops=ops, recipes=recipes, given=given, lookahead=policy.lookahead, cap=policy.cap
    )


def _in_slices_if_large(op: Op, problem: Problem, cap: int) -> Op:
    """What a library call of backward allocates for itself cannot share the arena's memory."""
    if not (op.backward and op.kind.sliceable and op.form is Form.ALLOCATES):
        return op
    allocated = problem.costs.workspace(op) + sum(each.nbytes for each in op.writes)
    return (allocated > _LARGE_CALL * cap and in_slices(op)) or op


def _needs_no_copy(op: Op, program: Program) -> bool:
    """Picking rows, as an embedding does, moves less over the link than fetching the table."""
    if op.form is Form.RETURNS:  # a view of a weight is given out where the weight is
        return True
    table = max((s.nbytes for s in op.reads if s in program.streamed), default=0)
    if op.form is not Form.ALLOCATES or not 0 < 2 * sum(s.nbytes for s in op.writes) < table:
        return False
    indexed = any(view.dtype in (torch.int32, torch.int64) for view in op.operands)
    return indexed and not op.kind.flops(op.at_hints())


def _from_the_host(op: Op, program: Program) -> Op:
    """It is not recomputed, as nothing would notice if the table had changed."""
    reads = tuple(storage for storage in op.reads if storage not in program.streamed)
    kind = dataclasses.replace(op.kind, recomputable=False)
    return dataclasses.replace(op, reads=reads, kind=kind)


def _fetch(weight: View, origin: Origin, watched: bool) -> tuple[Op, Op]:
    storage = weight.storage
    ticket = _tickets.setdefault(storage, Storage(f"{storage}@host", 0, transfers.HOST)).flat(
        torch.uint8
    )
    on_card, tickets = storage.flat(torch.uint8), (ticket.storage,)
    return (
        Op(
            "ticket",
            transfers.TICKET,
            (),
            tickets,
            origin,
            False,
            (weight,),
            {"watched": watched},
            (ticket,),
        ),
        Op(
            "fetch",
            transfers.FETCH_WEIGHT,
            tickets,
            (storage,),
            origin,
            False,
            (ticket,),
            {},
            (on_card,),
        ),
    )


def weight_drops(problem: Problem) -> set[Drop]:
    """None is kept from forward to backward: whatever room is left holds weights for good."""
    streamed, forward = problem.program.streamed, problem.ops[: problem.program.boundary]
    last = {s: at for at, op in enumerate(forward if streamed else ()) for s in op.reads}
    return {(storage, at) for storage, at in last.items() if storage in streamed}
