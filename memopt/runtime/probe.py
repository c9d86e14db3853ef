"""Describe the machine in hand to the planner."""

import functools
import math
import sys

import torch

from .. import compat
from ..host import link
from ..plan.machine import PCIE_5, Card, Machine
from . import cublas, trials

_PIECE, _PIECES, _TRIALS = 4 << 20, 32, 3


class _Trials:
    workspace = staticmethod(trials.workspace)
    cublas_bytes = staticmethod(cublas.cublas_bytes)


def machine_in_hand(device: torch.device, triton: bool, may_run: bool, offload: bool) -> Machine:
    """Unless it `may_run` things there, it is known by its properties alone."""
    if device.type != "cuda":
        return Machine(triton=triton, trials=_Trials() if may_run else None)
    allocator, found = torch.cuda.get_allocator_backend(), torch.cuda.get_device_properties(device)
    may_run = may_run and allocator != "pluggable"  # such an allocator keeps no statistics
    hertz, memory_hertz = (getattr(found, f"{of}clock_rate", 0) * 1e3 for of in ("", "memory_"))
    card = Card(
        found.name,
        (found.major, found.minor),
        found.multi_processor_count,
        hertz,
        memory_hertz * getattr(found, "memory_bus_width", 0) / 4,  # two transfers a cycle, in bits
        found.total_memory,
        link_speed(device) if may_run and offload else PCIE_5,
    )
    lends = torch.backends.cudnn.enabled and compat.cuda.splits_blocks_exactly()
    return Machine(
        "cuda", card, triton, allocator == "native", _Trials() if may_run else None, lends
    )


def free_bytes(device: torch.device) -> int:
    """What a step could have of the card now, with some left for the allocator's gaps."""
    if device.type != "cuda" or torch.cuda.get_allocator_backend() != "native":
        return sys.maxsize
    free, total = torch.cuda.mem_get_info(device)
    allowed = torch.cuda.get_per_process_memory_fraction(device) * total
    reachable = min(allowed, free + torch.cuda.memory_reserved(device))
    return max(1, int(0.9 * (reachable - torch.cuda.memory_allocated(device))))


@functools.cache
def link_speed(device: torch.device) -> float:
    """Bytes a second each way, while both are in use. On some hosts that halves them."""
    host = torch.empty(2, _PIECES, _PIECE, dtype=torch.uint8, device="cpu", pin_memory=True)
    here = torch.empty(2, _PIECE, dtype=torch.uint8, device=device)
    stream = torch.cuda.current_stream(device)

    def seconds() -> float:
        start = stream.record_event(torch.cuda.Event(enable_timing=True))
        up = link.upload(((here[0], piece) for piece in host[0]), device)
        down = link.download(((piece, here[1]) for piece in host[1]), device)
        up()
        down()
        stop = stream.record_event(torch.cuda.Event(enable_timing=True))
        stop.synchronize()
        return start.elapsed_time(stop) / 1000

    return rounded(host[0].nbytes / min(seconds() for _ in range(_TRIALS)))


def rounded(speed: float) -> float:
    """Down to a coarse step, so that noise seldom changes a plan. PCIe's speeds lie mid-step."""
    return PCIE_5 * 2 ** (math.floor(2 * math.log2(1.15 * speed / PCIE_5)) / 2)
