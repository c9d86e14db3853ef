"""Every rule against eager, through both bodies of its kernels."""

import copy
import math

import pytest
import torch
from compare import Lambda, assert_matches_eager, assert_planned, library_calls, observe, step_names
from torch import nn
from torch.nn import functional as F

import memopt
from memopt.ops.matmul import product_in_parts

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def randomized(module):
    for parameter in module.parameters():
        nn.init.uniform_(parameter, -1, 1)
    return module


ACTIVATIONS = (
    *(F.relu, F.relu6, F.hardsigmoid, F.hardswish, F.silu, F.mish),
    *(lambda x: F.leaky_relu(x, 0.1), lambda x: F.elu(x, 0.7), F.selu),
    *(lambda x: F.softplus(x, 2), F.gelu, lambda x: F.gelu(x, approximate="tanh")),
    *(torch.sigmoid, torch.tanh, lambda x: F.threshold(x, 0.5, 2.0)),
)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_activations(device, kernels, dtype):
    x = torch.randn(len(ACTIVATIONS), 7, 33, device=device, dtype=dtype) * 3
    x[:, 0, :6] = torch.tensor([0, 3, -3, 6, 0.5, 30])
    model = Lambda(lambda x: tuple(each(row) for each, row in zip(ACTIVATIONS, x)))
    ours = assert_matches_eager(model, x, kernels=kernels)
    assert library_calls(ours) <= {"stack", "cat"}


def test_nan_and_infinity_pass_through(device, kernels):
    x = torch.tensor([math.nan, math.inf, -math.inf, 1.0, -1.0], device=device)
    model = Lambda(lambda x: (x.relu(), x.clamp(-2, 2), x.sigmoid(), x.tanh(), x.exp(), x * 0))
    ours = memopt.optimize(Lambda(model.function), kernels=kernels)
    torch.testing.assert_close(ours(x), model(x), equal_nan=True)
    assert memopt.status(ours).planned_calls


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_arithmetic_with_broadcasts_and_strides(device, kernels, dtype):
    def function(a, b, c):
        positive = b.abs() + 1
        return (
            torch.add(a, b, alpha=2) * c - (1 - a) / positive + a**3 + positive**-0.5,
            torch.where(a > 0.1, a.sin(), c.cos()).masked_fill(b < 0, 2.0),
            a.clamp(-0.5, 0.7).transpose(0, 2)[::2] * 3 + positive.log().sum(),
            torch.maximum(a, c).float().expm1().mean((0, 2)),
        )

    a = torch.randn(7, 5, 3, device=device, dtype=dtype).permute(2, 1, 0)
    b = torch.randn(5, 15, device=device, dtype=dtype)[:, 1::2]
    c = torch.randn(3, 1, 1, device=device, dtype=dtype).expand(3, 5, 7)
    assert_matches_eager(Lambda(function), a, b, c, kernels=kernels)


def test_every_bfloat16_is_rounded_as_eager_does_both_when_stored_and_when_used(device):
    upper = torch.arange(-(2**15), 2**15, dtype=torch.int32)[:, None] << 16
    lower = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)
    x = (upper | lower).view(torch.float32).to(device)

    def function(x):
        rounded = (-x).bfloat16()
        return rounded, -rounded.float()

    model = memopt.optimize(Lambda(function), kernels="triton")
    with torch.no_grad():
        torch.testing.assert_close(model(x), function(x), rtol=0, atol=0, equal_nan=True)
    assert_planned(model)
    assert (
        len(memopt.status(model).plans[0].schedule.instructions) == 2
    )  # one kernel, and the return


def test_division_by_a_number_rounds_as_aten_does(device, kernels):
    x = torch.arange(490.0, device=device)
    ours = memopt.optimize(Lambda(lambda x: (x / 41).floor()), kernels=kernels)
    assert ours(x).equal((x / 41).floor())


