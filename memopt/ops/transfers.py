"""Copies to and from the host, as ops of a plan: parked tensors, and weights that stream.

A copy is two ops, a start and a finish. The plan keeps its memory from any other use in between.
"""

import dataclasses
import weakref
from typing import Any

import torch

from .. import compat
from ..host import blocks, link
from ..ir import Form, OpKind

_fetched_again: list[tuple[torch.Tensor, torch.Tensor]] = []  # checksums: the first, and a later


def _await(holder: Any, arrival: link.Arrival) -> None:
    # The wait also happens if an exception ends the step early, and so frees the memory.
    holder.wait_for_copy = weakref.finalize(holder, arrival)


def _start_offload(source: torch.Tensor) -> torch.Tensor:
    host = torch.empty(source.shape, dtype=source.dtype, device="cpu", pin_memory=source.is_cuda)
    _await(host, link.download([(host, source)], source.device))
    return host


def _start_prefetch(host: torch.Tensor, *, out: torch.Tensor) -> None:
    _await(host, link.upload([(out, host)], out.device))


def _finish(host: Any, on_device: torch.Tensor, *, out: torch.Tensor | None = None) -> None:
    host.wait_for_copy()


def _fetch(host: torch.Tensor, *, out: torch.Tensor) -> None:
    out.copy_(host, non_blocking=True)


def _to_host(source: torch.Tensor) -> torch.Tensor:
    return blocks.empty_like(source).copy_(source)


def _ticket(weight: torch.Tensor, *, watched: bool) -> torch.Tensor:
    """An empty tensor that stands for a weight through one call, wherever that lives by then."""
    ticket: Any = torch.empty(0, dtype=torch.uint8, device="cpu")
    ticket.weight, ticket.version = weight, compat.tensors.version(weight)
    ticket.watched, ticket.checksum = watched, None
    return ticket


def _start_weight(ticket: Any, *, out: torch.Tensor) -> None:
    weight = ticket.weight
    if compat.tensors.version(weight) != ticket.version:
        raise _changed()
    source = weight.as_strided((out.numel() // weight.itemsize,), (1,)).view(torch.uint8)
    _await(ticket, link.upload([(out, source)], out.device))


def _finish_weight(ticket: Any, on_device: torch.Tensor, *, out: torch.Tensor) -> None:
    ticket.wait_for_copy()
    if (
        ticket.watched
    ):  # `.data` is written without a version, and a fingerprint would cross the link
        checksum = out[: len(out) // 8 * 8].view(torch.int64).sum()
        if ticket.checksum is None:
            ticket.checksum = checksum
        else:
            _fetched_again.append((ticket.checksum, checksum))


def check_weights() -> None:
    """Raise if one has been fetched twice in a call, and was not the same. Waits for the card."""
    pairs, _fetched_again[:] = _fetched_again[:], []
    for device in {first.device for first, _ in pairs}:
        before, after = map(torch.stack, zip(*(each for each in pairs if each[0].device == device)))
        if not before.equal(after):
            raise _changed()


def _changed() -> RuntimeError:
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        "operation since forward: a weight that memopt fetches from the host again in backward. "
        "Change it, or step its optimizer, only after backward."
    )


def _overlapping(form: Form, run: Any) -> OpKind:
    return OpKind(form, run, recomputable=False, effect=True, link_bytes=lambda op: 0)


def exposed(nbytes: int) -> int:
    """The part of a weight's fetch that is taken to hold the card up."""
    return nbytes // 4


def stalling(kind: OpKind) -> OpKind:
    """The same, where no work is left to hide the copy behind."""
    return dataclasses.replace(kind, link_bytes=lambda op: op.reads[0].nbytes)


START_OFFLOAD = _overlapping(Form.ALLOCATES, _start_offload)
FINISH_OFFLOAD = _overlapping(Form.ALLOCATES, _finish)
START_PREFETCH = _overlapping(Form.FILLS, _start_prefetch)
FINISH_PREFETCH = _overlapping(Form.FILLS, _finish)
FETCH = stalling(OpKind(Form.FILLS, _fetch))

TO_HOST = stalling(OpKind(Form.ALLOCATES, _to_host, recomputable=False))
TICKET = OpKind(Form.ALLOCATES, _ticket)
# The search sees one op, which it may repeat. The schedule splits that in two, and starts it early.
FETCH_WEIGHT = OpKind(Form.FILLS, link_bytes=lambda op: exposed(op.writes[0].nbytes))
START_WEIGHT = OpKind(Form.FILLS, _start_weight, recomputable=False, link_bytes=lambda op: 0)
FINISH_WEIGHT = dataclasses.replace(START_WEIGHT, run=_finish_weight)
