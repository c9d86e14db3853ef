"""Runs of a schedule in loops over tiles: of the batch, or of one image's rows."""

import contextlib
import copy
import dataclasses
import random
from unittest import mock

import pytest
import torch
from compare import assert_matches_eager
from memory import step_bytes
from networks import Bottleneck, network, unit
from plan.test_random_graphs import OPERATIONS, build
from planning import plan_of
from rewrite import test_products as products
from torch import nn

import memopt
from memopt.driver import planned
from memopt.ir import Form
from memopt.plan import frontier, search, tiling
from memopt.plan.machine import Machine
from memopt.plan.planner import candidates
from memopt.plan.schedule import schedule
from memopt.plan.verify import InvalidPlan, verify
from memopt.rewrite.products.section import Section
from memopt.rewrite.tile import axis, regions


@pytest.fixture(autouse=True)
def small_tensors_are_tiled(monkeypatch):
    monkeypatch.setattr(axis, "_SMALLEST_TILE", 1)
    monkeypatch.setattr(search, "SLOWEST", 30)  # so small a model is all launches


@contextlib.contextmanager
def in_random_loops(seed):
    """Any candidate of the plain search, with loops placed at random where they are allowed."""
    draw = random.Random(seed)

    def anywhere(timeline, level):
        found, first = [], 0
        while first < len(timeline.slots):
            ends = [at for at, start in enumerate(timeline.earliest) if start <= first <= at]
            ends = [at for at in ends if timeline.along[first] and timeline.along[at]]
            last = max(draw.choices(ends, k=2)) if ends else first
            if ends and (run := timeline._run(first, last)) and run.wanted:
                tiles = draw.randint(2, 8)
                found.append(tiling.Loop(first, last, tiles, 0, 0, 0))
            first = last + 1
        return found, timeline.untiled

    def scheduled(problem, drops, *_):
        with mock.patch.object(tiling.TiledTimeline, "_covered", anywhere):
            return schedule(
                dataclasses.replace(problem, axis=axis.outer_axis(problem.program)), drops
            )

    def plan_step(step, budget, machine, searches):
        found = candidates(step, machine, {})
        return found.plan(draw.choice(list(found)), spill=draw.random() < 0.5)

    with (
        mock.patch.object(planned, "plan_step", plan_step),
        mock.patch.multiple(frontier, _CRAMPED=0, schedule=scheduled),
    ):
        yield


def loops(plan):
    return [each.op for each in plan.schedule.instructions if each.op.form is Form.TILES]