@pytest.mark.parametrize("dims", [(0,), (1,), (2,), (0, 1), (0, 2), (0, 1, 2)], ids=str)
def test_large_sums(device, kernels, dims):
    x = torch.randn(70, 131, 9, device=device)
    assert_matches_eager(Lambda(lambda x: (x * x).sum(dims) + x.mean(dims)), x, kernels=kernels)


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_batch_norm_add_relu(device, kernels, dtype, layout, training):
    norm = randomized(nn.BatchNorm2d(19)).to(device).train(training)
    norm.running_mean.normal_()
    x, skip = (
        torch.randn(9, 19, 21, 23, device=device).to(dtype, memory_format=layout) for _ in "ab"
    )
    model = Lambda(lambda norm, x, skip: F.silu(norm(x) + skip), norm)
    ours = assert_matches_eager(model, x, skip, kernels=kernels)
    assert library_calls(ours) <= {"update"}
    assert sum("silu" in name for name in step_names(ours)) <= 2


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
def test_batch_norm_is_stable_when_the_mean_is_large(device, kernels, layout):
    x = (torch.randn(16, 8, 40, 40, device=device) + 1e4).contiguous(memory_format=layout)
    x[0, :, 0, 0] += 50  # the first element is no guide to the rest
    ours = memopt.optimize(nn.BatchNorm2d(8, momentum=1.0).to(device), kernels=kernels)
    ours(x)
    assert memopt.status(ours).planned_calls
    variance = x.double().var((0, 2, 3)).float()
    torch.testing.assert_close(ours.running_var, variance, rtol=1e-3, atol=0)


@pytest.mark.parametrize("shape", [(6, 5), (300, 5), (4, 5, 9), (2, 5, 3, 4, 6)], ids=str)
def test_batch_norm_of_other_ranks(device, kernels, shape):
    norm = nn.BatchNorm3d(5) if len(shape) == 5 else nn.BatchNorm1d(5)
    assert_matches_eager(
        randomized(norm).to(device), torch.randn(shape, device=device), kernels=kernels
    )


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize(
    "make", [nn.LayerNorm, nn.RMSNorm, lambda n: nn.LayerNorm(n, elementwise_affine=False)]
)
def test_row_norms_with_a_residual(device, kernels, make, dtype):
    norm = randomized(make(75)).to(device, dtype)
    x, y = (torch.randn(3, 97, 75, device=device, dtype=dtype) + 2 for _ in "ab")
    ours = assert_matches_eager(Lambda(lambda f, x, y: f(x + y), norm), x, y, kernels=kernels)
    assert not library_calls(ours)


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
@pytest.mark.parametrize("groups", [1, 3, 12])
def test_group_norm(device, kernels, groups, layout):
    norm = randomized(nn.GroupNorm(groups, 12)).to(device)
    x = torch.randn(3, 12, 45, 47, device=device).contiguous(memory_format=layout) + 1
    ours = assert_matches_eager(Lambda(lambda f, x: F.silu(f(x)), norm), x, kernels=kernels)
    assert not library_calls(ours)


def test_softmax(device, kernels):
    x = torch.randn(3, 5, 37, device=device) * 10
    x[0, 0, :5] = -math.inf
    assert_matches_eager(Lambda(lambda x: (x.softmax(-1), x.softmax(1))), x, kernels=kernels)


@pytest.mark.parametrize("fill", [-1e9, torch.finfo(torch.float32).min])
def test_log_softmax_of_a_row_that_is_all_masked(device, kernels, fill):
    x = torch.randn(5, 7, device=device)
    x[1] = x[2, 3:] = fill
    model = Lambda(lambda x, y: (F.cross_entropy(x, y), x.log_softmax(1)[:2]))
    assert_matches_eager(model, x, torch.arange(5, device=device), kernels=kernels)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("classes", [7, 9001])
