"""Concatenations whose parts are written in place, and statistics that are taken only once."""

import copy
import math

import pytest
import torch
from compare import Lambda, assert_matches_eager
from networks import Dense, unit
from planning import candidates_of, plan_of
from torch import nn
from torch.nn import functional as F

import memopt
from memopt.ir import Form
from memopt.kernels import launch
from memopt.kernels.concatenate import JoinPairs
from memopt.ops import batch_norm
from memopt.plan.machine import Machine
from memopt.plan.verify import verify
from memopt.rewrite import concatenate
from memopt.rewrite.products.section import Section

ROOMY = {"budget": 1 << 30, "kernels": "triton"}


@pytest.fixture(autouse=True)
def small_is_worth_it(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(concatenate, "_SMALLEST", 0)
    monkeypatch.setattr(batch_norm, "_WORTH_REUSING", 0)


class Block(nn.Module):
    """A dense block, joined in one of the ways that people write it."""

    def __init__(self, style, layers=3):
        super().__init__()
        self.style, self.first = style, nn.Conv2d(3, 16, 3, padding=1)
        self.layers = nn.ModuleList(self.layer(16 + 8 * n) for n in range(layers + 1))

    def layer(self, width):
        norm = unit(width, width)[1]
        return nn.Sequential(norm, nn.SiLU(), nn.Conv2d(width, 8, 3, padding=1, bias=False))

    def forward(self, x):
        parts = [x := self.first(x).tanh()]
        for layer in self.layers[:-1]:
            parts.append(new := layer(x))
            x = torch.cat({"list": parts, "after": [x, new], "before": [new, x]}[self.style], 1)
        return self.layers[-1](x)


def images(device, channels=3, batch=3):
    return torch.randn(batch, channels, 5, 7, device=device)


def ops_of(model):
    return [each.op for each in plan_of(model).schedule.instructions]


def joins(model):
    return sum(op.name == "cat" and op.form is not Form.LOOP for op in ops_of(model))


@pytest.mark.parametrize("style", ["list", "after", "before"])
def test_a_dense_block_writes_and_measures_each_channel_once(device, style):
    ours = assert_matches_eager(Block(style).to(device), images(device), **ROOMY)
    (buffer,) = plan_of(ours).schedule.program.pieced
    assert not joins(ours) and buffer.nbytes == 4 * 3 * 40 * 5 * 7

    def points(counts):
        return sum(math.prod(op.nest.shape) for op in ops_of(ours) if counts(op))

    assert points(lambda op: "cat" in op.name.split("+")) == buffer.nbytes // 4
    assert (
        points(lambda op: any(s.reduce == "m2" for s in op.nest.statements)) == buffer.nbytes // 4
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_layers_gradient_joins_the_sum_in_the_pass_that_reduces_it(device, dtype):
    model, x = Block("list", layers=5).to(device, dtype), images(device).to(dtype) + 1
    ours = assert_matches_eager(model, x, **ROOMY)
    for width in (32, 40, 48):  # the last layer starts the sum, and the first two have few parts
        points = 3 * width * 5 * 7
        (only,) = (op for op in ops_of(ours) if op.backward and math.prod(op.nest.shape) == points)
        assert {"add", "native_batch_norm_backward"} <= set(only.name.split("+"))


class Inception(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList([unit(8, 8, 1), unit(8, 16), unit(8, 8)])
        self.last = nn.Conv2d(32, 8, 3)

    def forward(self, x):
        return self.last(torch.cat([branch(x) for branch in self.branches], 1))


def skipping(down, up, last, x):
    skip = down(x)
    return last(torch.cat([skip, up(F.max_pool2d(skip, 1)), x], 1))


@pytest.mark.parametrize("training", [True, False])
def test_branches_write_their_slices(device, training):
    model = Inception().to(device).train(training)
    ours = assert_matches_eager(model, images(device, 8), **ROOMY)
    assert not joins(ours) and sum(op.name.endswith("+cat") for op in ops_of(ours)) == 3


def test_a_skip_connection_and_an_input_are_copied_in(device):
    model = Lambda(skipping, unit(8, 8), unit(8, 8), nn.Conv2d(24, 8, 3)).to(device)
    ours = assert_matches_eager(model, images(device, 8), **ROOMY)
    assert not joins(ours) and plan_of(ours).schedule.program.pieced


def test_convolutions_of_the_concatenations_get_dense_inputs(device):
    ours = assert_matches_eager(Dense(layers=2).to(device), images(device, 16), **ROOMY)
    assert not plan_of(ours).schedule.program.slices


def test_a_second_backward_finds_the_slices(device):
    model, x = Block("list", layers=2).to(device), images(device)
    ours = memopt.optimize(copy.deepcopy(model), **ROOMY)
    for each in (model, ours):
        loss = each(x).square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
    assert plan_of(ours).schedule.program.slices
    for got, expected in zip(ours.parameters(), model.parameters()):
        torch.testing.assert_close(got.grad, expected.grad, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("make", [lambda: Block("list"), Inception], ids=["dense", "inception"])
def test_every_candidate_is_valid_and_the_smallest_is_right(device, make):
    model = nn.Sequential(make(), Inception()).to(device)
    x = images(device, 8 if make is Inception else 3)
    ours = assert_matches_eager(model, x, budget="min", kernels="triton")
    found = candidates_of(ours)
    for candidate in found:
        verify(found.plan(candidate, spill=True).plans[0])


def test_inference_in_tiles(device):
    model, x = Block("list").to(device).eval(), images(device, batch=5)
    with torch.no_grad():
        ours = memopt.optimize(copy.deepcopy(model), budget="min", kernels="triton")
        torch.testing.assert_close(ours(x), model(x), rtol=1e-4, atol=1e-4)
    assert any(op.form is Form.REPEATS for op in ops_of(ours)) and not joins(ours)


def test_a_part_that_is_an_output_is_still_written_in_tiles(device):
    def function(layer, x):
        return layer(torch.cat([first := x.sin(), x.cos()], 1)), first

    model, x = Lambda(function, unit(16, 8)).to(device).eval(), images(device, 8, batch=6)
    x = x.contiguous(memory_format=torch.channels_last)
    with torch.no_grad():
        ours = memopt.optimize(copy.deepcopy(model), budget="min", kernels="triton")
        torch.testing.assert_close(ours(x), model(x), rtol=1e-4, atol=1e-4)
    assert any(op.form is Form.REPEATS for op in ops_of(ours)) and not joins(ours)


def test_products_read_the_slices(device, monkeypatch):
    monkeypatch.setattr(Machine, "fuses_products", property(lambda machine: machine.triton))
    monkeypatch.setattr(Section, "gain", lambda section, change: len(change))

    def function(*layers_and_x):
        *layers, x = layers_and_x
        parts = [x.sin()]
        for layer in layers:
            parts.append(layer(torch.cat(parts, 1).square()))
        return torch.cat(parts, 1).cos()

    model = (
        Lambda(function, *(nn.Linear(32 * n, 32, bias=False) for n in (1, 2, 3))).to(device).half()
    )
    ours = assert_matches_eager(model, torch.randn(64, 32, device=device).half(), **ROOMY)
    pieced = plan_of(ours).schedule.program.pieced
    products = (each for op in ops_of(ours) for each in op.nest.products)
    assert not joins(ours) and any(pieced.keys() & each.sources() for each in products)


@pytest.mark.parametrize(("first", "second"), [(1, 1), (255, 3), (7, 601)])
def test_pairs_of_vectors_are_joined(device, first, second):
    given = [torch.randn(n, device=device) for n in (first, second, first, second)]
    given[0][0], given[3][-1] = math.nan, -math.inf
    kernel = JoinPairs(first, second, torch.float32)
    got, expected = (list(torch.zeros(2, first + second, device=device)) for _ in range(2))
    launch.run(kernel.launch(), *given, *got)
    kernel.reference(*given, *expected)
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
