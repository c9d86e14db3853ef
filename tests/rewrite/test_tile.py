"""Forms of a program that work on a slice of the batch at a time."""

import copy
import dataclasses

import pytest
import torch
from compare import Lambda, assert_matches_eager, assert_planned, observe, step_names
from networks import network
from planning import plan_of
from torch import nn
from torch.nn import functional as F

import memopt
from memopt.driver import runner
from memopt.ops.slices import in_slices
from memopt.plan import search


@pytest.mark.parametrize("kind", ["residual", "unet", "squeeze_excite", "attention", "dense"])
def test_inference_runs_in_slices_of_the_batch(device, kind):
    model = network(kind, 1).to(device).eval()
    x = torch.randn(21, 3, 16, 16, device=device)
    if kind != "attention":
        x = x.repeat(1, 1, 4, 4) * torch.rand(21, 3, 64, 64, device=device)
    with torch.no_grad():
        expected = model(x)
        memopt.optimize(model, x.shape, budget="min")
        torch.testing.assert_close(model(x), expected, rtol=1e-3, atol=1e-3)
    assert "repeat" in step_names(model)
    assert_planned(model)


@pytest.mark.parametrize(
    "mix",
    [
        lambda y: y - y.mean(0),
        lambda y: y.softmax(0),
        lambda y: y @ y.T,
        lambda y: y.flip(0) + y,
        lambda y: y[1:] * y[:-1],
        lambda y: y + y[0],
        lambda y: torch.cat([y, y]),
        lambda y: y.T.reshape(y.shape).tanh() + y,
        lambda y: y.view(2, 8, -1).sum(1),
        lambda y: F.batch_norm(y, None, None, training=True),
        lambda y: y * torch.arange(len(y), device=y.device)[:, None],
    ],
)
def test_samples_that_meet_are_never_separated(device, mix):
    first = nn.Sequential(nn.Linear(4, 4096), nn.Tanh(), nn.Linear(4096, 16)).to(
        device, torch.float64
    )
    model = Lambda(lambda f, x: mix(f(x)).exp(), first)
    x = torch.randn(16, 4, device=device, dtype=torch.float64)
    with torch.no_grad():
        expected = model(x)
        memopt.optimize(model, x.shape, budget=0.6)
        torch.testing.assert_close(model(x), expected)
    assert "repeat" in step_names(model)
    assert_planned(model)


def decays(f, state, x):
    y = x * state.running_var
    state.running_var.mul_(0.5)
    return f(y)


def decays_after_a_mix(f, state, x):
    mixed = x.sin().softmax(0) @ state.running_var
    state.running_var.mul_(0.5)
    return f(x), mixed


def draws_twice(f, state, x):
    first = torch.bernoulli(y := x.sigmoid())
    return first, f(y + torch.randn_like(state.running_var))


@pytest.mark.parametrize("function", [decays, decays_after_a_mix, draws_twice])
def test_slices_keep_updates_and_draws_in_order(device, function):
    wide = nn.Sequential(nn.Linear(4, 4096), nn.Tanh(), nn.Linear(4096, 4))
    model = Lambda(function, wide, nn.BatchNorm1d(4)).to(device, torch.float64)
    ours = memopt.optimize(copy.deepcopy(model), budget="min")
    x = torch.randn(64, 4, device=device, dtype=torch.float64)
    results = []
    for each in (ours, model):
        torch.manual_seed(0)
        with torch.no_grad():
            results.append((each(x), each.state_dict()))
    torch.testing.assert_close(*results)
    assert_planned(ours)
    assert function is draws_twice or "repeat" in step_names(ours)


def test_a_batch_that_is_its_own_filters_is_not_separated(device):
    model = Lambda(lambda x: F.conv1d(y := x.sin(), y, padding=20).tanh().sum(2))
    x = torch.randn(8, 3, 120, device=device, dtype=torch.float64)
    expected = model(x)
    torch.testing.assert_close(memopt.optimize(model, budget="min")(x), expected)