def test_cross_entropy_makes_no_float32_logits(device, kernels, classes, reduction):
    head = nn.Linear(4, classes).to(device, torch.bfloat16)
    x = torch.randn(10, 4, device=device, dtype=torch.bfloat16) * 4
    target = torch.tensor([0, 6, -100, 3, 1, 2, -100, 5, 4, classes - 1], device=device)
    model = Lambda(lambda f, x, t: F.cross_entropy(f(x).float(), t, reduction=reduction), head)
    ours = assert_matches_eager(model, x, target, kernels=kernels)
    (plan,) = memopt.status(ours).plans
    assert max(tensor.storage.nbytes for tensor in plan.schedule.lifetimes) < 10 * classes * 4


def test_cross_entropy_of_strided_logits(device, kernels):
    x = torch.randn(5, 7, 2, device=device, dtype=torch.bfloat16) * 3
    model = Lambda(lambda x, y: F.cross_entropy(x[..., 0].float(), y).to(x.dtype))
    assert_matches_eager(model, x, torch.arange(5, device=device), kernels=kernels)


@pytest.mark.parametrize("options", [{"label_smoothing": 0.1}, {"weight": True}], ids=str)
def test_cross_entropy_options(device, kernels, options):
    def loss(x, t):
        extra = {"weight": x.detach()[0].abs()} if "weight" in options else options
        return F.cross_entropy(x, t, **extra)

    target = torch.randint(7, (10,), device=device)
    assert_matches_eager(Lambda(loss), torch.randn(10, 7, device=device), target, kernels=kernels)


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "window", [(3, 2, 1), (2, 2, 0), ((3, 2), (1, 3), (1, 0)), (1, 2, 0)], ids=str
)
def test_max_pool_breaks_ties_as_aten_does(device, kernels, window, dtype, layout):
    x = torch.randint(-2, 2, (3, 20, 11, 13), device=device).to(dtype, memory_format=layout)
    x[0, 0, 4, 4] = math.nan
    if layout == torch.contiguous_format:  # ATen's channels-last CUDA kernel has no winner here
        x[1, 1] = -math.inf
    ours = assert_matches_eager(nn.MaxPool2d(*window, ceil_mode=True), x, kernels=kernels)
    assert not library_calls(ours)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("window", [(3, 2, 1), (2, 2, 0), (3, 1, 1), (1, 2, 0), (5, 4, 2)], ids=str)
def test_max_pool_takes_runs_of_a_row(device, window, dtype):
    x = torch.randint(-2, 2, (2, 3, 7, 16), device=device).to(dtype)
    x[0, 0, 4, 7], x[1, 1] = math.nan, -math.inf
    ours = assert_matches_eager(nn.MaxPool2d(*window), x, kernels="triton")
    steps = memopt.status(ours).plans[0].schedule.instructions
    runs = [each.op.kind.run(each.op)[0].pooling.run for each in steps if "pool" in each.op.name]
    assert runs == [16 // dtype.itemsize // window[1]] * 2


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 1},
        {"kernel_size": 1, "stride": 2},
        {"kernel_size": 1, "stride": 3, "bias": False},
        {"kernel_size": 1, "padding": 1},
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": (3, 5), "padding": (0, 3), "dilation": (2, 1), "groups": 2},
        {"kernel_size": 3, "stride": 2, "padding": 1, "groups": 6},
    ],
    ids=str,
)
def test_convolution(device, kernels, options):
    x = torch.randn(3, 6, 10, 14, device=device)
    assert_matches_eager(nn.Conv2d(6, 12, **options).to(device), x, kernels=kernels)


