import numpy as np
import psutil
import pytest
import torch
from compare import assert_planned
from memory import peak_bytes
from networks import network
from torch import nn

import memopt
from memopt.driver.examples import Example, example_for, shapes_of
from memopt.driver.manager import Manager
from memopt.driver.options import Options
from memopt.driver.rehearsal import rehearse
from memopt.kernels import support
from memopt.plan.budget import Budget

SIZE = (4, 3, 8, 8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_size": (4, 5, 8, 8)}, "input_size"),
        ({"input_size": (4, 3, 0, 8)}, "input_size must be a shape"),
        ({"input_size": "large"}, "input_size must be a shape"),
        ({"input_size": torch.zeros(4, 5, 8, 8)}, "fails on this batch"),
        ({"input_size": SIZE, "example_inputs": (torch.zeros(SIZE),)}, "not both"),
        ({"input_size": np.zeros(SIZE)}, "example_inputs"),
        ({"input_size": "[(2, 4), (2, 5)]"}, "input_size must be a shape"),
        ({"input_size": (10**20, 3, 8, 8)}, "input_size is too large: the limits"),
        ({"input_size": 10**5000}, "input_size is too large: the limits"),
        ({"input_size": (1,) * 33}, "input_size is too large: the limits"),
        ({"input_size": (1 << 36, 3, 8, 8)}, "input_size is too large: .* 49152.00 GiB"),
        *(({"budget": x}, "budget must be") for x in ("8X", "101%", "0%", "50", 50.0, "-8G")),
        *(({"budget": x}, "budget must be") for x in (2**64, "9" * 400 + "G", float("inf"))),
        *(({"offload": x}, "offload must be") for x in ("101%", "8", "1K", 2**64)),
        ({"sharing": "all"}, "sharing must be one of 'packed'"),
        ({"kernels": "cuda"}, "kernels must be one of 'auto'"),
        ({"mode": "train"}, "mode must be one of"),
        ({"inplace": "yes"}, "inplace must be one of"),
        ({"remove_grads": True}, "remove_grads=True is for inference"),
        ({"bugdet": 0.5}, "bugdet"),
    ],
)
def test_bad_input_is_named_and_the_model_left_alone(arguments, message):
    model = network("residual", 1)
    before = {name: value.clone() for name, value in model.state_dict().items()}, set(vars(model))
    with pytest.raises((ValueError, TypeError), match=message):
        memopt.optimize(model, **arguments)
    torch.testing.assert_close(model.state_dict(), before[0], rtol=0, atol=0)
    assert set(vars(model)) == before[1]


@pytest.mark.parametrize(
    ("spellings", "nbytes"),
    [
        (["8G", "8g", " 8 G ", "8Gi", "8GiB", "8192M", "8589934592", np.int64(8 << 30)], 8 << 30),
        (["8GB", "8 gb", "8e9", 8e9, "8_000_000_000", ".008TB"], 8 * 10**9),
    ],
)
def test_spellings_of_a_size(spellings, nbytes):
    assert {Budget.parse(each) for each in spellings} == {Budget(nbytes=nbytes)}
    assert {Options(offload=each).host_bytes for each in spellings} == {nbytes}


def test_spellings_of_a_share_and_of_a_shape():
    assert {Budget.parse(each) for each in ("50%", "50.0 %", "0.5", ".5")} == {Budget(0.5)}
    assert Budget.parse("100%") == Budget.parse("1") == Budget(1.0)
    assert Options(offload="25%").host_bytes == Options(offload=True).host_bytes
    shapes = "(4, 3, 8, 8)", "[4,3,8,8,]", "4 3 8 8", "4X3x8*8", str(torch.Size(SIZE))
    assert [shapes_of(each) for each in shapes] == [[SIZE]] * len(shapes)


def test_only_a_module_or_a_function_is_accepted():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
        memopt.optimize(nn.Linear(8, 8).state_dict(), SIZE)
    with pytest.raises(TypeError, match="the class Linear: pass an instance"):
        memopt.optimize(nn.Linear, SIZE)
    with pytest.raises(TypeError, match="model is TorchScript"):
        memopt.optimize(torch.jit.script(nn.Linear(8, 8)), (4, 8))


