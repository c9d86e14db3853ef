"""Rules with symbolic sizes: planned at some sizes, and compared with eager at others."""

import copy

import pytest
import torch
from compare import Lambda, assert_planned, observe
from planning import runners
from torch import nn
from torch.nn import functional as F

import memopt

IMAGES = [(4, 8, 13, 16), (3, 8, 12, 15), (2, 8, 9, 14), (2, 8, 12, 9)]
TOKENS = [(4, 15, 16), (3, 14, 16), (2, 8, 16), (2, 13, 16)]


def attention(x):
    heads = x.unflatten(2, (2, 8)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads * 2, heads, is_causal=True)


def classified(head, x):
    labels = (x[:, 1:, 0] > 0).long() * 4000 - 100 * (x[:, 1:, 0] <= 0)
    return F.cross_entropy(head(x)[:, :-1].flatten(0, 1), labels.flatten())


def pyramid(x):
    small = F.max_pool2d(x, 3, 2, 1)
    smooth = F.interpolate(small, scale_factor=2, mode="bilinear")
    return x + F.interpolate(small, x.shape[2:]), smooth


CASES = {
    "stem": (IMAGES, Lambda(lambda conv, x: conv(x[:, :3]), nn.Conv2d(3, 16, 7, 2, 3))),
    "pointwise": (IMAGES, nn.Sequential(nn.Conv2d(8, 16, 1), nn.ReLU(), nn.Conv2d(16, 8, 1, 2))),
    "transposed": (IMAGES, nn.ConvTranspose2d(8, 8, 3, 2, groups=2)),
    "batch norm": (IMAGES, nn.Sequential(nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))),
    "group norm": (IMAGES, nn.Sequential(nn.GroupNorm(2, 8), nn.InstanceNorm2d(8, affine=True))),
    "ceiling": (IMAGES, nn.Sequential(nn.MaxPool2d(3, 2, ceil_mode=True), nn.AvgPool2d(2))),
    "adaptive": (IMAGES, Lambda(lambda x: tuple(F.adaptive_avg_pool2d(x, n) for n in (1, 3)))),
    "pyramid": (IMAGES, Lambda(pyramid)),
    "concatenation": (
        IMAGES,
        Lambda(lambda x: tuple(torch.cat([x, x.sin()], n) for n in (0, 1, 3))),
    ),
    "padding": (IMAGES, Lambda(lambda x: F.pad(x, (1, -x.shape[3] % 4, 0, 2)).roll(2, 2) * 2)),
    "dropout": (TOKENS, nn.Sequential(nn.LayerNorm(16), nn.Dropout(), nn.Linear(16, 16))),
    "softmax": (TOKENS, Lambda(lambda x: (x @ x.mT / x.shape[1] ** 0.5).softmax(-1))),
    "moments": (TOKENS, Lambda(lambda x: (x.var(1), x.mean((0, 1)), x.sum() / x.numel()))),
    "slices": (TOKENS, Lambda(lambda x: (x[:, 1:] * x[:, :-1], x[:, ::2] + 1, x[:, -1].cos()))),
    "halves": (TOKENS, Lambda(lambda x: tuple(part.exp() for part in x.chunk(2, 1)))),
    "capped": (TOKENS, Lambda(lambda x: x[:, :12].tanh() * min(x.shape[1], 10))),
    "windows": (
        TOKENS,
        Lambda(lambda x: (x.unfold(1, 3, 2) * 2, (x @ x.mT).diagonal(1, 1, 2) + 1)),
    ),
    "positions": (TOKENS, Lambda(lambda x: x * torch.arange(x.shape[1]).to(x)[:, None])),
    "rotary": (TOKENS, Lambda(lambda x: x + torch.cat([-x[..., 8:], x[..., :8]], -1) * x[0])),
    "picked rows": (TOKENS, Lambda(lambda x: x.repeat(1, 1, 2)[0][x[:, 0, 0].argsort() % 2].sin())),
    "attention": (TOKENS, Lambda(attention)),
    "cross-entropy": (TOKENS, Lambda(classified, nn.Linear(16, 4099))),
}


@pytest.mark.parametrize("case", CASES)
def test_other_sizes_than_the_planned_ones(device, kernels, case):
    shapes, model = CASES[case]
    eager = copy.deepcopy(model).to(device)
    ours = memopt.optimize(copy.deepcopy(eager), kernels=kernels, budget="min")
    for shape in shapes:
        x = torch.randn(shape, device=device)
        torch.testing.assert_close(observe(ours, [x]), observe(eager, [x]), rtol=1e-3, atol=1e-3)
    assert_planned(ours)
    open_plans = 2 if case == "capped" else 1  # one on each side of the cap
    assert [each.program.symbolic for each in runners(ours)] == [False] + [True] * open_plans