@pytest.mark.parametrize(
    ("channels", "options"),
    [
        (8, {"kernel_size": 1}),
        (8, {"kernel_size": 1, "stride": 2}),
        (1, {"kernel_size": 3, "padding": 1}),
        (8, {"kernel_size": (2, 3, 1), "padding": (0, 2, 0), "dilation": (2, 1, 1)}),
        (6, {"kernel_size": 3, "stride": (1, 2, 2), "padding": 1, "bias": False}),
    ],
    ids=str,
)
def test_convolution_of_volumes(device, channels, options):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    model = nn.Sequential(nn.Conv3d(channels, 16, **options), nn.InstanceNorm3d(16, affine=True))
    x = torch.randn(1 + channels % 4, channels, 6, 7, 10, device=device, dtype=dtype)
    ours = assert_matches_eager(model[:1].to(x), x)
    steps = memopt.status(ours).plans[-1].schedule.instructions
    assert all(len(step.op.results) <= 1 for step in steps)  # ATen's backward has three
    model[0].bias = None  # the norm would leave only noise of its gradient
    assert_matches_eager(model.to(x), x)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "window", [(7, 2, 3), (3, 2, 1), (4, 4, 0), (16, 16, 0), (3, (2, 3), 0)], ids=str
)
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_stem_convolution_is_folded(device, kernels, window, dtype):
    x = torch.randn(16, 3, 75, 81, device=device, dtype=dtype)
    ours = assert_matches_eager(nn.Conv2d(3, 16, *window).to(device, dtype), x, kernels=kernels)
    assert "fold" in step_names(ours)


@pytest.mark.gpu
@pytest.mark.parametrize("bias", [True, False])
def test_odd_vocabulary(device, kernels, bias):
    head = nn.Linear(256, 10007, bias=bias).to(device, torch.bfloat16)
    x = torch.randn(4, 250, 256, device=device, dtype=torch.bfloat16)
    target = torch.randint(10007, (1000,), device=device)

    def function(head, x, target):
        logits = head(x)
        return F.cross_entropy(logits.float().view(-1, 10007), target), logits.detach()

    assert_matches_eager(Lambda(function, head), x, target, kernels=kernels)


def test_views_concatenation_and_upsampling(device, kernels):
    def function(conv, x):
        y = conv(x)
        z = torch.cat([y, x[:, :2].exp(), y.flip(2)], 1)
        pooled = F.adaptive_avg_pool2d(z, 1).flatten(1)
        big = F.interpolate(z, scale_factor=2, mode="bilinear")
        return z.view(2, -1)[:, 3], pooled, big, torch.stack(y.unbind(1)), y.select(2, 1) * 2

    conv = nn.Conv2d(4, 4, 3, padding=1).to(device)
    x = torch.randn(2, 4, 6, 5, device=device)
    ours = assert_matches_eager(Lambda(function, conv), x, kernels=kernels)
    assert "upsample_bilinear2d" in library_calls(ours)


def test_writes_to_parts_of_tensors_in_the_arena(device, kernels):
    def function(conv, x):
        y = conv(x).tanh() * 2
        y[:, 1] = y[:, 0] * 3
        y[:, 2:, ::2] += 1
        y.diagonal(0, 2, 3).mul_(2)
        return F.adaptive_avg_pool2d(y.sin(), 1).flatten(1).exp(), y.argmax(1)[:, 1:] + 1

    conv = nn.Conv2d(4, 4, 1).to(device, memory_format=torch.channels_last)
    x = torch.randn(2, 4, 6, 5, device=device).contiguous(memory_format=torch.channels_last)
    assert_matches_eager(Lambda(function, conv), x, kernels=kernels)


def test_attention_reads_its_projection_without_copies(device, kernels):
    layer = nn.MultiheadAttention(32, 2, batch_first=True).to(device)
    model = Lambda(lambda f, x: f(x, x, x, need_weights=False)[0], layer)
    ours = assert_matches_eager(model, torch.randn(3, 7, 32, device=device), kernels=kernels)
    names = step_names(ours)
    attention = next(at for at, name in enumerate(names) if "attention" in name)
    assert names[attention - 1] == "addmm"


