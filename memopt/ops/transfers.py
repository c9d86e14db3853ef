"""Copies to and from the host, as ops of a plan: parked tensors, and weights that stream.

The search sees a copy as one op. The schedule splits that into a start and a finish, and keeps the
memory at both ends from any other use in between.
"""

import weakref
from typing import Any, NamedTuple

import torch

from .. import compat
from ..host import blocks, link
from ..ir import Form, Op, OpKind, Storage

HOST = torch.device("cpu", 0)  # with an index, so that it is never the device being planned

_fetched_again: list[tuple[torch.Tensor, torch.Tensor]] = []  # checksums: the first, and a later


def _await(holder: Any, arrival: link.Arrival) -> None:
    # The wait also happens if an exception ends the step early, and so frees the memory.
    holder.wait_for_copy = weakref.finalize(holder, arrival)


def _start_send(source: torch.Tensor) -> torch.Tensor:
    host = blocks.lend(source.nbytes, source.device).view(source.dtype)
    _await(host, link.download([(host, source)], source.device))
    return host


def _start_fetch(host: torch.Tensor, *, out: torch.Tensor) -> None:
    _await(host, link.upload([(out, host)], out.device))


def _finish(host: Any, on_device: torch.Tensor, *, out: torch.Tensor | None = None) -> None:
    host.wait_for_copy()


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


def _waiting(form: Form, share: float) -> OpKind:
    """For the search, which takes the card to wait for this share of the copy."""

    def link_bytes(op: Op) -> int:
        return int(share * on_card(op).nbytes)

    return OpKind(form, recomputable=form is Form.FILLS, link_bytes=link_bytes)


def on_card(copy: Op) -> Storage:
    """That end of a copy, or of its start."""
    return copy.writes[0] if copy.form is Form.FILLS else copy.reads[0]


class Halves(NamedTuple):
    start: OpKind
    finish: OpKind


def _halves(form: Form, start: Any, finish: Any) -> Halves:
    return Halves(*(OpKind(form, run, link_bytes=lambda op: 0) for run in (start, finish)))


SENDING = _halves(Form.ALLOCATES, _start_send, _finish)
FETCHING = _halves(Form.FILLS, _start_fetch, _finish)
STREAMING = _halves(Form.FILLS, _start_weight, _finish_weight)

TICKET = OpKind(Form.ALLOCATES, _ticket)
FETCH_WEIGHT = _waiting(Form.FILLS, 1 / 4)
SEND, FETCH = _waiting(Form.ALLOCATES, 3 / 4), _waiting(Form.FILLS, 3 / 4)
# Where the link has time to spare. A copy still takes some of the card's bandwidth.
HIDDEN_SEND, HIDDEN_FETCH = _waiting(Form.ALLOCATES, 1 / 25), _waiting(Form.FILLS, 1 / 25)

HALVES = {
    **dict.fromkeys([SEND, HIDDEN_SEND], SENDING),
    **dict.fromkeys([FETCH, HIDDEN_FETCH], FETCHING),
    FETCH_WEIGHT: STREAMING,
}
