"""The estimate of eager's peak counts what eager holds, also where the traced graph does not."""

import pytest
import torch
from compare import Lambda
from memory import step_bytes
from torch import nn
from torch.nn import functional as F

import memopt


def with_dropout(layer, x):
    for _ in range(3):
        x = F.dropout(layer(x), 0.1)
    return x.sum()


def with_a_square_mask(layer, x):
    steps = torch.arange(x.shape[2])
    mask = (steps <= steps[:, None]) & (steps < 200)
    for _ in range(10):
        keys = layer(x.mean(1, True))[:, :, None].expand(-1, -1, 4, -1, -1).reshape(x.shape)
        x = F.scaled_dot_product_attention(x, keys, keys, mask)
    return x.sum()


def with_one_head_of_keys(layer, x):
    """Eager has no fused kernel for that, and saves all the scores."""
    steps = torch.arange(x.shape[2])
    for _ in range(10):
        keys = layer(x.mean(1, True))
        x = F.scaled_dot_product_attention(x, keys, keys, (steps - steps[:, None]).abs() < 9)
    return x.sum()


@pytest.mark.parametrize("forward", [with_dropout, with_a_square_mask, with_one_head_of_keys])
def test_it_is_within_a_tenth_on_the_cpu(forward):
    model, x = Lambda(forward, nn.Linear(16, 16)), torch.randn(4, 4, 512, 16)
    real = step_bytes(model, x)
    (plan,) = memopt.status(memopt.optimize(model, example_inputs=x)).plans
    assert plan.eager_peak_bytes == pytest.approx(real, rel=0.1)


def test_a_module_with_buffers_lets_go_of_its_arguments_when_it_returns():
    class Joined(nn.BatchNorm1d):
        def forward(self, a, b):
            return super().forward(a + b)

    def forward(*norms_and_x):
        *norms, x = norms_and_x
        for norm in norms:
            x = norm(x * 2, x * 3)
        return x.sum()

    model, x = Lambda(forward, *(Joined(64) for _ in range(12))), torch.randn(4096, 64)
    real = step_bytes(model, x)
    (plan,) = memopt.status(memopt.optimize(model, example_inputs=x)).plans
    assert 0.8 * real < plan.eager_peak_bytes <= 1.01 * real


@pytest.mark.parametrize(
    ("mode", "caches", "converts"),
    [
        (torch.no_grad, True, False),
        (torch.no_grad, False, False),
        (torch.no_grad, True, True),
        (torch.inference_mode, True, False),
    ],
)
def test_it_has_the_casts_that_autocast_keeps_and_no_others(mode, caches, converts):
    def forward(*layers_and_x):
        *layers, x = layers_and_x
        for layer in layers:
            x = F.embedding_bag(rows, layer.weight.half()) if converts else layer(x)
            yield x

    rows = torch.zeros(2, 2, dtype=torch.long)
    layers = (nn.Linear(512, 512, bias=False) for _ in range(16))
    model, x = Lambda(lambda *args: sum(forward(*args)), *layers), torch.randn(2, 512)
    with mode(), torch.autocast("cpu", cache_enabled=caches):
        (plan,) = memopt.status(memopt.optimize(model, example_inputs=x)).plans
    kept = caches and not converts and mode is torch.no_grad
    assert plan.eager_peak_bytes == pytest.approx((16 if kept else 1) * 512 * 512 * 2, rel=0.1)
