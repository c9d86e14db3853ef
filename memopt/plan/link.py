"""How fast pinned host memory is reached. It differs between machines that have the same card."""

import functools
import math

import torch

PCIE_5 = 5e10  # bytes a second, either way
_PIECE, _PIECES, _TRIALS = 4 << 20, 16, 3


@functools.cache
def measured(device: torch.device) -> float:
    """Bytes a second in the slower direction."""
    host = torch.empty(_PIECES, _PIECE, dtype=torch.uint8, device="cpu", pin_memory=True)
    here = torch.empty(_PIECE, dtype=torch.uint8, device=device)
    stream = torch.cuda.current_stream(device)

    def seconds(upload: bool) -> float:
        start = stream.record_event(torch.cuda.Event(enable_timing=True))
        for piece in host:
            target, source = (here, piece) if upload else (piece, here)
            target.copy_(source, non_blocking=True)
        stop = stream.record_event(torch.cuda.Event(enable_timing=True))
        stop.synchronize()
        return start.elapsed_time(stop) / 1000

    slower = max(min(seconds(upload) for _ in range(_TRIALS)) for upload in (False, True))
    return rounded(host.nbytes / slower)


def rounded(speed: float) -> float:
    """Down to a coarse step, so that noise seldom changes a plan. PCIe's speeds lie mid-step."""
    return PCIE_5 * 2 ** (math.floor(2 * math.log2(1.15 * speed / PCIE_5)) / 2)
