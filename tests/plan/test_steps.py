"""A step is a list of graph calls, and gets the same from the planner whatever its length."""

import copy
import dataclasses

import pytest
import torch
from compare import Lambda, assert_planned, observe
from memory import step_bytes
from planning import candidates_of, captures, planned, priced_as
from torch import nn

import memopt
from memopt.plan import chooser, replaying, search
from memopt.plan.budget import Budget
from memopt.plan.planner import candidates, plan_step
from memopt.plan.step import Allowance


class Block(nn.Sequential):
    def __init__(self, width=32, depth=4):
        super().__init__(*(m for _ in range(depth) for m in (nn.Linear(width, width), nn.GELU())))

    def forward(self, x):
        for linear, activation in zip(list(self)[::2], list(self)[1::2]):
            x = x + 0.1 * activation(linear(x))
        return x


class Broken(nn.Module):
    """Its loop is skipped, so one graph is called once for each block."""

    def __init__(self, blocks):
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
            torch._dynamo.graph_break()
        return x


def test_each_call_site_of_one_graph_has_its_own_plan(device):
    eager = Broken(Block() for _ in range(6)).to(device)
    x = torch.randn(1 << 13, 32, device=device).requires_grad_()
    budget = int(0.75 * step_bytes(eager, x))
    ours = memopt.optimize(copy.deepcopy(eager), example_inputs=x, budget=budget)
    step, _, plan, _ = planned(ours)
    assert len(step.calls) == 6 and len(set(step.calls)) == 1
    assert len(set(plan.plans)) > 1
    assert plan.plans[0].saved_bytes() < plan.plans[-1].saved_bytes()  # the last is freed first
    assert step_bytes(ours, x) <= 1.03 * budget
    torch.testing.assert_close(observe(ours, [x]), observe(eager, [x]), rtol=1e-4, atol=1e-3)
    assert_planned(ours)


def test_a_small_graph_that_the_host_holds_up_does_not_cost_the_default_its_savings():
    def function(block, x):
        x = block(x)
        torch._dynamo.graph_break()
        return x.cumsum(0).cumsum(1).sum()

    x = torch.randn(1 << 13, 32, requires_grad=True)
    with priced_as("H100"):
        step, machine, *_ = planned(memopt.optimize(Lambda(function, Block(depth=8)), x))
    found = candidates(step, machine, {}, allowance=Allowance(2 << 20))
    slack = Budget(slowdown=1.5)
    plan = chooser.choose(found, slack)
    assert chooser._spills_hold_it_up(found, plan)
    assert plan.peak_bytes < 0.7 * plan.eager_peak_bytes


def test_a_tighter_budget_never_gives_a_higher_peak_across_graphs():
    x = torch.randn(1 << 12, 32)
    found = candidates_of(memopt.optimize(Broken(Block() for _ in range(4)), example_inputs=x))
    plans = [chooser.choose(found, Budget(n / 20)) for n in range(20, 0, -1)]
    peaks = [plan.peak_bytes for plan in plans]
    assert peaks == sorted(peaks, reverse=True) and len(set(peaks)) > 6
    assert chooser.choose(found, Budget.parse("min")).peak_bytes == peaks[-1]


def test_plans_are_plain_data_from_the_step_the_budget_and_the_machine(monkeypatch):
    step, machine, first, _ = planned(memopt.optimize(Block(), (1024, 32)))
    again = plan_step(step, Budget(), machine)
    monkeypatch.delattr(search, "frontier")
    monkeypatch.delattr(search, "simulate")
    assert list(map(str, again.plans)) == list(map(str, first.plans))
    fields = [getattr(again.plans[0], field.name) for field in dataclasses.fields(again.plans[0])]
    assert not any(map(callable, fields))


def host_bound():
    return Block(64, depth=52), (1 << 14, 64)


def host_bound_with_a_break():
    return Broken([Block(64, depth=52), Block(64, depth=1)]), (1 << 14, 64)


def device_bound():
    return Block(2048, depth=2), (1 << 15, 2048)


def small():
    return Block(64, depth=8), (64, 64)


@pytest.mark.parametrize(
    ("make", "options", "expected"),
    [
        (host_bound, {}, True),
        (host_bound_with_a_break, {}, True),
        (host_bound, {"sharing": "none"}, False),
        (host_bound, {"kernels": "torch"}, False),
        (device_bound, {}, False),
        (small, {}, False),
    ],
)
def test_cuda_graphs_are_for_steps_that_the_host_would_hold_up(
    device, monkeypatch, make, options, expected
):
    eager, shape = make()
    if device.type == "cpu":  # the interpreter would take minutes to find the graphs
        monkeypatch.setattr("memopt.kernels.launch.run", lambda *_: None)
    x, options = (
        torch.empty(shape, device=device, requires_grad=True),
        {"kernels": "triton"} | options,
    )
    with priced_as("H100"):
        ours = memopt.optimize(copy.deepcopy(eager.to(device)), example_inputs=x, **options)
    assert any(plan.stretches for plan in planned(ours).plan.plans) == expected
    if device.type == "cuda" and expected:
        for _ in range(4):
            x = torch.randn(shape, device=device)
            got, expected = observe(ours, [x]), observe(eager, [x])
            for name, value in expected.items():
                assert (got[name] - value).norm() <= 1e-3 * value.norm(), name
        assert any(captures(ours))
        assert_planned(ours)


def long_and_narrow(device):
    blocks = ((nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU()) for _ in range(20))
    layers = nn.Sequential(*(layer for block in blocks for layer in block))
    return Lambda(lambda layers, x: layers(x).mean(), layers).to(device)


@pytest.mark.parametrize("budget", [0.3, "min"])
def test_a_tight_budget_replays_cuda_graphs_and_is_kept(device, monkeypatch, budget):
    with priced_as("H100"):
        model = memopt.optimize(
            long_and_narrow(device), (1 << 17, 8), budget=budget, kernels="triton"
        )
    step, machine, found, limit = planned(model)
    (plan,) = found.plans
    launches = sum(each.trips for each in plan.schedule.instructions if each.op.receiver < 0)
    steps = [plan.schedule.instructions[now] for stretch in plan.stretches for now in stretch]
    assert sum(each.trips for each in steps) > launches / 4
    monkeypatch.setattr(replaying, "_allowances", lambda *_: ())
    plain = plan_step(step, Budget.parse(budget), machine)
    assert found.peak_bytes <= (limit or 1.02 * plain.peak_bytes) and found.seconds < plain.seconds