@pytest.mark.parametrize("returns_logits", [False, True])
def test_a_large_head_and_its_loss_run_in_slices_of_rows(device, returns_logits, monkeypatch):
    def function(body, head, x, target):
        logits = head(body(x).tanh())
        loss = F.cross_entropy(logits.flatten(0, 1), target.flatten())
        return (loss, logits.detach()) if returns_logits else loss

    parts = nn.Linear(8, 8).to(device), nn.Linear(8, 1001).to(device)
    monkeypatch.setattr(search, "SLOWEST", 30)  # on a GPU, so small a model is all launches
    length = 150
    x = torch.randn(8, length, 8, device=device)
    target = torch.randint(1001, (8, length), device=device)
    ours = assert_matches_eager(Lambda(function, *parts), x, target, budget="min")
    assert plan_of(ours).peak_bytes < (returns_logits + 0.6) * 8 * length * 1001 * 4
    loss = ours(x, target)[0] if returns_logits else ours(x, target)
    first, second = (
        torch.autograd.grad(loss, parts_of(ours), retain_graph=keep) for keep in (True, False)
    )
    torch.testing.assert_close(first, second)


def parts_of(model):
    return list(model.parameters())


def test_logits_straight_from_a_convolution(device):
    head = nn.Conv1d(1, 1, 3, padding=1).to(device)
    model = Lambda(lambda head, x, y: F.cross_entropy(head(x).squeeze(1), y), head)
    x = torch.randn(8, 1, 20, device=device)
    labels = torch.arange(8, device=device)
    assert_matches_eager(model, x, labels, budget="min")


@pytest.mark.parametrize("groups", [6, 2])
def test_one_long_rows_attention_runs_on_some_heads_at_a_time(device, monkeypatch, groups):
    def sliced(program, *_):
        return dataclasses.replace(program, ops=tuple(in_slices(op) or op for op in program.ops))

    def attend(projection, x):
        heads = projection(x).unflatten(-1, (-1, 64)).transpose(1, 2)
        query, key, value = heads.split([2 * groups, groups, groups], 1)
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)

    monkeypatch.setattr(runner, "for_tangents", sliced)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    model = Lambda(attend, nn.Linear(32, 4 * groups * 64)).to(device, dtype)
    x = torch.randn(1, 192, 32, device=device, dtype=dtype)
    ours = memopt.optimize(copy.deepcopy(model))
    for got, wanted in zip(*(observe(each, [x]).values() for each in (ours, model))):
        assert (got - wanted).float().norm() <= 4 * torch.finfo(dtype).eps * wanted.float().norm()
    assert any(step.op.kind.slices > 1 for step in plan_of(ours).schedule.instructions)


def test_library_calls_run_in_slices_to_lower_the_floor():
    model = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.Tanh(), nn.Conv2d(8, 8, 3, 2)).double()
    ours = assert_matches_eager(
        model, torch.randn(10, 8, 32, 32, dtype=torch.float64), budget="min"
    )
    assert sum(each.op.kind.slices > 1 for each in plan_of(ours).schedule.instructions) >= 3


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv1d(3, 5, 3), (7, 3, 20)),
        (lambda: nn.Conv3d(3, 6, 3, groups=3, bias=False), (7, 3, 5, 6, 7)),
        (lambda: nn.ConvTranspose2d(3, 5, 3, 2), (7, 3, 6, 7)),
    ],
)
def test_any_convolution_can_run_in_slices_of_the_batch(device, monkeypatch, make, shape):
    def sliced(program, pattern):
        return dataclasses.replace(program, ops=tuple(in_slices(op) or op for op in program.ops))

    monkeypatch.setattr(runner, "for_tangents", sliced)
    x = torch.randn(shape, device=device, dtype=torch.float64)
    ours = assert_matches_eager(make().to(x), x)
    steps = plan_of(ours).schedule.instructions
    assert sum(step.op.kind.slices > 1 for step in steps) == 2
