"""Small loops share launches, at no price in memory."""

import copy
import dataclasses

import pytest
import torch
from compare import assert_planned
from planning import cuda_graphs_for_small_models, in_the_last_form, plan_of, planned
from torch import nn

import memopt
from memopt.ir import Form
from memopt.ops.housekeeping import COPY_OUT
from memopt.plan import schedule, staging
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


def test_each_tile_casts_its_weights_in_few_launches(device):
    model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 8), *mlp(device)[:4])
    model, x = model.to(device), torch.randn(8, 8, device=device)
    with in_the_last_form(2), torch.no_grad(), torch.autocast(device.type, torch.float16):
        ours = memopt.optimize(copy.deepcopy(model), kernels="triton")
        torch.testing.assert_close(ours(x), model(x), atol=1e-3, rtol=1e-2)
    ops = [each.op for each in plan_of(ours).schedule.instructions]
    forms = [op.form for op in ops]
    each_trip = ops[forms.index(Form.REPEATS) : forms.index(Form.ENDS)]
    assert max(len(op.members) for op in each_trip) >= 3


def test_beside_cuda_graphs_a_large_gradient_is_cast_straight_out_of_the_arena(device, monkeypatch):
    monkeypatch.setattr(staging, "_WORTH_CASTING_LATE", 256)
    model, x = mlp(device), torch.randn(64, 8, device=device, dtype=torch.bfloat16)
    model.append(nn.Linear(8, 2, device=device))
    with cuda_graphs_for_small_models():
        ours = memopt.optimize(copy.deepcopy(model), kernels="triton")
        got = step(ours, x)
    assert all(map(torch.equal, got, step(memopt.optimize(model, kernels="torch"), x)))
    ops = [each.op for each in plan_of(ours).schedule.instructions]
    assert sum(len(op.writes) for op in ops if op.kind is COPY_OUT) == 2  # the small layer's
    assert len(casts(plan_of(ours), True)) <= LAYERS / 2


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