@pytest.mark.parametrize("mode", ["training", "inference"])
def test_mode_says_what_is_planned_and_changes_nothing(device, mode):
    model = network("residual", 1).to(device).train(mode == "inference")
    (plan,) = memopt.status(memopt.optimize(model, SIZE, mode=mode)).plans
    assert mode in repr(plan) and model.training == (mode == "inference")
    with torch.set_grad_enabled(mode == "training"):
        model.train(mode == "training")(torch.randn(SIZE, device=device))
    assert memopt.status(model).plans == [plan]


def test_remove_grads_lasts_until_restore(device):
    model, x = network("residual", 1).to(device), torch.randn(SIZE, device=device)
    model[0].requires_grad_(False)
    model(x).sum().backward()
    flags = [parameter.requires_grad for parameter in model.parameters()]
    memopt.optimize(model.eval(), SIZE, remove_grads=True)
    assert not model(x).requires_grad and all(p.grad is None for p in model.parameters())
    assert_planned(model)
    assert [p.requires_grad for p in memopt.restore(model).parameters()] == flags
    assert "forward" not in vars(model) and memopt.status(model).plans == []


def test_optimizing_again_replaces_the_options(device):
    model = memopt.optimize(network("residual", 1).to(device), SIZE, budget=1 << 30)
    assert memopt.status(model).plans[0].buffers
    assert not memopt.status(memopt.optimize(model, SIZE, sharing="none")).plans[0].buffers


def test_an_int_names_no_batch_and_a_list_names_several_inputs(device):
    model = memopt.optimize(network("residual", 1).to(device), 8, budget="2KiB")
    assert not memopt.status(model).plans
    bilinear = memopt.optimize(nn.Bilinear(3, 4, 2).to(device), [(5, 3), (5, 4)])
    assert len(memopt.status(bilinear).plans) == 1


def test_optimize_does_not_need_eagers_memory():
    model, size = network("residual", 8), (256, 3, 32, 32)
    peak = peak_bytes(lambda: memopt.optimize(model, size), torch.device("cpu"))
    assert peak < memopt.status(model).plans[0].eager_peak_bytes / 50


def test_planning_fills_no_batch(monkeypatch):
    def shortfall(self, graphs):  # asked while the example is still alive
        resident.append(psutil.Process().memory_info().rss)

    monkeypatch.setattr("memopt.driver.planned.Steps.shortfall", shortfall)
    resident = []
    for rows in (2, 1 << 18):
        memopt.optimize(nn.Linear(1024, 1), (rows, 1024))
    assert resident[1] - resident[0] < 256 << 20


@pytest.mark.gpu
def test_planning_allocates_no_batch_on_the_gpu():
    model, size = nn.PReLU().cuda(), (1 << 18, 1024)
    example = example_for(model, size, None, None)
    assert example.hollow and example.args[0].is_cuda
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert rehearse(model, Manager(Options()), example, None).sites
    assert torch.cuda.max_memory_allocated() - before < 64 << 20


class Reading(nn.Linear):
    def forward(self, x):
        return super().forward(self.before(x))


def breaking(x):
    y = x.sin()
    torch._dynamo.graph_break()
    return y + x


@pytest.mark.filterwarnings("ignore::memopt.MemoptWarning")
@pytest.mark.parametrize(
    "before", [torch.sin, breaking, torch.compiler.disable(torch.cos), lambda x: x + x.max().item()]
)
def test_a_large_batch_is_filled_only_if_the_model_must_run(device, before, monkeypatch):
    monkeypatch.setattr("memopt.driver.examples._FILLED_BYTES", 0)
    filled, fill = [], Example.filled
    monkeypatch.setattr(Example, "filled", lambda self: filled.append(self) or fill(self))
    model, x = Reading(8, 8, device=device), torch.randn(4, 8, device=device)
    model.before = before
    expected = model(x)
    plans = memopt.status(memopt.optimize(model, (4, 8))).plans
    assert plans and len(filled) == (before is not torch.sin)
    torch.testing.assert_close(model(x), expected)
    assert before is not torch.sin or memopt.status(model).plans == plans
    with pytest.raises(ValueError, match=r"fails on input_size=\(4, 7\): .*cannot be multiplied"):
        memopt.optimize(model, (4, 7))


def test_a_module_without_weights_may_ask_for_triton_wherever_it_will_run(monkeypatch):
    monkeypatch.setattr(support, "triton_runs_on", lambda device: device.type == "cuda")
    assert memopt.status(memopt.optimize(torch.nn.ReLU(), kernels="triton")).optimized