def small_resnet(width, depth):
    stem = nn.Conv2d(3, 8, 3, 1, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    body = unit(8, width, 1), *(Bottleneck(width) for _ in range(depth)), nn.Conv2d(width, 8, 1, 2)
    return nn.Sequential(*stem, *body, nn.AdaptiveAvgPool2d(1), nn.Flatten())


@pytest.mark.parametrize(
    ("seed", "kind"), list(enumerate(["dense", "squeeze_excite", "attention"]))
)
def test_any_loops_in_a_network_give_eagers_results(device, seed, kind):
    x = torch.randn((7, 8, 2)[seed], 3, 16, 8, device=device, dtype=torch.float64)
    with in_random_loops(seed):
        ours = assert_matches_eager(network(kind, 1).to(x), x)
    assert any(loop.reuses for loop in loops(plan_of(ours)))


@pytest.mark.parametrize("seed", range(5))
def test_any_loops_in_a_random_graph_give_eagers_results(device, seed):
    draw = random.Random(seed)
    nodes = [
        (draw.randrange(len(OPERATIONS)), draw.randint(1, 3), draw.randint(1, 6)) for _ in range(12)
    ]
    x = torch.randn(3, 4, 4, 4, device=device, dtype=torch.float64)
    with in_random_loops(seed):
        ours = assert_matches_eager(build(nodes, [1, draw.randint(1, 6)]).to(x), x)
    assert loops(plan_of(ours))


@pytest.mark.parametrize("shape", [(5, 3, 16, 16), (1, 3, 64, 16)])
def test_tiles_of_kernels_give_eagers_results(device, kernels, shape):
    x = torch.randn(shape, device=device)
    with in_random_loops(0):
        ours = assert_matches_eager(small_resnet(16, 1).to(device), x, kernels=kernels)
    assert len(loops(plan_of(ours))) > 3


@pytest.mark.parametrize("shape", [(3, 32, 4, 6), (1, 32, 8, 6)])
def test_tiles_of_fused_products_give_eagers_results(device, monkeypatch, shape):
    monkeypatch.setattr(Machine, "fuses_products", property(lambda machine: machine.triton))
    monkeypatch.setattr(Section, "gain", lambda section, change: len(change))
    model = nn.Sequential(*(products.Bottleneck(32, 16) for _ in range(2)))
    with in_random_loops(0):
        ours = products.matches(model, products.images(device, torch.float16, *shape))
    steps = plan_of(ours).schedule.instructions
    assert any(each.op.nest.products and any(s.window for s in each.op.touched()) for each in steps)


@pytest.mark.parametrize("shape", [(12, 3, 64, 64), (1, 3, 256, 192)], ids=["batch", "rows"])
def test_loops_lower_the_floor(device, monkeypatch, shape):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, x = small_resnet(128, 2).to(device), torch.randn(shape, device=device)
    with mock.patch.object(frontier, "_CRAMPED", 0):
        whole = memopt.optimize(copy.deepcopy(model), budget="min")
        floor = step_bytes(whole, x)
    ours = memopt.optimize(copy.deepcopy(model), budget="min")
    peak = step_bytes(ours, x)
    assert loops(plan_of(ours)) and not loops(plan_of(whole))
    assert peak < 0.9 * floor
    assert peak <= 1.03 * plan_of(ours).peak_bytes


@pytest.mark.parametrize("shape", [(10, 3, 64, 64), (1, 3, 256, 128)], ids=["batch", "rows"])
@torch.no_grad()
def test_inference_tiles_only_its_widest_stage(device, monkeypatch, shape):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(regions, "independent_samples", lambda program: None)
    stages = unit(3, 8), unit(8, 256, 1), unit(256, 8, 1), unit(8, 4), nn.AdaptiveAvgPool2d(1)
    model, x = nn.Sequential(*stages).to(device).eval(), torch.randn(shape, device=device)
    wide = x.nbytes // 3 * 256
    ours = memopt.optimize(copy.deepcopy(model), budget="min")
    torch.testing.assert_close(ours(x), model(x))
    steps = plan_of(ours).schedule.instructions
    assert {each.trips > 1 for each in steps if each.op.name == "convolution"} == {False, True}
    assert step_bytes(ours, x) < 0.6 * wide


def test_a_second_backward_follows_one_in_loops(device):
    model, x = (
        small_resnet(16, 1).to(device).double(),
        torch.randn(4, 3, 16, 16).to(device).double(),
    )
    with in_random_loops(1):
        ours = memopt.optimize(copy.deepcopy(model))
        loss = ours(x).square().sum()
    expected = torch.autograd.grad(model(x).square().sum(), list(model.parameters()))
    for keep in (True, False):
        got = torch.autograd.grad(loss, list(ours.parameters()), retain_graph=keep)
        torch.testing.assert_close(got, expected)
    assert loops(plan_of(ours))


def test_the_verifier_sees_a_loop_that_would_not_find_its_input(device):
    x = torch.randn(4, 3, 16, 16, device=device, dtype=torch.float64)
    with in_random_loops(0):
        plan = plan_of(assert_matches_eager(small_resnet(16, 1).to(x), x))
    steps = list(plan.schedule.instructions)
    at = next(at for at, each in enumerate(steps) if each.op in loops(plan) and each.op.reuses)
    apart = {s: dataclasses.replace(life, overwrites=None) for s, life in steps[at].writes.items()}
    steps[at] = dataclasses.replace(steps[at], writes=apart)
    schedule = dataclasses.replace(plan.schedule, instructions=tuple(steps))
    with pytest.raises(InvalidPlan, match="does not take over"):
        verify(dataclasses.replace(plan, schedule=schedule))
