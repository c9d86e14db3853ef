"""Offsets beyond 2^31 elements."""

import pytest
import torch
from compare import Lambda, assert_planned
from torch import nn
from torch.nn import functional as F

import memopt

pytestmark = pytest.mark.gpu
REPEATS = 2100  # of a sample of 2^20 elements


@pytest.fixture(autouse=True)
def enough_memory():
    if torch.cuda.is_available() and torch.cuda.mem_get_info()[0] < 40 << 30:
        pytest.skip("needs 40 GiB of free GPU memory")
    yield
    torch.cuda.empty_cache()


def test_every_kernel_family(device):
    """Copies of one sample must get what it gets alone, as the statistics are the same."""

    def function(norm, x):
        y = F.max_pool2d(torch.cat([norm(x).relu(), x[:, :8]], 1), 2).permute(0, 2, 3, 1)
        return F.layer_norm(y, y.shape[-1:]), x.permute(0, 2, 3, 1).reshape(-1, 16384).log_softmax(
            1
        )[:, 0]

    def last_sample(model, x):
        x.requires_grad_()
        normed, chances = model(x)
        (slope,) = torch.autograd.grad(normed, x, seed.expand_as(normed))
        return normed[-1].clone(), chances[-64:].clone(), slope[-1].clone()

    sample = torch.randn(1, 128, 128, 64, device=device, dtype=torch.bfloat16)
    seed = torch.randn(64, 64, 72, device=device, dtype=torch.bfloat16)
    model = memopt.optimize(Lambda(function, nn.BatchNorm2d(64).to(device)))
    expected = last_sample(model, sample.repeat(2, 1, 1, 1).permute(0, 3, 1, 2))
    got = last_sample(model, sample.repeat(REPEATS, 1, 1, 1).permute(0, 3, 1, 2))
    for ours, theirs in zip(got, expected):
        assert (ours.float() - theirs.float()).norm() < 0.02 * theirs.float().norm()
    assert_planned(model)


def test_max_pool_channels_first(device):
    sample = torch.randn(1, 64, 128, 128, device=device, dtype=torch.bfloat16, requires_grad=True)
    expected = F.max_pool2d(sample, 3, 2, 1)
    (expected_slope,) = torch.autograd.grad(expected, sample, torch.ones_like(expected))
    x = sample.detach().repeat(REPEATS, 1, 1, 1).requires_grad_()
    got = (model := memopt.optimize(nn.MaxPool2d(3, 2, 1)))(x)
    (slope,) = torch.autograd.grad(got, x, torch.ones_like(got))
    assert got[-1:].equal(expected) and slope[-1:].equal(expected_slope)
    assert_planned(model)
