import contextlib
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from compare import assert_planned
from torch import nn

import memopt
from memopt.kernels import launch


def test_kernels_launch_from_several_threads(device):
    model = memopt.optimize(nn.Sequential(nn.Tanh(), nn.GELU()), kernels="triton")
    batches = [torch.randn(64, 256, device=device) for _ in range(40)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model, batches))
    torch.testing.assert_close(results, [nn.functional.gelu(x.tanh()) for x in batches])
    assert_planned(model)


def summing(count):
    """Writes the sum of 1 to `count`, which it takes as that many arguments."""
    names = [f"s{index}" for index in range(count)]
    source = f"def kernel(out, {', '.join(names)}):\n    tl.store(out, {' + '.join(names)})\n"
    return launch.Launch(launch.define(source), (torch.int32,), tuple(range(1, count + 1)), 1)


def test_each_kernel_keeps_its_own_launcher(monkeypatch):
    """Against a stand-in for Triton 3.6, which loads every launcher into one module."""
    triton = pytest.importorskip("triton")
    module, launched = SimpleNamespace(), []

    def launcher(src, metadata):
        module.launch = lambda *arguments: launched.append(src)
        time.sleep(0.002)
        return module.launch

    class Compiled:
        metadata = function = packed_metadata = loaded = None

        def __init__(self, variant, architecture):
            self.src = variant[0]

        @property
        def run(self):
            self.loaded = self.loaded or launcher(self.src, self.metadata)
            return self.loaded

    driver = SimpleNamespace(active=SimpleNamespace(launcher_cls=launcher))
    monkeypatch.setattr(triton.runtime, "driver", driver)
    monkeypatch.setattr(launch, "_compile", Compiled)
    monkeypatch.setattr(launch, "_loaded", {})
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))

    launches = [summing(count) for count in range(1, 25)]
    with ThreadPoolExecutor(5) as pool:
        jobs = [pool.submit(launch.preload, launches[:20], 0)]
        jobs += [pool.submit(launch.bind, each, 0) for each in launches[20:]]
    for job in jobs:
        job.result()
    for each in launches:
        launch.bind(each, 0)(0, 0)
    assert launched == [each.function for each in launches]


@pytest.mark.gpu
def test_kernels_load_while_threads_switch_often(monkeypatch):
    launches = [summing(count) for count in range(1, 17)]
    out = torch.zeros((), dtype=torch.int32, device="cuda")
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for _ in range(20):
            monkeypatch.setattr(launch, "_loaded", {})
            launch.preload(launches, torch.cuda.current_device())
            for each in launches:
                launch.run(each, out)
                assert out.item() == sum(each.scalars)
    finally:
        sys.setswitchinterval(usual)
