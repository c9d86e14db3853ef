"""The options of `optimize`, checked once."""

import reprlib
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import host_memory
from ..errors import BadInput, setting
from ..kernels import support
from ..plan.budget import Budget
from ..sizes import parse_bytes, parse_percent


def one_of(name: str, value: Any, *choices: Any) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        listed = ", ".join(map(repr, choices))
        raise BadInput(f"{setting(name)} must be one of {listed}; got {reprlib.repr(value)}")


@dataclass(frozen=True)
class Options:
    """Those with a `help` are flags of `memopt profile`."""

    budget: Any = field(
        default=None,
        metadata={"help": "a share of eager's memory (0.5, 50%%), a size (8G), or min"},
    )
    sharing: str = field(default="packed", metadata={"help": "packed, module_type or none"})
    inplace: bool = True
    offload: bool | int | str = field(
        default=False,
        metadata={
            "help": "allow saved tensors in pinned host memory, up to a cap such as 8G if given"
        },
    )
    kernels: str = "auto"
    memory: Any = None

    def __post_init__(self) -> None:
        Budget.parse(self.budget)
        if self.memory is not None:
            self._check_memory()
        one_of("sharing", self.sharing, "packed", "module_type", "none")
        one_of("inplace", self.inplace, True, False)
        self.host_bytes  # noqa: B018  # checks `offload`
        one_of("kernels", self.kernels, "auto", "triton", "torch")

    def _check_memory(self) -> None:
        if self.budget is not None:
            raise BadInput(
                "Give memory or budget, not both: memory caps the whole job, and budget one step"
            )
        if not (self.memory == "auto" or parse_bytes(self.memory) or parse_percent(self.memory)):
            raise BadInput(
                'memory must be bytes, a size such as "8GiB", a percentage of the card such as '
                f'"50%", or "auto"; got {reprlib.repr(self.memory)}'
            )

    @property
    def host_bytes(self) -> int:
        """The pinned host memory that one call may use: by default a quarter of the process's."""
        if isinstance(self.offload, bool):
            return self.offload and host_memory.total() // 4
        if fraction := parse_percent(self.offload):
            return int(fraction * host_memory.total())
        if (cap := parse_bytes(self.offload) or 0) < 1 << 20:
            raise BadInput(
                "offload must be True, False, or a cap of at least 1 MiB on host memory: bytes, a "
                'size such as "8GiB" or a percentage such as "50%"; '
                f"got {reprlib.repr(self.offload)}"
            )
        return cap

    def uses_triton(self, device: torch.device) -> bool:
        if self.kernels == "auto":
            return device.type == "cuda" and support.triton_runs_on(device)
        if self.kernels == "triton" and not support.triton_runs_on(device):
            raise BadInput(
                f'kernels="triton" cannot run on {device}: it needs Triton, and a GPU of compute '
                'capability 8.0 or TRITON_INTERPRET=1. Use kernels="auto" or "torch"'
            )
        return self.kernels == "triton"
