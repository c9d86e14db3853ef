"""Loops that are merged with matrix products. Here every merge that is possible is made."""

import random

import pytest
import torch
from compare import Lambda, assert_matches_eager, observe
from torch import nn
from torch.nn import functional as F

import memopt
from memopt.ir import Form
from memopt.kernels import product_tiling
from memopt.kernels.product_tiling import has_prologue
from memopt.kernels.tiling import Tile
from memopt.plan.machine import Machine
from memopt.rewrite.products.section import Section


@pytest.fixture(autouse=True)
def whatever_it_costs(monkeypatch):
    monkeypatch.setattr(Machine, "fuses_products", property(lambda machine: machine.triton))
    monkeypatch.setattr(Section, "gain", lambda section, change: len(change))


def ops_of(model):
    return [step.op for step in memopt.status(model).plans[-1].schedule.instructions]


def loops_of(model):
    return [op.kind.run(op)[0].loop for op in ops_of(model) if op.nest.products]


def normed(inputs, outputs, size=1, stride=1):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, wide, narrow):
        super().__init__()
        layers = normed(wide, narrow), nn.SiLU(), normed(narrow, narrow, 3), nn.SiLU()
        self.path = nn.Sequential(*layers, normed(narrow, wide))

    def forward(self, x):
        return F.silu(x + self.path(x))


def images(device, dtype, *shape):
    return torch.randn(shape, device=device, dtype=dtype).to(memory_format=torch.channels_last)


def matches(model, x, **options):
    model = model.to(x.device, x.dtype)
    return assert_matches_eager(model, x, kernels="triton", budget="1GiB", **options)


