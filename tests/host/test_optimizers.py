"""Optimizers of all kinds under a cap. Gradients are made up, so that nothing has to be planned."""

import copy
import inspect
import io
import itertools
import signal
from unittest import mock

import pytest
import torch
from host.capped import CAP, DEVICE, WIDTH, assert_like_resident, capped, network, on_host
from links import stall
from torch import nn, optim

from memopt.host import blocks


def matrices(model):
    return [each for each in model.parameters() if each.dim() == 2]


def give_gradients(model):
    """Those of a bowl, where memopt would put them."""
    for weight in model.parameters():
        like = blocks.empty_like if blocks.on_host(weight) else torch.empty_like
        weight.grad = like(weight).copy_(weight.detach()).mul_(2).sin_()
    return sum(each.detach().square().sum() for each in model.parameters())


def descend(model, optimizer, steps=2):
    return [float(optimizer.step(lambda: give_gradients(model))) for _ in range(steps)]


class Rebinding(optim.Optimizer):
    """In the old style: it makes new tensors for its state and its weights."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self, closure):
        loss = closure()
        for group in self.param_groups:
            for each in group["params"]:
                state = self.state[each]
                state["mean"] = 0.9 * state.get("mean", 0) + each.grad.data
                each.data = each.data - group["lr"] * state["mean"]
        return loss


def with_masters(parameters, lr):
    class WithMasters(optim.Optimizer):  # defined after the cap, and with state from the start
        def __init__(self):
            super().__init__(parameters, {})
            for each in self.param_groups[0]["params"]:
                self.state[each]["master"] = each.detach().double()

        @torch.no_grad()
        def step(self, closure):
            loss = closure()
            for weight, state in self.state.items():
                weight.copy_(state["master"].sub_(weight.grad, alpha=lr))
            return loss

    return WithMasters()


def of_transformers(parameters, lr):
    kind = pytest.importorskip("transformers.optimization").Adafactor
    return kind(parameters, lr, beta1=0.9, relative_step=False)


TORCH = {name: kind for name, kind in vars(optim).items() if inspect.isclass(kind)}
KINDS = {name: TORCH[name] for name in TORCH.keys() - {"Optimizer", "SparseAdam"}} | {
    "LBFGS": lambda p, lr: optim.LBFGS(p, lr, max_iter=2),
    "Muon": lambda p, lr: optim.Muon(p, lr, ns_steps=1),
    "rebinding": Rebinding,
    "with masters": with_masters,
    "transformers' Adafactor": of_transformers,
}


@pytest.mark.parametrize("name", sorted(KINDS))
def test_stepping_with_a_schedule(name):
    def scenario(model):
        optimizer = KINDS[name](matrices(model), lr=1e-2)
        optimizer.param_groups[0].setdefault("lr", 1)
        schedule, numbers = optim.lr_scheduler.ExponentialLR(optimizer, 0.5), []
        for _ in range(2):
            numbers += descend(model, optimizer, 1)
            schedule.step()
        return numbers

    assert len(on_host(assert_like_resident(scenario, network(depth=20), tolerance=1e-3))) > 10


def test_a_group_that_is_added_later_and_a_copy_of_the_state():
    def scenario(model):
        optimizer = optim.AdamW(model.layers[:4].parameters())
        numbers = descend(model, optimizer)
        optimizer.add_param_group({"params": model.layers[4:].parameters(), "lr": 1e-2})
        numbers += descend(model, optimizer)
        best = copy.deepcopy(optimizer.state_dict())
        numbers += descend(model, optimizer)
        optimizer.load_state_dict(best)
        return numbers + descend(model, optimizer)

    assert_like_resident(scenario)


def test_an_optimizer_outlasts_a_change_of_the_cap():
    results = []
    for model in (network().to(DEVICE), capped(network())):
        optimizer = optim.AdamW(model.parameters(), fused=True)
        descend(model, optimizer)
        results.append(descend(capped(model, 2 * CAP) if results else model, optimizer))
    assert results[1] == pytest.approx(results[0], rel=1e-5)
    for each in model.parameters():
        assert blocks.on_host(optimizer.state[each]["exp_avg"]) == blocks.on_host(each)


def failing_midway(failure):
    module = inspect.getmodule(optim.Adam)
    stock, calls = module.adam, itertools.count()

    def adam(*args, **kwargs):
        stock(*args, **kwargs)
        if next(calls) == 3:  # in the middle of a weight
            failure()

    return mock.patch.object(module, "adam", adam)


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def test_ctrl_c_lets_the_step_end(monkeypatch):
    stall(monkeypatch, "copies", DEVICE)
    twin, model = network().to(DEVICE), capped(network())
    descend(twin, optim.Adam(twin.parameters()), 1)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with failing_midway(press_ctrl_c), pytest.raises(KeyboardInterrupt):
            descend(model, optim.Adam(model.parameters()), 1)
    finally:
        assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_after_running_out_of_memory_in_a_step_all_can_be_saved(earlier_steps, monkeypatch):
    stall(monkeypatch, "copies", DEVICE)
    model, file = capped(network()), io.BytesIO()
    optimizer = optim.Adam(model.parameters(), 1e-3)
    descend(model, optimizer, earlier_steps)
    error = torch.OutOfMemoryError
    with failing_midway(mock.Mock(side_effect=error)), pytest.raises(error):
        descend(model, optimizer)
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    weights, state = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
    torch.testing.assert_close(weights, network().state_dict(), rtol=0, atol=2.1e-3)
    assert all(each.isfinite().all() for one in state["state"].values() for each in one.values())
    first, second = descend(model, optimizer)
    assert second < first


def test_large_matrices_that_are_stepped_whole_take_turns():
    def scenario(model):
        return descend(model, KINDS["Muon"](matrices(model), lr=1e-2))

    start = nn.Sequential(*(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(6)))
    assert on_host(assert_like_resident(scenario, start, tolerance=1e-3))
