"""What only another process can show: repeatability, and Dynamo's changes on its first use."""

import json
import subprocess
import sys

import pytest
import torch
from compare import assert_planned
from driver import launch
from driver.twins import ConvNet, step

import memopt


def global_settings():
    import torch._dynamo.config
    import torch._functorch.config

    return {
        "dynamo": torch._dynamo.config.get_config_copy(),
        "functorch": torch._functorch.config.get_config_copy(),
        "validation": torch.distributions.Distribution._validate_args,
        "cudnn": (torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic),
        "precision": torch.get_float32_matmul_precision(),
        "modes": (torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()),
        "upsampling": set(torch.ops.aten.upsample_nearest2d.vec.py_kernels),
    }


def test_a_model_that_dies_at_exit_is_silent():
    code = (
        "import torch, memopt, memopt.driver.install as install\n"
        "torch.install, torch.model = install, memopt.optimize(torch.nn.Linear(2, 2))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "Traceback" not in done.stderr


@pytest.mark.gpu
def test_optimizing_before_any_backward_is_silent():
    code = "import torch, memopt; memopt.optimize(torch.nn.Linear(64, 64).cuda(), (8, 64))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "Warning" not in done.stderr


def train():
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = memopt.optimize(ConvNet().to(device), budget="min")
    sgd = torch.optim.SGD(model.parameters(), lr=1e-3)
    for _ in range(4):
        step(model, (64, 3, 32, 32))
        sgd.step()
    assert_planned(model)
    return [tensor.tolist() for tensor in model.state_dict().values()]


def deterministically(function):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True)
    try:
        return function()
    finally:
        torch.use_deterministic_algorithms(False)
        torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def other_process():
    finished = launch.python(__file__)
    assert finished.returncode == 0, finished.stderr[-3000:]
    return json.loads(finished.stdout.splitlines()[-1])


def test_no_global_setting_changes(other_process):
    assert other_process["changed"] == []


def test_two_deterministic_runs_are_bit_identical(other_process):
    assert deterministically(train) == other_process["weights"]


if __name__ == "__main__":
    before = global_settings()
    weights = deterministically(train)
    changed = [name for name, value in global_settings().items() if value != before[name]]
    print(json.dumps({"changed": changed, "weights": weights}))