def test_slices_of_dense_connections_are_added_at_once(device, kernels):
    def function(*convs_and_x):
        *convs, x = convs_and_x
        features = [x * 2]
        for conv in convs:
            features.append(conv(torch.cat(features, 1).relu()))
        return torch.cat(features, 1).sin()

    convs = [nn.Conv2d(2 * (n + 1), 2, 3, padding=1).to(device) for n in range(8)]
    x = torch.randn(2, 2, 5, 5, device=device)
    ours = assert_matches_eager(Lambda(function, *convs), x, kernels=kernels, budget=1 << 30)
    assert sum("add" in name.split("+") for name in step_names(ours)) <= 10


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
def test_concatenation_in_one_kernel(device, kernels, layout):
    def function(x, y):
        return torch.cat([x, y[:, 8:], x.float().exp(), y[:1].expand_as(y), x], 1).sin()

    x, y = (
        torch.randn(64, c, 3, 3, device=device).contiguous(memory_format=layout) for c in (24, 16)
    )
    ours = assert_matches_eager(Lambda(function), x.bfloat16(), y, kernels=kernels)
    assert "cat" in step_names(ours) and "cat" not in library_calls(ours)


@pytest.mark.parametrize("window", [2, (3, 2), 4], ids=str)
def test_average_pool(device, kernels, window):
    x = torch.randn(2, 5, 12, 8, device=device).contiguous(memory_format=torch.channels_last)
    ours = assert_matches_eager(nn.AvgPool2d(window), x, kernels=kernels)
    assert bool(library_calls(ours)) == (window == 4)


def test_padded_average_pool_after_a_convolution(device, kernels):
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.AvgPool2d(3, 1, 1)).to(device)
    assert_matches_eager(model, torch.randn(3, 4, 8, 8, device=device), kernels=kernels)


@pytest.mark.gpu
def test_the_remainder_of_an_odd_product_is_not_rounded_away(device):
    a, b = torch.ones(64, 11, device=device), torch.randn(11, 4096, device=device)
    b[8:] = 2.0**-11
    a, b = a.bfloat16(), b.bfloat16()
    product_in_parts(a, b, out=(out := a.new_empty(64, 4096)))
    assert abs((out.double() - a.double() @ b.double()).mean()) < 2.0**-11


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(3, 32, 3, 2), (16, 16, 1, 1), (256, 256, 3, 1)], ids=str)
def test_float32_convolutions_are_never_less_exact_than_eagers(device, sizes):
    x = torch.randn(8, sizes[0], 112, 112, device=device)
    conv = nn.Conv2d(*sizes).to(device).requires_grad_(False)
    ours, truth = (
        memopt.optimize(copy.deepcopy(conv), x.shape),
        copy.deepcopy(conv).double()(x.double()),
    )
    assert (ours(x) - truth).norm() <= 3 * (conv(x) - truth).norm()
    assert memopt.status(ours).planned_calls


@pytest.mark.parametrize("cell", [nn.GRUCell, nn.LSTMCell])
@pytest.mark.parametrize("batch", [1, 3])
def test_recurrent_cells(device, cell, batch):
    def unrolled(cell, x):
        return cell(x[2], cell(x[1], cell(x[0])))

    x = torch.randn(3, batch, 6, device=device)
    assert_matches_eager(Lambda(unrolled, cell(6, 16).to(device)), x)


def test_complex_numbers(device, kernels):
    def rotate(x, angle):
        pairs = torch.view_as_complex(x.reshape(5, 3, 2))
        return torch.view_as_real(pairs * torch.polar(torch.ones_like(angle), angle)).flatten(1)

    x, angle = torch.randn(5, 6, device=device), torch.randn(3, device=device)
    assert_matches_eager(Lambda(rotate), x, angle, kernels=kernels)


def test_empty_tensors(device, kernels):
    model = Lambda(lambda norm, x: norm(x.relu() * 2).sum(0), nn.LayerNorm(4).to(device))
    assert_matches_eager(model, torch.randn(0, 4, device=device), kernels=kernels)


def test_misaligned_inputs(device, kernels):
    model = memopt.optimize(Lambda(lambda x: x.sigmoid() * x), kernels=kernels)
    data = torch.randn(5000, device=device)
    for start in (0, 1, 4, 3):
        x = data[start : start + 4096]
        torch.testing.assert_close(model(x), x.sigmoid() * x)
    assert memopt.status(model).planned_calls == 4


