"""What a report is for: the device in hand, or a card that is not there, and how much of it."""

import contextlib
import dataclasses
import re
import reprlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .. import host_memory
from ..compat.prediction import dropout_as_on_a_card
from ..driver.cap import cap_bytes
from ..driver.options import Options
from ..errors import BadInput, setting
from ..ir import Op
from ..ops.base.kinds import cpu_stands_in
from ..plan.machine import CARDS, CUBLAS_BYTES, Card, Machine
from ..runtime.probe import machine_in_hand
from ..sizes import parse_bytes, parse_percent
from . import workspaces

USUAL_CARD = "H100"  # where there is no GPU, and none is named
_CONTEXT_BYTES = 512 << 20  # what CUDA takes of a card for itself
_CPU = torch.device("cpu")


class _Untried(NamedTuple):
    """What trials would find on a card."""

    thread_bytes: int

    def workspace(self, op: Op) -> int | None:
        """None leaves it to the planner's own estimate."""
        return workspaces.attention_backward(op.name, op.args)

    def cublas_bytes(self, device: torch.device, backward: bool) -> int:
        return self.thread_bytes * (1 + backward)


class Target(NamedTuple):
    device: torch.device  # of the tensors that are traced
    named: Machine | None = None  # unless it is the device in hand

    @staticmethod
    def of(here: torch.device, device: Any, card: Any, wants_card: bool) -> "Target":
        """For a model that is `here`. Unless a device is given, one that `wants_card` gets one."""
        if card is not None and not isinstance(card, str):
            raise TypeError(f'card must be a name, such as "A100"; got {reprlib.repr(card)}')
        if device is not None:
            here = _parsed(device)
        elif here.type != "cuda" and (wants_card or card is not None):
            here = torch.device("cuda")
        if here.type == "meta":
            here = torch.device("cuda") if torch.cuda.is_available() else _CPU
        if here.type == "cuda" and not torch.cuda.is_available():
            here, card = _CPU, USUAL_CARD if card is None else card
        elif here.type == "cuda" and here.index is None:
            here = torch.device("cuda", torch.cuda.current_device())
        if card is None:
            return Target(here)
        return Target(here, dataclasses.replace(named_machine(card), device_type=here.type))

    @property
    def is_card(self) -> bool:
        return self.named is not None or self.device.type == "cuda"

    @property
    def machine(self) -> Machine:
        """For its speeds."""
        return self.named or machine_in_hand(self.device, False, False, False)

    def untried(self, options: Options) -> Machine:
        """A card to plan for, on which nothing is run."""
        if self.named is None:
            triton = options.uses_triton(self.device)
        else:
            triton = self.named.triton and options.kernels != "torch"
        return dataclasses.replace(self.machine, triton=triton, trials=_Untried(self.cublas_bytes))

    @property
    def cublas_bytes(self) -> int:
        """The workspace that PyTorch gives cuBLAS for each thread: forward's, and backward's."""
        card = self.machine.card
        return 0 if card is None else CUBLAS_BYTES if card.capability >= (9, 0) else 9 << 20

    @property
    def name(self) -> str:
        card = self.machine.card
        return "CPU" if card is None else card.name

    @property
    def capacity(self) -> int:
        """The most that a job can have of it."""
        card = self.machine.card
        return host_memory.total() if card is None else usable_bytes(card)

    def bytes_of(self, memory: Any) -> int:
        """What `memory=` comes to here."""
        if self.named is None or self.named.card is None:
            return cap_bytes(memory, self.device)
        if share := parse_percent(memory):
            return int(share * self.named.card.memory_bytes)
        return parse_bytes(memory) or self.capacity

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        """Where the CPU stands in for a card, it is traced and priced as one."""
        if self.named is None or self.device.type == "cuda":
            yield
            return
        before = cpu_stands_in.set(True)
        try:
            with dropout_as_on_a_card():
                yield
        finally:
            cpu_stands_in.reset(before)


def named_machine(card: str) -> Machine:
    """It also reads "rtx4090" and "RTX-4090"."""
    return Machine.named(re.sub(r"(?i)(rtx)[-_]?(?=\d)", r"\1 ", card))


def usable_bytes(card: Card) -> int:
    """What `memory="auto"` finds on it, when nothing else runs there."""
    return int(0.97 * (card.memory_bytes - _CONTEXT_BYTES))


def smallest_card_with(nbytes: int) -> Card | None:
    enough = (card for card in CARDS if usable_bytes(card) >= nbytes)
    return min(enough, key=lambda card: card.memory_bytes, default=None)


def _parsed(device: Any) -> torch.device:
    try:
        found = torch.device("cuda", device) if type(device) is int else torch.device(device)
    except (RuntimeError, TypeError):
        found = None
    count = torch.cuda.device_count()
    if found is None or found.type not in ("cpu", "cuda") or (found.index or 0) >= max(1, count):
        known = ", ".join(["cpu", "cuda", *(f"cuda:{index}" for index in range(count))])
        raise BadInput(f"{setting('device')} must be one of {known}; got {reprlib.repr(device)}")
    return _CPU if found.type == "cpu" else found
