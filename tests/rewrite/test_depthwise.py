"""Depthwise convolutions in our own kernels. Most tests here use them at any size."""

import copy

import pytest
import torch
from compare import Lambda, assert_matches_eager, observe
from plan.test_tiling import in_random_loops
from torch import nn

import memopt
from memopt.ir.strides import channels_last
from memopt.kernels import depthwise, launch
from memopt.kernels.depthwise import Convolve, Depthwise, Image, WeightGradient
from memopt.ops import convolution
from memopt.ops.base.builder import Builder
from memopt.ops.depthwise import emit
from memopt.plan.machine import Machine
from memopt.rewrite.tile import axis


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(Machine, "fuses_products", property(lambda machine: machine.triton))
    monkeypatch.setattr("memopt.ops.depthwise.beats_cudnn", lambda kind, of: True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def layer(channels, window, stride=1, **options):
    options = {"padding": window // 2, "groups": channels} | options
    return nn.Conv2d(channels, channels, window, stride, **options)


def kernels_of(model):
    ops = (step.op for step in memopt.status(model).plans[-1].schedule.instructions)
    return [op.kind.run(op)[0] for op in ops if op.kind.instructions(op)]


def operands(device, dtype, shape, window, stride):
    """The images lie inside larger ones that are NaN, which no kernel may read or write."""

    def image(n, c, h, w):
        whole = torch.full((n, h + 2, w + 2, c + 4), torch.nan, device=device, dtype=dtype)
        return whole[:, 1:-1, 1:-1, :c].permute(0, 3, 1, 2).normal_()

    fine, coarse = image(*shape), image(*shape[:2], *(-(-side // stride) for side in shape[2:]))
    images = (Image(tuple(each.shape), each.stride()) for each in (fine, coarse))
    taps = torch.randn(window, window, shape[1], device=device, dtype=dtype)
    return Depthwise(*images, window, stride, dtype), fine, taps, coarse


def both_bodies(kernel, first, second, out):
    expected = torch.empty_like(out)
    kernel.reference(first, second, expected)
    launch.run(kernel.launch(), first, second, out.fill_(torch.nan))
    return out.clone(), expected


def all_results(of, fine, taps, coarse, parts):
    """Ours beside the reference's: the output, the data's gradient and the weights'."""
    x, g = fine.clone(), coarse.clone()
    sums = torch.empty(parts, of.strips, *taps.shape, device=taps.device)
    totals = both_bodies(WeightGradient(of, parts), coarse, fine, sums)
    output = both_bodies(Convolve(of), fine, taps, coarse)
    coarse.copy_(g)
    gradient = both_bodies(Convolve(of, transposed=True), coarse, taps, fine)
    fine.copy_(x)
    return output, gradient, tuple(each.sum((0, 1)).permute(2, 0, 1)[None] for each in totals)


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize(
    ("shape", "window", "stride", "parts", "dtype"),
    [
        ((2, 4, 2, 14), 7, 1, 1, torch.bfloat16),
        ((1, 3, 5, 9), 7, 2, 2, torch.float32),
        ((2, 6, 4, 1), 5, 1, 3, torch.float16),
        ((1, 4, 6, 28), 5, 2, 2, torch.float32),
        ((3, 2, 3, 15), 3, 2, 4, torch.float32),
        ((1, 35, 4, 8), 3, 1, 3, torch.float32),
    ],
)
def test_kernels_match_their_references(device, monkeypatch, shape, window, stride, parts, dtype):
    monkeypatch.setattr(depthwise, "_parts", lambda of: parts)
    of, fine, taps, coarse = operands(device, dtype, shape, window, stride)
    for got, expected in all_results(of, fine, taps, coarse, parts):
        tolerance = max(1e-5, torch.finfo(got.dtype).eps)
        torch.testing.assert_close(got, expected, atol=3e-5, rtol=tolerance)
    for each in (fine, coarse):
        assert each._base.isnan().sum() == each._base.numel() - each.numel()


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("stride", [1, 2])
def test_special_numbers_spread_as_in_the_reference(device, stride):
    of, fine, taps, coarse = operands(device, torch.float32, (1, 6, 6, 9), 3, stride)
    specials = torch.tensor([torch.nan, torch.inf, -torch.inf], device=device)
    fine[0, :3, 2, 3], coarse[0, 3:, 1, 2] = specials, specials
    for got, expected in all_results(of, fine, taps, coarse, 2):
        assert not expected.isfinite().all()
        torch.testing.assert_close(got, expected, atol=3e-5, rtol=1e-5, equal_nan=True)


@pytest.mark.usefixtures("at_any_size")
def test_a_model_matches_eager_and_repeats_exactly(device, monkeypatch):
    monkeypatch.setattr("memopt.ops.depthwise._FEW_ROWS", 12)  # one layer's sums take two rounds
    model = nn.Sequential(layer(2, 3), nn.Tanh(), layer(2, 3, 2)).to(device)
    x = torch.randn(2, 2, 3, 151, device=device)  # a smaller one is not channels-last on the CPU
    ours = assert_matches_eager(model, x, kernels="triton")
    found = kernels_of(ours)
    assert sum(isinstance(each, WeightGradient) for each in found) == 2
    assert {each.transposed for each in found if isinstance(each, Convolve)} == {False, True}
    first, second = observe(ours, [x]), observe(ours, [x])
    assert all(first[name].equal(second[name]) for name in first)


@pytest.mark.usefixtures("at_any_size")
def test_tiles_of_the_batch_give_eagers_results(device, monkeypatch):
    monkeypatch.setattr(axis, "_SMALLEST_TILE", 1)
    model = nn.Sequential(nn.Tanh(), layer(2, 3), nn.Tanh()).to(device)
    x = torch.randn(5, 2, 2, 100, device=device).to(memory_format=torch.channels_last)
    tiled = set()
    for seed in range(8):  # until a loop has held each kernel
        with in_random_loops(seed):
            ours = assert_matches_eager(model, x, kernels="triton")
        tiled |= {type(each) for each in kernels_of(ours) if each.of.fine.shape[0] < 5}
        if len(tiled) == 2:
            break
    assert tiled == {Convolve, WeightGradient}


@pytest.mark.usefixtures("at_any_size")
def test_under_autocast_weights_are_cast_and_flipped_straight_into_the_kernels_order(device):
    def function(conv, x):
        with torch.autocast(device.type, torch.float16):
            return conv(x)

    eager = Lambda(function, layer(4, 3, bias=False).to(device))
    model = memopt.optimize(copy.deepcopy(eager), kernels="triton")
    x = torch.randn(1, 4, 3, 7, device=device)
    torch.testing.assert_close(observe(model, [x]), observe(eager, [x]), atol=5e-3, rtol=2e-3)
    program = memopt.status(model).plans[-1].schedule.program
    writers = {storage: op for op in program.ops for storage in op.writes}
    ours = [op for op in program.ops if op.kind.instructions(op) and len(op.args[1].shape) == 3]
    forward, backward = (writers[op.args[1].storage] for op in ours)
    assert set(forward.reads) == program.parameters
    assert min(backward.nest.statements[0].inputs[0].strides) < 0


@pytest.mark.usefixtures("at_any_size")
def test_other_convolutions_and_plain_pytorch_keep_the_library(device):
    others = nn.Sequential(
        layer(4, 3, dilation=2),
        layer(4, 3, padding=2),
        layer(4, 3, groups=2),
        layer(4, 3, (1, 2)),
        nn.Conv2d(4, 4, (3, 5), padding=2, groups=4),
        nn.Conv2d(4, 8, 3, padding=1, groups=4),
    )
    x = torch.randn(2, 4, 6, 6, device=device)
    assert not kernels_of(assert_matches_eager(others.to(device), x, kernels="triton"))
    assert not kernels_of(assert_matches_eager(layer(4, 3).to(device), x, kernels="torch"))


@pytest.mark.usefixtures("at_any_size")
def test_sizes_that_change_keep_the_library(device):
    eager = layer(4, 3).to(device)
    model = memopt.optimize(copy.deepcopy(eager), kernels="triton")
    for side, ours in ((3, True), (5, False), (6, False)):
        x = torch.randn(2, 4, side, side + 1, device=device)
        torch.testing.assert_close(model(x), eager(x))
        assert bool(kernels_of(model)) == ours


@pytest.mark.parametrize(
    ("batch", "window", "stride", "kinds"),
    [(64, 7, 1, 3), (64, 5, 2, 3), (64, 3, 1, 1), (256, 3, 2, 2), (64, 7, 2, 0), (2, 5, 1, 0)],
)
def test_only_what_gains_leaves_the_library(batch, window, stride, kinds):
    b, side = Builder(torch.device("cpu")), 56 // stride
    shapes = (batch, 96, 56, 56), (96, 1, window, window), (batch, 96, side, side)
    x, weight, g = (b.new(shape, torch.bfloat16, channels_last(shape)) for shape in shapes)
    how = convolution.Geometry((stride,) * 2, (window // 2,) * 2, (1, 1), 96)
    convolution._convolve(b, x, weight, how, g.shape)
    convolution._data_gradient(b, g, weight, x.shape, how)
    convolution._weight_gradient(b, g, x, weight, how)
    assert sum(emit(b, op) for op in list(b.ops)) == kinds


@pytest.mark.gpu
def test_beyond_two_to_the_31_elements(device):
    """Every row of the image is the same, so a short one says what the long one must give."""
    if torch.cuda.mem_get_info()[0] < 8 << 30:
        pytest.skip("needs 8 GiB of free GPU memory")
    taps = torch.randn(5, 5, 64, device=device, dtype=torch.float16)
    rows = [torch.randn(1, 1, n, 64, device=device).sign().half() for n in (512, 256)]

    def results(height):
        x, g = (
            each.repeat(1, height // step, 1, 1).permute(0, 3, 1, 2)
            for each, step in zip(rows, (1, 2))
        )
        images = (Image(tuple(each.shape), each.stride()) for each in (x, g))
        of = Depthwise(*images, 5, 2, torch.float16)
        sums = torch.empty(32, of.strips, *taps.shape, device=device)
        launch.run(WeightGradient(of, 32).launch(), g, x, sums)
        launch.run(Convolve(of).launch(), x, taps, g.zero_())
        output = g[:, :, -3:].clone()
        launch.run(Convolve(of, transposed=True).launch(), g, taps, x.zero_())
        return output, x[:, :, -3:].clone(), sums.double().sum((0, 1))[2] / height

    for got, expected in zip(results((1 << 16) + 64), results(16)):
        torch.testing.assert_close(got, expected)
