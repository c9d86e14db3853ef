"""Attention on short sequences in our own kernels. Most tests here use them at any batch size."""

import copy
import dataclasses

import pytest
import torch
from compare import Lambda, assert_matches_eager, observe, step_names
from plan.test_tiling import in_random_loops
from planning import plan_of
from torch import nn
from torch.nn import functional as F

import memopt
from memopt.kernels import launch
from memopt.kernels.short_attention import ShortAttention, ShortAttentionBackward
from memopt.kernels.short_attention_triton import padded
from memopt.ops import short_attention
from memopt.plan.machine import Machine
from memopt.rewrite.tile import axis

OURS = {"short_attention", "short_attention_backward"}


@pytest.fixture(autouse=True)
def at_any_batch_size(monkeypatch):
    monkeypatch.setattr(Machine, "fuses_products", property(lambda machine: machine.triton))
    monkeypatch.setattr(short_attention, "MULTIPROCESSORS", 1)


def inside_nan(device, dtype, batch, heads, length, width):
    whole = torch.full((length + 1, batch, heads, width + 8), torch.nan, device=device, dtype=dtype)
    return whole[:length, ..., :width].permute(1, 2, 0, 3).normal_()


def both_bodies(query, key, value, slope, scale=0.2):
    """Ours beside the reference's: the result, and the three gradients."""
    found = []
    for run in (lambda k, *t: launch.run(k.launch(), *t), lambda k, *t: k.reference(*t)):
        like = (query, query, key, value)
        out, *gradients = (inside_nan(x.device, x.dtype, *x.shape).fill_(7) for x in like)
        floats = torch.empty(2, *query.shape[:2], padded(query.shape[2]), device=query.device)
        tensors = query, key, value, out, slope, *gradients
        strides = tuple(each.stride()[:3] for each in tensors)
        kernel = ShortAttention(tuple(query.shape), key.shape[2], strides[:4], scale, query.dtype)
        run(kernel, *tensors[:4], floats[0])
        run(ShortAttentionBackward(**vars(kernel) | {"strides": strides}), *tensors, *floats)
        found.append([out, *gradients])
    return zip(*found)


def operands(device, dtype, heads, queries, keys, width):
    lengths = queries, keys, keys, queries
    return [inside_nan(device, dtype, *heads, length, width) for length in lengths]


@pytest.mark.parametrize(
    ("heads", "queries", "keys", "width"),
    [((1, 2), 197, 197, 64), ((2, 1), 33, 257, 32), ((1, 1), 128, 64, 32), ((2, 2), 65, 50, 64)],
)
def test_kernels_match_their_references(device, heads, queries, keys, width):
    dtype = torch.bfloat16 if device.type == "cuda" and width == 64 else torch.float16
    for got, expected in both_bodies(*operands(device, dtype, heads, queries, keys, width)):
        error = (got.float() - expected.float()).abs().max()
        assert error <= 2 * torch.finfo(dtype).eps * expected.abs().max()
        assert got._base.isnan().sum() == got._base.numel() - got.numel()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("special", [torch.nan, torch.inf])
@pytest.mark.parametrize("place", range(4))
def test_special_numbers_spread_as_in_the_reference(device, special, place):
    tensors = operands(device, torch.float16, (1, 2), 35, 37, 32)
    tensors[place][0, 1, 3, 5] = special
    pairs = list(both_bodies(*tensors))
    assert not all(expected.isfinite().all() for _, expected in pairs)
    for got, expected in pairs:
        assert got.isfinite().equal(expected.isfinite())
        finite = expected.isfinite()
        torch.testing.assert_close(got[finite], expected[finite], atol=5e-3, rtol=5e-3)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_scores_far_below_zero_stay_finite_beside_the_padding(device):
    query, key, value, slope = operands(device, torch.float16, (1, 1), 35, 37, 32)
    query[..., 0], key[..., 0] = 30, -30
    for got, expected in both_bodies(query, key, value, slope):
        torch.testing.assert_close(got, expected, atol=0.05, rtol=0.01)


