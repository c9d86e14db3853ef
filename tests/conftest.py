"""Shared set-up. Without a GPU, Triton's kernels run in its interpreter."""

import gc
import importlib.util
import os

if "PYTEST_XDIST_WORKER" in os.environ:  # threads that wait for a core are ten times slower
    os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is first imported
    if importlib.util.find_spec("triton"):
        import bounds
        import interpreter

        bounds.install()
        interpreter.speed_up()
if "PYTEST_XDIST_WORKER" in os.environ:  # a plugin may have loaded torch before this file
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture
def device():
    """The GPU if there is one, else the CPU; seeded."""
    torch.manual_seed(0)
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(params=["triton", "torch"])
def kernels(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return request.param


def pytest_runtest_logstart():
    """Or every collection walks the millions of objects that imports and earlier tests left."""
    gc.collect()
    gc.freeze()