@pytest.fixture(autouse=True)
def products_go_to_cublas(monkeypatch):
    monkeypatch.setattr("memopt.ops.matmul.affords_cublas", lambda nodes: True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_bottleneck_never_writes_its_wide_result(device, dtype):
    x = images(device, dtype, 3, 72, 7, 9)
    ours = matches(nn.Sequential(Bottleneck(72, 24), Bottleneck(72, 24)), x)
    loops = loops_of(ours)
    assert any(len(loop.products) == 2 for loop in loops)
    assert any(map(has_prologue, loops))
    wide = [loop for loop in loops if loop.cols == (72,) and loop.stores[0].kind == "count"]
    assert len(wide) == 2  # their statistics are all that they store


def test_a_weight_gradient_is_summed_in_parts_and_normalises_its_input_on_the_way(device):
    model = nn.Sequential(nn.BatchNorm2d(40), nn.ReLU(), nn.Conv2d(40, 16, 1, bias=False))
    ours = matches(model, images(device, torch.float16, 6, 40, 10, 13))
    assert any(loop.batch and has_prologue(loop) for loop in loops_of(ours))


def test_a_strided_convolution_reads_every_other_pixel(device):
    ours = matches(normed(16, 48, stride=2), images(device, torch.float16, 3, 16, 9, 12))
    assert any(len(loop.rows) > 1 for loop in loops_of(ours))


@pytest.mark.parametrize(("size", "stride"), [(4, 1), (2, 2), ((3, 1), (1, 2))])
def test_an_unpadded_window_is_read_a_row_at_a_time(device, size, stride):
    model = nn.Sequential(nn.Conv2d(16, 24, size, stride), nn.BatchNorm2d(24))
    loops = loops_of(matches(model, images(device, torch.float16, 3, 16, 23, 38)))
    assert any(store.kind == "m2" for loop in loops for store in loop.stores)
    assert any(loop.batch and max(map(len, loop.depths.values())) == 2 for loop in loops)


def test_a_linear_layer_adds_its_bias_before_it_rounds(device):
    layers = nn.LayerNorm(40), nn.Linear(40, 136), nn.GELU(), nn.Linear(136, 40), nn.Sigmoid()
    x = torch.randn(3, 37, 56, device=device, dtype=torch.float16)[..., 8:48]
    assert loops_of(matches(nn.Sequential(*layers), x))


@pytest.mark.parametrize("seed", range(5))
def test_any_tiles_give_the_same_numbers(device, seed, monkeypatch):
    draw = random.Random(seed)
    tile = Tile(draw.choice([64, 128]), draw.choice([32, 64]), 4)
    blocks = product_tiling.Blocks(tile, list(product_tiling.Walk)[seed % 4], 2, True, 1)
    blocks = blocks._replace(swapped=seed not in (2, 3))
    monkeypatch.setattr(product_tiling, "choose", lambda loop: blocks)
    monkeypatch.setattr(product_tiling, "MULTIPROCESSORS", draw.randint(1, 5))
    wide, narrow = 8 * draw.randint(3, 11), 8 * draw.randint(2, 6)
    x = images(device, torch.float16, draw.randint(2, 4), wide, draw.randint(5, 9), 11)
    assert loops_of(matches(Bottleneck(wide, narrow), x + 3))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("special", [float("nan"), float("inf"), -float("inf")])
def test_a_special_number_spreads_as_in_eager(device, special):
    model = nn.Sequential(nn.SiLU(), nn.Linear(24, 40), nn.Sigmoid())
    x = torch.randn(70, 24, device=device, dtype=torch.float16)
    x[69, 23] = x[3, 0] = special
    assert any(map(has_prologue, loops_of(matches(model, x))))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_what_lies_beyond_a_short_depth_counts_for_nothing(device):
    model = Lambda(lambda linear, x: linear(x.sqrt() / x).sigmoid(), nn.Linear(24, 40))
    x = torch.rand(70, 24, device=device, dtype=torch.float16) + 1
    assert any(map(has_prologue, loops_of(matches(model, x))))


def test_tiles_of_the_batch_have_their_products_merged_too(device):
    blocks = [Bottleneck(64, 16) for _ in range(2)]
    model = nn.Sequential(normed(16, 64), *blocks, nn.AdaptiveAvgPool2d(1)).eval()
    model, x = model.to(device, torch.float16), images(device, torch.float16, 8, 16, 24, 24)
    with torch.no_grad():
        expected = model(x)
        memopt.optimize(model, kernels="triton", budget="min")
        torch.testing.assert_close(model(x), expected, atol=4e-3, rtol=4e-3)
    assert any(op.form is Form.TILES for op in ops_of(model))
    assert len(loops_of(model)) == 5


def test_another_output_can_still_get_a_gradient(device):
    def both(block, x):
        return (y := block(x)), y.float().square().mean()

    model = Lambda(both, Bottleneck(32, 16))
    assert loops_of(matches(model, images(device, torch.float16, 3, 32, 6, 6)))


def test_a_weight_that_changed_since_forward_is_noticed(device):
    model = Bottleneck(32, 16).to(device, torch.float16)
    out = memopt.optimize(model, kernels="triton")(images(device, torch.float16, 3, 32, 6, 6))
    assert loops_of(model)
    model.path[-1][0].weight.data.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_the_reference_body_agrees_and_runs_repeat_exactly(device, monkeypatch):
    x = images(device, torch.float16, 4, 32, 12, 12)
    ours = matches(Bottleneck(32, 16).eval(), x)
    first, second = observe(ours, [x]), observe(ours, [x])
    assert all(first[name].equal(second[name]) for name in first)
    monkeypatch.setattr(Machine, "fuses_products", True)
    model = Bottleneck(32, 16).to(device, torch.float16)
    assert loops_of(assert_matches_eager(model, x, kernels="torch"))


@pytest.mark.gpu
def test_beyond_two_to_the_31_elements(device):
    model = nn.Sequential(nn.Sigmoid(), nn.Linear(16, 256), nn.Sigmoid()).to(device, torch.float16)
    x = torch.randn((1 << 23) + 77, 16, device=device, dtype=torch.float16)
    with torch.no_grad():
        expected = model(x[-4096:])
        got = memopt.optimize(model)(x)
    assert loops_of(model)
    torch.testing.assert_close(got[-4096:], expected, atol=4e-3, rtol=4e-3)
