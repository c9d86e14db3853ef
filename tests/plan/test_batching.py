"""Small loops share launches, at no price in memory."""

import copy
import dataclasses

import pytest
import torch
from compare import assert_planned
from planning import plan_of, planned
from torch import nn

import memopt
from memopt.plan import schedule
from memopt.plan.planner import candidates

LAYERS = 26


def mlp(device):
    return nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(LAYERS))).to(device)


def step(model, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        y = model(x)
    y.float().square().sum().backward()
    return [y, *(parameter.grad for parameter in model.parameters())]


def casts(plan, backward):
    ops = (each.op for each in plan.schedule.instructions)
    return [op for op in ops if op.name == "to_copy" and op.backward is backward]


def test_weights_are_cast_in_one_launch_and_their_gradients_in_a_few(device):
    model, x = mlp(device), torch.randn(64, 8, device=device, dtype=torch.bfloat16)
    ours = memopt.optimize(copy.deepcopy(model), budget="1GiB", kernels="triton")
    plain = memopt.optimize(model, budget="1GiB", kernels="torch")
    heard = {ours: [], plain: []}
    for each, numbers in heard.items():
        for number, parameter in enumerate(each.parameters()):
            parameter.register_hook(lambda _, n=number, to=numbers: to.append(n))
    got = step(ours, x)
    assert all(map(torch.equal, got, step(plain, x)))
    assert heard[ours] == heard[plain] and len(heard[ours]) == LAYERS
    assert all(each.untyped_storage().nbytes() == each.nbytes for each in got[1:])
    assert len(casts(plan_of(plain), False)) >= LAYERS == len(casts(plan_of(plain), True))
    assert len(casts(plan_of(ours), False)[0].members) == LAYERS
    assert len(casts(plan_of(ours), True)) <= LAYERS / 2
    assert max(len(op.members) for op in casts(plan_of(ours), True)) <= 1 + LAYERS / 8
    assert_planned(ours)


@pytest.mark.parametrize("rows", [4, 512])  # weights set the peak, or activations do
@pytest.mark.parametrize("accumulates", [False, True])
def test_no_schedule_needs_more_memory_for_it(device, monkeypatch, rows, accumulates):
    x = torch.empty(rows, 8, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        model = memopt.optimize(mlp(device), example_inputs=x, kernels="triton")
    whole, machine, *_ = planned(model)
    groups = tuple((n, n + 1) for n in range(0, LAYERS, 2)) * accumulates
    calls = (dataclasses.replace(whole.calls[0], accumulated=groups),)

    def plans():
        found = candidates(dataclasses.replace(whole, calls=calls), machine, {})
        return [found.plan(each, spill=False).plans[0] for each in list(found)[::-12]]

    ours = plans()
    monkeypatch.setattr(schedule, "batched", lambda problem, slots, _: slots)
    for with_batches, without in zip(ours, plans(), strict=True):
        assert with_batches.used_bytes().max() <= without.used_bytes().max()
        assert with_batches.outside_bytes <= without.outside_bytes
    assert any(each.op.members for plan in ours for each in plan.schedule.instructions)
