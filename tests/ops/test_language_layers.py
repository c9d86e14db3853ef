"""The rules for adapters, rotary embeddings, norms and routing: eager's numbers, in few passes."""

import copy
import math

import pytest
import torch
from compare import Lambda, assert_matches_eager, assert_planned, library_calls, step_names
from torch import nn

import memopt
from memopt.ir import Form
from memopt.kernels import launch
from memopt.kernels.sum_rows import SumRows

dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def instructions(model):
    return memopt.status(model).plans[-1].schedule.instructions


def loops(model):
    return [each.op for each in instructions(model) if each.op.form is Form.LOOP]


class Adapted(nn.Module):
    def __init__(self, scale=0.3, bias=False):
        super().__init__()
        self.base, self.scale = nn.Linear(24, 40, bias).requires_grad_(False), scale
        self.down, self.up = nn.Linear(24, 4, False), nn.Linear(4, 40, False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x)) * self.scale


@dtypes
@pytest.mark.parametrize("inplace", [True, False])
def test_adapters_that_share_an_input_need_only_products(device, dtype, inplace):
    model = Lambda(lambda q, k, x: (q(x), k(x)), Adapted(), Adapted(-2)).to(device, dtype)
    x = torch.randn(3, 7, 24, device=device, dtype=dtype)
    ours = assert_matches_eager(model, x, budget=None, inplace=inplace)
    assert not loops(ours)
    sums = [each for each in instructions(ours) if each.op.name == "addmm"]
    assert len(sums) == 2 + 3
    assert all(life.overwrites for each in sums for life in each.writes.values()) == inplace


def test_a_product_that_something_else_reads_is_left_whole(device):
    def function(a, b, c, x):
        first, second = a(x), b(x)
        return first + second * 2, second, first.sin() + (c(x) + first)

    layers = (nn.Linear(8, 8, bias) for bias in (False, False, True))
    assert_matches_eager(Lambda(function, *layers).to(device), torch.randn(5, 8, device=device))


def test_a_sum_does_not_overwrite_what_its_product_reads(device):
    def function(first, second, x):
        with torch.autocast(device.type, torch.bfloat16):
            wide = first(x).float()  # both conversions back are the first product itself
            return (wide.bfloat16() + second(wide)).sin()

    model = Lambda(function, nn.Linear(64, 64, False), nn.Linear(64, 64, False)).to(device)
    x = torch.randn(300, 64, device=device, requires_grad=True)
    ours = memopt.optimize(copy.deepcopy(model).requires_grad_(False), budget=None)
    torch.testing.assert_close(ours(x), model(x), rtol=0, atol=3e-2)
    assert_planned(ours)


@pytest.mark.parametrize("scale", [0, 1e-50, math.inf, 0.5])
def test_scaling_keeps_a_products_nan(device, scale):
    x = torch.randn(5, 24, device=device)
    x[2, 3] = math.nan
    model = Lambda(lambda f, x: f(x) * scale, nn.Linear(24, 8, False)).to(device)
    assert_matches_eager(model, x)


def test_scales_that_overflow_together_stay_apart(device):
    model = Lambda(lambda f, x: f(x) * 1e20 * 1e20, nn.Linear(24, 8, False)).to(device)
    x, ours = torch.randn(5, 24, device=device) * 1e-20, memopt.optimize(copy.deepcopy(model))
    torch.testing.assert_close(ours(x), model(x), rtol=1e-4, atol=1e15)
    assert_planned(ours)


def test_autocast_converts_a_shared_input_once_and_never_there_and_back(device):
    def function(q, k, x):
        with torch.autocast(device.type, torch.bfloat16):
            y = x.sin()
            return q(y) * k(y) + q(y.bfloat16().float())

    model = Lambda(function, nn.Linear(8, 16), nn.Linear(8, 16)).to(device)
    x = torch.randn(50, 8, device=device)
    ours = memopt.optimize(Lambda(function, *model.parts))
    torch.testing.assert_close(ours(x), model(x))
    products = [each.op for each in instructions(ours) if each.op.name == "addmm"]
    assert len(products) == 3 and len({op.args[1].storage for op in products}) == 1


def test_a_returned_conversion_may_be_changed_before_backward(device):
    def function(x):
        narrow = x.sin().bfloat16()
        wide = narrow.float()
        return narrow, wide.bfloat16().square().sum() + wide.half().square().sum(), wide.half()[0]

    gradients = []
    for model in (Lambda(function), memopt.optimize(Lambda(function))):
        x = torch.linspace(-1, 1, 4096, device=device).view(64, 64).requires_grad_()
        narrow, loss, row = model(x)
        narrow.detach().zero_(), row.detach().zero_()
        loss.backward()
        gradients.append(x.grad)
    torch.testing.assert_close(*gradients, rtol=2e-2, atol=1e-3)


HALVES = {
    "slices": lambda x: (x[..., :8], x[..., 8:]),
    "chunks": lambda x: x.chunk(2, -1),
}


