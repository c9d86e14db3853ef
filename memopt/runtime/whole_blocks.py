"""Keep CUDA's allocator from splitting its blocks, for steps that nearly fill a cap.

A small tensor that is cut from a large block keeps all of it reserved, and under a cap the next
large tensor then finds no room. Whole blocks can always be given back and made again in other
sizes. That waits for the card, so it is done only where the gaps would not fit otherwise.
"""

import weakref

import torch

from .. import compat
from ..plan.plan import Plan

_UNSPLIT = "max_split_size_mb:21"  # tensors of a few MiB share blocks of 20

_jobs: dict[int, weakref.finalize] = {}
_before: list[str] = []  # the allocator's settings
_frees: dict[torch.device, int] = {}  # when the last step started


def gap_bytes(plan: Plan, cap: int) -> int:
    """What split blocks may waste, where that is more than a cap's margin takes care of.

    That is if much is beside the arena, or one large tensor, such as an embedding's gradient.
    """
    matters = 4 * plan.outside_bytes > cap or 10 * plan.largest_outside_bytes > cap
    return plan.outside_bytes // 2 * matters


def keep_for(job: object) -> None:
    """For the whole process, until that dies or is released."""
    if id(job) in _jobs or torch.cuda.get_allocator_backend() != "native":
        return
    if not _jobs:
        settings = compat.cuda.allocator_settings()
        if "expandable_segments:True" in settings.replace(" ", ""):  # those leave no gaps
            return
        _before[:] = [settings]
        compat.cuda.set_allocator_settings(",".join(filter(None, [settings, _UNSPLIT])))
        torch.cuda.empty_cache()
    _jobs[id(job)] = finalizer = weakref.finalize(job, _forget, id(job))
    finalizer.atexit = False


def release(job: object) -> None:
    if id(job) in _jobs:
        _jobs[id(job)]()


def _forget(key: int) -> None:
    del _jobs[key]
    if not _jobs:
        compat.cuda.set_allocator_settings(_before.pop())


def start_afresh(device: torch.device) -> None:
    """Before a step. If the last one had to trade blocks, this one will not want those it left.

    Giving them back now, while the card is idle, spares a wait in the middle of the step.
    """
    if _jobs and device.type == "cuda":
        if _frees.get(device) not in (None, frees := compat.cuda.blocks_freed(device)):
            torch.cuda.empty_cache()
            frees = compat.cuda.blocks_freed(device)
        _frees[device] = frees


def are_kept() -> bool:
    return bool(_jobs)
