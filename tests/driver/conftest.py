"""The settings that the drop-in tests run under.

A test runs in float64 on the CPU, and in float32, and so in Triton, on a GPU. A file or a test can
choose otherwise with the mark `settings`. To run them all under one setting:

    pytest tests/driver --sharing module_type --dtype float32 --kernels triton --device cpu
"""

import functools

import pytest
import torch
from driver.twins import Twins

import memopt

SHARINGS = ("packed", "module_type", "none")


def pytest_addoption(parser):
    parser.addoption("--device", help="default: the GPU if there is one")
    parser.addoption("--dtype", choices=("float64", "float32"))
    parser.addoption("--kernels", choices=("auto", "triton", "torch"))
    parser.addoption("--sharing", choices=SHARINGS)


def pytest_configure(config):
    config.addinivalue_line("markers", "settings(dtype, kernels, sharing): for the twins")
    config.addinivalue_line("markers", "may_run_eagerly: passes even if no call was planned")
    config.addinivalue_line("markers", "may_fall_back: some calls, or parts, may run eagerly")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("may_run_eagerly") or item.get_closest_marker("may_fall_back"):
            item.add_marker(pytest.mark.filterwarnings("ignore::memopt.MemoptWarning"))


@pytest.fixture
def device(request, device, monkeypatch):
    """With reproducible convolutions."""
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return torch.device(request.config.getoption("--device", None) or device)


@pytest.fixture
def settings(request, device):
    chosen = {
        "dtype": "float32" if device.type == "cuda" else "float64",
        "kernels": "auto",
        "sharing": "packed",
    }
    for mark in reversed(list(request.node.iter_markers("settings"))):
        chosen |= mark.kwargs
    chosen = {
        name: request.config.getoption(f"--{name}", None) or each for name, each in chosen.items()
    }
    return getattr(torch, chosen.pop("dtype")), chosen


@pytest.fixture
def optimize(request, settings):
    """memopt.optimize at its most aggressive. Unless marked, a test fails if a call ran eagerly."""
    models = []

    def aggressive(model, *args, **kwargs):
        models.append(model)
        return memopt.optimize(model, *args, **{"budget": "min", **settings[1], **kwargs})

    yield aggressive
    marks = {mark.name for mark in request.node.iter_markers()}
    statuses = [memopt.status(model) for model in models]
    if models and "may_run_eagerly" not in marks:  # a skipped test has none
        assert any(status.planned_calls for status in statuses), "no call was planned"
    if not marks & {"may_run_eagerly", "may_fall_back"}:
        assert not [status.eager_calls for status in statuses if status.eager_calls]


@pytest.fixture
def pair(optimize, device, settings):
    """`pair(model, *arguments_of_optimize)` makes Twins."""
    return functools.partial(Twins, optimize, device, dtype=settings[0])