@dtypes
@pytest.mark.parametrize("halves", HALVES)
def test_a_rotary_embedding_is_one_pass_each_way(device, kernels, dtype, halves):
    class Rotary(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("tables", torch.randn(2, 1, 1, 9, 16))

        def forward(self, x):
            x = x.transpose(1, 2)
            first, second = HALVES[halves](x)
            return x * self.tables[0] + torch.cat([-second, first], -1) * self.tables[1]

    x = torch.randn(2, 9, 3, 16, device=device, dtype=dtype)
    ours = assert_matches_eager(Rotary().to(device, dtype), x, kernels=kernels)
    assert not library_calls(ours) and len(loops(ours)) == 2


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_halves_keep_nan_to_themselves(device, kernels, dim):
    def function(x):
        half = x.shape[dim] // 2
        low, high = x.narrow(dim, 0, half), x.narrow(dim, half, half)
        late = x[(slice(None),) * dim + (slice(-half, None),)]
        return torch.cat([high * 3, low], dim), torch.cat([low, low], dim), late * 2

    x = torch.randn(6, 2, 4, device=device).permute(1, 2, 0)
    x[0, 0, 0], x[1, 3, 5] = math.nan, math.inf
    assert_matches_eager(Lambda(function), x, kernels=kernels)


@dtypes
def test_heads_that_share_a_key_are_summed_in_one_pass(device, kernels, dtype):
    x = torch.randn(3, 2, 4, 300, 32, device=device, dtype=dtype)
    ours = assert_matches_eager(Lambda(lambda x: x.sum(2)), x, kernels=kernels)
    assert len([op for op in loops(ours) if not op.backward]) == 1


def test_a_handwritten_norms_backward_stores_only_its_results(device):
    class Norm(nn.LayerNorm):
        def forward(self, x):
            return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))

    x = torch.empty(8, 2048, 1024, device=device, requires_grad=True)
    ours = memopt.optimize(Norm(1024, bias=False).to(device), example_inputs=x)
    written = [s for op in loops(ours) if op.backward for s in op.writes]
    assert sum(s.nbytes == x.nbytes for s in written) == 1


@dtypes
@pytest.mark.parametrize("row", [(40,), (3, 11), (1030,)], ids=str)
def test_the_gradient_of_picked_rows(device, kernels, dtype, row):
    x = torch.randn(7, *row, device=device, dtype=dtype)
    picks = torch.tensor([3, 0, -1, 3, 3, 6, -7, 2, 3], device=device)
    ours = assert_matches_eager(Lambda(lambda x, picks: x[picks] * 2), x, picks, kernels=kernels)
    assert library_calls(ours) == {"index", "sort"} and "new_zeros" not in step_names(ours)


@dtypes
@pytest.mark.parametrize("padding", [None, 0, 4])
def test_the_gradient_of_a_large_embedding_needs_no_partial_sums(
    device, monkeypatch, dtype, padding
):
    monkeypatch.setattr("memopt.ops.embedding._WORTH_SAVING", 0)
    table = nn.Embedding(5, 40, padding, device=device, dtype=dtype)
    ours = memopt.optimize(Lambda(lambda table, ids: table(ids.T).sin(), table), kernels="triton")
    for length in (9, 13):  # the second leaves the sizes open
        ids = torch.tensor([[0, 4, 2]], device=device).repeat(length, 1)
        ids[1:3, 0] = 1
        table.zero_grad()
        ours(ids).sum().backward()
        weight = table.weight.detach().double().requires_grad_()
        nn.functional.embedding(ids, weight, padding).sin().sum().backward()
        error = (table.weight.grad - weight.grad).abs().max()
        assert error <= 4 * torch.finfo(dtype).eps * length
        assert padding is None or not table.weight.grad[padding].any()
    assert_planned(ours)
    assert library_calls(ours) == {"embedding", "sort"}


def test_rows_after_the_last_target_are_left_out_by_both_bodies(device):
    rows = torch.randn(21, 35, device=device)
    order, starts = torch.randperm(21, device=device), torch.tensor([0, 0, 17, 19], device=device)
    rows[order[19:]] = torch.nan
    kernel, outs = SumRows(21, 3, 35, 35, rows.dtype), torch.ones(2, 3, 35, device=device)
    launch.run(kernel.launch(), rows, order, starts, outs[0])
    kernel.reference(rows, order, starts, outs[1])
    sums = [rows[order[a:b]].sum(0) for a, b in ((0, 0), (0, 17), (17, 19))]
    torch.testing.assert_close(outs, torch.stack(sums).expand(2, -1, -1))


def test_a_backward_may_count_rows_by_index(device):
    class Shared(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, picks):
            ctx.save_for_backward(picks)
            return x * 2

        @staticmethod
        def backward(ctx, g):
            counts = g.new_zeros(4).index_put(ctx.saved_tensors, g.new_ones(()), accumulate=True)
            return g * counts, None

    x, picks = torch.randn(4, device=device), torch.tensor([1, 1, 3], device=device)
    assert_matches_eager(Lambda(lambda x, picks: Shared.apply(x, picks)), x, picks)


def test_a_bias_gradient_is_summed_in_the_backward_of_the_norm_after_it(device):
    def function(linear, norm, x):
        return norm(x + linear(x))

    model = Lambda(function, nn.Linear(520, 520), nn.LayerNorm(520)).to(device)
    x = torch.randn(2, 40, 520, device=device)
    (plan,) = memopt.status(assert_matches_eager(model, x, kernels="triton")).plans
    sums = (sum(bool(s.splits) for s in op.nest.statements) for op in plan.schedule.program.ops)
    assert list(filter(None, sums)) == [3]