def self_attention(device, width=64):
    layer = nn.MultiheadAttention(width, width // 32, batch_first=True, device=device)
    return Lambda(lambda layer, x: layer(*[x.tanh()] * 3, need_weights=False)[0], layer).half()


def test_a_layer_matches_eager_repeats_exactly_and_copies_no_heads(device):
    x = torch.randn(2, 37, 64, device=device, dtype=torch.float16)
    ours = assert_matches_eager(self_attention(device), x, kernels="triton")
    first, second = observe(ours, [x]), observe(ours, [x])
    assert all(first[name].equal(second[name]) for name in first)
    ops = plan_of(ours).schedule.program.ops
    kernels = list(filter(short_attention.is_ours, ops))
    assert {op.name for op in kernels} == OURS
    touched = {storage for op in kernels for storage in (*op.reads, *op.writes)}
    copies = [op for op in ops if [each.expr.op for each in op.nest.statements] == ["load"]]
    assert not [op for op in copies if touched.intersection((*op.reads, *op.writes))]


def test_inference_keeps_no_sums(device):
    eager, x = self_attention(device), torch.randn(2, 37, 64, device=device, dtype=torch.float16)
    ours = memopt.optimize(copy.deepcopy(eager), kernels="triton")
    with torch.no_grad():
        torch.testing.assert_close(ours(x), eager(x), atol=2e-3, rtol=2e-3)
    (op,) = filter(short_attention.is_ours, plan_of(ours).schedule.program.ops)
    assert len(op.writes) == 1


def test_an_input_that_changes_before_backward_does_not_change_the_gradients(device):
    def function(x):
        return F.scaled_dot_product_attention(*[x.transpose(1, 2).contiguous()] * 3, scale=0.1)

    ours, slopes = memopt.optimize(Lambda(function), kernels="triton"), []
    start = torch.randn(2, 600, 40, 32, device=device, dtype=torch.float16)[:, :40, :2]
    for model in (ours, function):
        x = (leaf := start.clone().requires_grad_()) * 1
        out = model(x)
        x.zero_()
        slopes += torch.autograd.grad(out, leaf, torch.ones_like(out))
    torch.testing.assert_close(*slopes, atol=5e-3, rtol=5e-3)
    assert set(step_names(ours)) >= OURS


def test_tiles_of_the_batch_give_eagers_results(device, monkeypatch):
    monkeypatch.setattr(axis, "_SMALLEST_TILE", 1)
    model = Lambda(lambda x: F.scaled_dot_product_attention(x.sin(), x.cos(), x.tanh()).sin())
    x, tiled = torch.randn(3, 1, 33, 32, device=device, dtype=torch.float16), set()
    for seed in range(8):  # until a loop has held each kernel
        with in_random_loops(seed):
            ours = assert_matches_eager(model, x, kernels="triton")
        ops = (step.op for step in plan_of(ours).schedule.instructions)
        tiled |= {op.name for op in filter(short_attention.is_ours, ops) if op.args[1].shape[0] < 3}
        if tiled == OURS:
            break
    assert tiled == OURS


@pytest.mark.parametrize(
    ("shape", "dtype", "settings"),
    [
        ((1, 1, 40, 32), torch.float16, {"is_causal": True}),
        ((1, 1, 40, 32), torch.float16, {"scale": -0.1}),
        ((1, 1, 40, 32), torch.float16, {"attn_mask": torch.randn(40, 40).half()}),
        ((1, 1, 40, 32), torch.float32, {}),
        ((1, 1, 40, 24), torch.float16, {}),
        ((1, 1, 300, 32), torch.float16, {}),
    ],
)
def test_other_attention_keeps_the_library(device, shape, dtype, settings):
    settings = {k: v.to(device) if torch.is_tensor(v) else v for k, v in settings.items()}
    model = Lambda(lambda x: F.scaled_dot_product_attention(x.sin(), x.cos(), x, **settings))
    x = torch.randn(shape, device=device, dtype=dtype)
    memopt.optimize(model, example_inputs=x.requires_grad_(), kernels="triton")
    assert any("scaled_dot" in name for name in step_names(model))
    assert OURS.isdisjoint(step_names(model))


@pytest.mark.parametrize(("length", "ours"), [(50, True), (128, False), (197, True), (256, False)])
def test_inference_keeps_the_library_where_its_tiles_are_full(device, length, ours):
    model = Lambda(lambda x: F.scaled_dot_product_attention(x.sin(), x.cos(), x))
    x = torch.empty(1, 1, length, 64, device=device, dtype=torch.float16)
    with torch.no_grad():
        memopt.optimize(model, example_inputs=x, kernels="triton")
    assert ("short_attention" in step_names(model)) == ours


@pytest.mark.gpu
def test_offsets_beyond_two_to_the_31(device):
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB of free GPU memory")
    small = operands(device, torch.bfloat16, (1, 2), 197, 197, 64)
    (expected, _), *gradients = both_bodies(*small)
    wide = torch.empty(197, 90_000, 2, 64, device=device, dtype=torch.bfloat16).permute(1, 2, 0, 3)
    tensors = [wide[-1 - at :][:1] for at in range(8)]
    for target, source in zip((*tensors[:3], tensors[4]), small):
        target.copy_(source)
    floats = torch.empty(2, 1, 2, padded(197), device=device)
    strides = (wide.stride()[:3],) * 8
    kernel = ShortAttentionBackward((1, 2, 197, 64), 197, strides, 0.2, torch.bfloat16)
    forward = ShortAttention(**vars(dataclasses.replace(kernel, strides=strides[:4])))
    launch.run(forward.launch(), *tensors[:4], floats[0])
    launch.run(kernel.launch(), *tensors, *floats)
    assert wide.numel() > 2**31 and tensors[3].equal(expected)
    assert all(got.equal(ours) for got, (ours, _) in zip(tensors[5:], gradients))
