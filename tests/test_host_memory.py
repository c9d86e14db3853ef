"""What the offload cap and `profile` take the host to have, on made-up /proc and /sys folders."""

import math

import pytest
import torch

from memopt import host_memory
from memopt.driver.options import Options
from memopt.report import meter

MIB = 1 << 20
CONTAINERS = {
    "v2": {
        "proc/self/cgroup": "0::/",
        "sys/fs/cgroup/memory.max": 800 * MIB,
        "sys/fs/cgroup/memory.high": "max",
        "sys/fs/cgroup/memory.current": 500 * MIB,
        "sys/fs/cgroup/memory.stat": f"file 9\ninactive_file {60 * MIB}\nactive_file {40 * MIB}",
    },
    "v2, limited further up": {
        "proc/self/cgroup": "0::/job/step",
        "sys/fs/cgroup/job/step/memory.max": "max",
        "sys/fs/cgroup/job/memory.max": 900 * MIB,
        "sys/fs/cgroup/job/memory.high": 800 * MIB,
        "sys/fs/cgroup/job/memory.current": 400 * MIB,
    },
    "v1, mounted at its own group": {
        "proc/self/cgroup": "5:cpu,cpuacct:/other\n4:memory:/docker/abc\n0::/",
        "sys/fs/cgroup/memory/other/memory.limit_in_bytes": MIB,
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 800 * MIB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 500 * MIB,
        "sys/fs/cgroup/memory/memory.stat": f"inactive_file 9\ntotal_inactive_file {100 * MIB}",
    },
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(host_memory, "_ROOT", tmp_path)
    for name in host_memory._RANK_VARIABLES:
        monkeypatch.delenv(name, raising=False)

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write


def cap_and_room():
    return Options(offload=True).host_bytes, meter.room(torch.device("cpu"))


@pytest.mark.parametrize("kind", CONTAINERS)
def test_a_containers_limit(machine, kind):
    machine(CONTAINERS[kind] | {"proc/meminfo": "MemFree: 1 kB\nMemAvailable:   9000000 kB"})
    assert cap_and_room() == (200 * MIB, 400 * MIB)
    machine({"proc/meminfo": "MemAvailable:   1024 kB"})
    assert cap_and_room() == (200 * MIB, MIB)


def test_no_limit(machine):
    cap, room = cap_and_room()
    assert cap > 200 * MIB and room == math.inf
    unlimited = {"sys/fs/cgroup/memory/memory.limit_in_bytes": 2**63 - 4096}
    machine({"proc/self/cgroup": "4:memory:/"} | unlimited)
    assert cap_and_room()[0] == cap


@pytest.mark.parametrize(
    ("name", "value", "ranks"),
    [
        ("LOCAL_WORLD_SIZE", "4", 4),
        ("OMPI_COMM_WORLD_LOCAL_SIZE", "2", 2),
        ("SLURM_STEP_TASKS_PER_NODE", "2(x16),4", 4),
        ("LOCAL_WORLD_SIZE", "0", 1),
        ("LOCAL_WORLD_SIZE", "many", 1),
    ],
)
def test_ranks_share_the_machine(machine, monkeypatch, name, value, ranks):
    machine(CONTAINERS["v2"])
    monkeypatch.setenv(name, value)
    assert cap_and_room() == (200 * MIB // ranks, 400 * MIB // ranks)


def test_spawned_ranks_have_a_gpu_each(machine, monkeypatch):
    machine(CONTAINERS["v2"])
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 16)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    assert cap_and_room() == (25 * MIB, 50 * MIB)
