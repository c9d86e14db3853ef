"""This process's part of the host's memory: within its container, and beside the other ranks."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import torch

_ROOT = Path("/")
_ASSUMED_BYTES = 16 << 30  # on Windows, which has no sysconf
# As torchrun, DeepSpeed, Open MPI, MPICH, MVAPICH and Slurm say how many ranks a machine has.
_RANK_VARIABLES = (
    "LOCAL_WORLD_SIZE",
    "LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "SLURM_STEP_TASKS_PER_NODE",
)


class _Files(NamedTuple):
    """Where one version of Linux's control groups keeps its figures."""

    mount: str
    limits: tuple[str, ...]
    usage: str
    file_cache: str  # its lines in memory.stat


_V1 = _Files(
    "sys/fs/cgroup/memory",
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    "total_(?:in)?active_file",
)
_V2 = _Files("sys/fs/cgroup", ("memory.max", "memory.high"), "memory.current", "(?:in)?active_file")


class _Group(NamedTuple):
    limit: int
    used: int  # without the file cache, which Linux gives up before it kills


def total() -> int:
    """The most bytes that this process can count on."""
    machine = _ASSUMED_BYTES
    if hasattr(os, "sysconf"):
        machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([machine, *(group.limit for group in _limited_groups())]) // _local_ranks()


def available() -> float:
    """The bytes that this process can take now without being killed. Infinite outside Linux."""
    machine = [kib << 10 for kib in _figures(_ROOT / "proc/meminfo", "MemAvailable:")]
    groups = [max(0, group.limit - group.used) for group in _limited_groups()]
    return min([math.inf, *machine, *groups]) / _local_ranks()


def _limited_groups() -> Iterator[_Group]:
    """The process's control groups, and those above them, where they have a limit."""
    for line in _read(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        files, path = _V1 if controllers else _V2, PurePosixPath(name.lstrip("/"))
        # A container may see its own group as the root, and none of the path that leads to it.
        for folder in (_ROOT / files.mount / each for each in (path, *path.parents)):
            if limits := [limit for file in files.limits for limit in _figures(folder / file)]:
                cache = sum(_figures(folder / "memory.stat", files.file_cache))
                yield _Group(min(limits), max(0, sum(_figures(folder / files.usage)) - cache))


def _figures(path: Path, label: str = "") -> list[int]:
    return [int(each) for each in re.findall(rf"^{label} *(\d+)", _read(path), re.MULTILINE)]


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""


def _local_ranks() -> int:
    # Slurm lists a count for each machine: "4(x2),3" is 4, 4 and 3.
    said = ",".join(os.environ.get(name, "") for name in _RANK_VARIABLES)
    ranks = max([1, *map(int, re.findall(r"(?:^|,)(\d+)", said))])
    joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    if joined and "LOCAL_WORLD_SIZE" not in os.environ:  # spawned: presumably a rank for each GPU
        world = torch.distributed.get_world_size()
        return max(ranks, min(world, torch.cuda.device_count() or world))
    return ranks