def saved_bytes(model):
    (plan,) = memopt.status(model).plans
    schedule = plan.schedule
    kept = (t for t in schedule.lifetimes if t.start < schedule.boundary < t.stop - 1)
    return sum(tensor.storage.nbytes for tensor in kept if tensor.role != "output")


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
def test_a_relu_before_pooling_saves_one_bit_an_element(device, kernels, layout):
    model = nn.Sequential(nn.Conv2d(4, 24, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)).to(device)
    x = torch.randn(3, 4, 34, 38, device=device).contiguous(memory_format=layout)
    ours = assert_matches_eager(model, x, kernels=kernels, budget=1 << 30)
    elements = 3 * 24 * 34 * 38
    assert "unpack_bits" in step_names(ours)
    assert saved_bytes(ours) <= elements // 8 + elements // 4 + 2 * x.nbytes


def test_packed_dropout_masks_are_eagers(device, kernels):
    model = nn.Sequential(*(m for _ in range(6) for m in (nn.Dropout(0.3), nn.LeakyReLU())))
    x = torch.randn(264, 257, device=device)
    ours = memopt.optimize(copy.deepcopy(model), kernels=kernels, budget="min")
    torch.testing.assert_close(observe(ours, [x]), observe(model, [x]))
    assert_planned(ours)
    assert step_names(ours).count("pack_bits") >= 6


@pytest.mark.parametrize("side", [41, 97], ids=["a row a program", "partial sums"])
def test_a_transposing_copy_before_a_sum_reads_in_runs(device, kernels, side):
    x = torch.randn(2, 24, side, side, device=device).contiguous(memory_format=torch.channels_last)
    model = Lambda(lambda x: ((y := x.contiguous()), y.sum((2, 3))))
    ours = assert_matches_eager(model, x, kernels=kernels)
    op = memopt.status(ours).plans[0].schedule.instructions[0].op
    loop = op.kind.run(op)[0].loop
    assert not loop.reduces_across
    assert {loop.rows[-1], loop.cols[-1]} == {24, side * side}


def test_whole_quotients_are_whole(device, kernels):
    a, b = (torch.arange(1.0, 200, device=device) for _ in "ab")
    model = memopt.optimize(Lambda(lambda x, y: x / y), kernels=kernels)
    assert torch.equal(model(a[:, None] * b, b), a[:, None].expand(-1, len(b)))
    assert_planned(model)


@pytest.mark.parametrize("channels", [1, 3, 15, 24])
def test_strided_pointwise_convolution_of_few_channels(device, monkeypatch, channels):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    x = torch.randn(4, channels, 112, 112, device=device)
    assert_matches_eager(nn.Conv2d(channels, 48, 1, 2).to(device), x)


def test_a_result_whose_dtype_is_mistraced_is_converted_for_our_kernels(device):
    @torch.library.custom_op("memopt_tests::mistraced", mutates_args=())
    def mistraced(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    mistraced.register_fake(lambda x: torch.empty_like(x, dtype=torch.float32))
    ours = memopt.optimize(Lambda(lambda x: mistraced(x).float().sin()), kernels="triton")
    x = torch.randn(40, device=device, dtype=torch.bfloat16)
    torch.testing.assert_close(ours(x), x.float().sin())
    assert_planned(ours)


def test_batch_norm_that_returns_its_statistics_updates_those_in_bfloat16(device):
    def function(norm, x):
        parts = norm.weight, norm.bias, norm.running_mean, norm.running_var
        return torch.native_batch_norm(x, *parts, True, 0.5, 1e-5)[:2]

    eager = Lambda(function, nn.BatchNorm1d(5)).to(device, torch.bfloat16)
    ours, x = memopt.optimize(copy.deepcopy(eager), kernels="triton"), torch.randn(9, 5) + 3
    for model in (ours, eager):
        model(x.to(device, torch.bfloat16))
    torch.testing.assert_close(ours.state_dict(), eager.state_dict())
    assert_planned(ours)
