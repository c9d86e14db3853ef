import copy
import functools

import pytest
import torch
from compare import assert_planned, observe
from networks import network
from planning import captures, cuda_graphs_for_small_models, in_the_last_form, plan_of
from torch import nn

import memopt
from memopt.runtime.cuda_graphs import CudaGraphs

SHAPE = (8, 3, 16, 16)


@pytest.fixture(autouse=True)
def with_graphs(monkeypatch, device):
    def functions(self, given, memory, capture):
        return [functools.partial(stretch, given, memory) for stretch in self.stretches]

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if device.type == "cpu":
        monkeypatch.setattr(CudaGraphs, "find", functions)
    with cuda_graphs_for_small_models():
        yield


def twins(kind, device):
    model = network(kind).to(device)
    for module in model.modules():  # no kinks, at which rounding could flip a gradient
        for name, child in module.named_children():
            if isinstance(child, nn.ReLU):
                setattr(module, name, nn.SiLU())
    return model, memopt.optimize(copy.deepcopy(model), SHAPE)


def same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("kind", ["squeeze_excite", "dense", "attention"])
def test_training_follows_eager(device, kind):
    eager, ours = twins(kind, device)
    kept = []
    for _ in range(5):
        x = torch.randn(SHAPE, device=device)
        kept.append((observe(ours, [x]), observe(eager, [x])))
        for model in (eager, ours):
            for parameter in model.parameters():
                parameter.data.mul_(0.9)
    for got, expected in kept:  # later replays have not touched earlier outputs or gradients
        same(got, expected)
    plan = memopt.status(ours).plans[-1]
    assert sum(map(len, plan.stretches)) > len(plan.schedule.instructions) / 8
    assert device.type == "cpu" or (captures(ours) and all(captures(ours)))
    assert_planned(ours)


def replayed(model):
    plan = plan_of(model)
    return [plan.schedule.instructions[now] for stretch in plan.stretches for now in stretch]


@pytest.mark.parametrize("cublas", [True, False])
def test_each_trip_of_a_loop_replays_its_own_tile(device, cublas):
    def block():
        widening = nn.Linear(16, 256), nn.GELU(), nn.LayerNorm(256), nn.Linear(256, 16)
        return nn.Sequential(nn.LayerNorm(16), *widening)

    eager = nn.Sequential(block(), block(), nn.Tanh()).to(device)
    with cuda_graphs_for_small_models(cublas), in_the_last_form(4):
        ours = memopt.optimize(copy.deepcopy(eager))
        for _ in range(5):
            x = torch.randn(203, 16, device=device)
            same(observe(ours, [x]), observe(eager, [x]))
    moving = (s.window.stride for each in replayed(ours) for s in each.op.touched() if s.window)
    assert any(moving) or not cublas
    assert any(each.op.kind.uses_cublas for each in replayed(ours)) == cublas
    assert device.type == "cpu" or (captures(ours) and all(captures(ours)))
    assert_planned(ours)


def test_several_forwards_a_retained_graph_and_moved_parameters(device):
    eager, ours = twins("squeeze_excite", device)
    for turn in range(6):
        batches, results = [torch.randn(SHAPE, device=device) for _ in range(2)], []
        for model in (eager, ours):
            model.zero_grad()
            loss = sum(model(x).square().sum() for x in batches)
            model[0][1].bias.data.add_(0.1)  # eager's backward does not read this
            loss.backward(retain_graph=turn == 4)
            results.append([parameter.grad for parameter in model.parameters()])
            if turn == 2:
                model[0][0].weight.data = model[0][0].weight.data * 2
        same(results[1], results[0])
    assert_planned(ours)


@pytest.mark.gpu
def test_inference_on_a_side_stream_and_inside_the_users_own_graph(device):
    eager, ours = (model.eval() for model in twins("dense", device))
    x, side = torch.randn(SHAPE, device=device), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.inference_mode():
        with torch.cuda.stream(side):
            results = [ours(x * n) for n in range(4)]
        torch.cuda.synchronize()
        same(results, [eager(x * n) for n in range(4)])
        with torch.cuda.graph(theirs := torch.cuda.CUDAGraph()):
            result = ours(x)
        x.normal_()
        theirs.replay()
        same(result, eager(x))
    assert any(captures(ours))
