"""Attention over spans against float64 attention with the square mask, through both bodies."""

import operator

import pytest
import torch
from compare import Lambda, assert_matches_eager, assert_planned, observe, step_names
from torch.nn import functional as F

import memopt
from memopt.capture.masks import kernels as calls
from memopt.kernels.attention import Spans
from memopt.ops.spans import span_tables

LENGTH = 333  # two of the PyTorch body's slices; solid tiles, borders and a ragged end


def padded(steps, start, end):
    return ((steps >= start) & (steps < end))[None]


MASKS = {
    "right": lambda q, k: (k <= q) & padded(k, 0, 201),
    "left": lambda q, k: (k <= q) & padded(k, 70, LENGTH),
    "holes": lambda q, k: (k <= q) & (k % 100 != 37),
    "packed": lambda q, k: (k <= q) & (k.square() // 30000 == q.square() // 30000),
    "window": lambda q, k: (k <= q) & (q - k < 270),
    "padded window": lambda q, k: (k <= q) & (k > q - 40) & padded(k, 0, 100),
    "both ways": lambda q, k: abs(q - k) <= 135,
}


def attention_under(mask, group):
    def attend(query, key, value):
        q, k = (torch.arange(each.shape[1], device=query.device) for each in (query, key))
        query, key, value = (each.transpose(1, 2) for each in (query, key, value))
        key, value = (
            each[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for each in (key, value)
        )
        return F.scaled_dot_product_attention(query, key, value, mask(q[:, None], k[None]))

    return Lambda(attend)


@pytest.fixture
def zeros_for_blind_queries():
    """So that float64 is the truth: cuDNN may let a query that sees nothing see everything."""
    backends = torch.nn.attention.SDPBackend
    others = [backends.FLASH_ATTENTION, backends.EFFICIENT_ATTENTION, backends.MATH]
    with torch.nn.attention.sdpa_kernel(others):
        yield


def check(name, device, dtype, kernels, heads=(2, 1), width=16, batch=1, queries=LENGTH):
    shapes = (queries, heads[0]), (LENGTH, heads[1]), (LENGTH, heads[1])
    operands = [torch.randn(batch, *each, width, device=device, dtype=dtype) for each in shapes]
    model = attention_under(MASKS[name], heads[0] // heads[1])
    (plan,) = memopt.status(assert_matches_eager(model, *operands, kernels=kernels)).plans
    ops = [step.op for step in plan.schedule.instructions]
    assert {op.name for op in ops} >= {"attention", "attention_backward"}
    assert not any(view.shape[-2:] == (queries, LENGTH) for op in ops for view in op.operands)


@pytest.mark.usefixtures("zeros_for_blind_queries")
@pytest.mark.parametrize("name", MASKS)
def test_each_mask(device, name):
    check(name, device, torch.float16, "triton")


@pytest.mark.usefixtures("zeros_for_blind_queries")
def test_an_odd_width_and_fewer_queries_than_keys(device, kernels):
    check("both ways", device, torch.float16, kernels, (4, 2), width=24, batch=2, queries=70)


@pytest.mark.usefixtures("zeros_for_blind_queries")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_pytorch_body(device, dtype):
    check("left", device, dtype, "torch", batch=2)


@pytest.mark.usefixtures("zeros_for_blind_queries")
def test_every_size_may_change(device):
    eager = attention_under(lambda q, k: (k <= q) & (k > q - 9), 2)
    ours = memopt.optimize(attention_under(lambda q, k: (k <= q) & (k > q - 9), 2))
    for batch, length, heads, width in [(2, 20, 2, 16), (3, 70, 2, 16), (2, 33, 3, 8)]:
        shapes = [(batch, length, each, width) for each in (2 * heads, heads, heads)]
        operands = [torch.randn(shape, device=device, dtype=torch.float16) for shape in shapes]
        got, true = observe(ours, operands), observe(eager, operands, torch.float64)
        torch.testing.assert_close(got, true, rtol=0.01, atol=0.02, check_dtype=False)
    assert_planned(ours)
    assert not any("scaled_dot" in name for name in step_names(ours))


@pytest.mark.gpu
@pytest.mark.usefixtures("zeros_for_blind_queries")
@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("width", [64, 80, 128, 256])
def test_each_mask_at_real_widths(device, name, width):
    check(name, device, torch.bfloat16, "triton", (8, 2), width, batch=3)


def test_blind_queries_see_everything_if_eagers_do(device, kernels, monkeypatch):
    def attend(query, key, value, attn_mask, **settings):
        visible = attn_mask | ~attn_mask.any(-1, keepdim=True)
        return F.scaled_dot_product_attention(query, key, value, visible, **settings)

    def steps_and(attention):
        def forward(x):
            steps = torch.arange(x.shape[2], device=x.device)
            mask = (steps <= steps[:, None]) & padded(steps, 70, 200)
            return attention(x, x.cos(), x.sin(), mask & (steps > steps[:, None] - 100))

        return Lambda(forward)

    monkeypatch.setattr(calls, "blind_queries", lambda *_: calls.Blind.SEE_ALL)
    x = torch.randn(1, 1, LENGTH, 16, device=device, dtype=torch.float16)
    ours = memopt.optimize(steps_and(F.scaled_dot_product_attention), kernels=kernels)
    got, true = observe(ours, [x]), observe(steps_and(attend), [x], torch.float64)
    torch.testing.assert_close(got, true, rtol=0.01, atol=0.01, check_dtype=False)
    assert "attention" in step_names(ours)


@pytest.mark.parametrize("blind_see_all", [False, True])
def test_tables_say_what_the_square_mask_does(blind_see_all):
    draw, names = torch.Generator().manual_seed(0), ["le", "lt", "eq", "ge", "gt"]
    for trial in range(200):
        compares = names[trial % 5], names[trial // 5 % 5]
        of_keys, of_queries = (
            list(torch.randint(2, (2, 3, length), generator=draw).cumsum(2)) for length in (7, 6)
        )
        shown = torch.rand(3, 7, generator=draw) < trial % 4 / 3
        mask = shown[:, None]
        for name, k, q in zip(compares, of_keys, of_queries):
            mask = mask & getattr(operator, name)(k[:, None], q[:, :, None])
        mask |= ~mask.any(2, keepdim=True) & blind_see_all
        tables = span_tables(shown, " ".join(compares), of_keys, of_queries, blind_see_all)
        queries, keys = (Spans(*table[..., None].unbind(1)) for table in tables)
        for spans, square in ((queries, mask), (keys, mask.mT)):
            steps = torch.arange(square.shape[2])
            assert not square[(steps < spans.start) | (steps >= spans.end)].any()
            assert square[(steps >= spans.solid_start) & (steps < spans.solid_end)].all()
        steps = torch.arange(7)
        seen = (steps >= queries.start) & (steps < queries.end) & (keys.level.mT >= queries.level)
        assert torch.equal(seen, mask)
