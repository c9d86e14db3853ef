"""NaN, signed zeros, and numbers beside half precision, bit for bit."""

import copy
import math

import pytest
import torch
from compare import Lambda, assert_planned, observe
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import memopt

aten = torch.ops.aten

BESIDE_A_TENSOR = {
    "add": lambda x, s: x + s,
    "reflected add": lambda x, s: s + x,
    "sub": lambda x, s: x - s,
    "reflected sub": lambda x, s: s - x,
    "mul": lambda x, s: x * s,
    "mul by a tensor": lambda x, s: torch.mul(s, x),
    "div": lambda x, s: x / s,
    "div by a tensor": lambda x, s: torch.div(s, x),
    "less or equal": lambda x, s: x <= s,
    "equal": lambda x, s: x == s,
    "where": lambda x, s: torch.where(x > 0, x, s),
    "clamp": lambda x, s: x.clamp(-s, s),
}
NUMBERS_ONLY = {
    "threshold": lambda x, s: F.threshold(x, s, -5.0),
    "threshold's gradient": lambda x, s: aten.threshold_backward(x, x, s),
    "hardtanh's gradient": lambda x, s: aten.hardtanh_backward(x, x, -s, s),
    "leaky relu": lambda x, s: F.leaky_relu(x, s),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", [float, torch.tensor], ids=["number", "0-dim tensor"])
def test_a_scalar_beside_half_precision_is_rounded_as_in_eager(device, kernels, dtype, kind):
    """0.3 rounds up in both dtypes, and 0.7 rounds down in bfloat16."""
    functions = BESIDE_A_TENSOR | (NUMBERS_ONLY if kind is float else {})
    x = torch.cat([torch.randn(508), torch.tensor([0.3, -0.3, 0.7, -0.7])]).to(device, dtype)
    scalars = [
        value if kind is float else torch.tensor(value, device=device) for value in (0.3, 0.7)
    ]

    def forward(x, scalars):
        return {name: [f(x, s) for s in scalars] for name, f in functions.items()}

    ours = memopt.optimize(Lambda(forward), kernels=kernels)
    torch.testing.assert_close(ours(x, scalars), forward(x, scalars), rtol=0, atol=0)
    assert_planned(ours)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_constant_zero_keeps_its_sign(device, kernels, dtype):
    def forward(x):
        filled = x.masked_fill(x > 0, -0.0), torch.where(x > 0, -0.0, x), F.threshold(x, 0.0, -0.0)
        return *filled, x * -0.0, x * 0.0, torch.full_like(x, -0.0) * x, -(x * 0)

    x = torch.tensor([-1.0, 2.0, 0.0, -0.0], device=device, dtype=dtype)
    ours = memopt.optimize(Lambda(forward), kernels=kernels)
    assert torch.stack(ours(x)).signbit().equal(torch.stack(forward(x)).signbit())
    assert_planned(ours)


@pytest.mark.parametrize("keys", [6, 8])
def test_attention_tells_nan_from_a_masked_row(device, kernels, keys):
    q, k, v = (torch.randn(1, 1, keys, 8, device=device) for _ in range(3))
    mask = torch.zeros(keys, keys, device=device)
    q[0, 0, 1, 0], mask[2:4], mask[3, 0] = math.nan, -math.inf, math.nan
    eager = Lambda(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask))
    ours = memopt.optimize(Lambda(eager.function), kernels=kernels)
    with sdpa_kernel(SDPBackend.MATH):
        got, expected = (observe(model, [q, k, v]) for model in (ours, eager))
    torch.testing.assert_close(got, expected, equal_nan=True)
    assert got["output 0"][0, 0, :4, 0].isnan().tolist() == [False, True, False, True]
    assert_planned(ours)


@pytest.mark.parametrize("weight", [math.inf, -math.inf, math.nan])
def test_group_norm_with_a_weight_that_is_not_finite(device, kernels, weight):
    eager, x = torch.nn.GroupNorm(2, 6).to(device), torch.randn(3, 6, 5, device=device)
    eager.weight.data[1] = weight
    ours = memopt.optimize(copy.deepcopy(eager), kernels=kernels)
    torch.testing.assert_close(
        observe(ours, [x]), observe(eager, [x]), rtol=1e-4, atol=1e-4, equal_nan=True
    )
    assert_planned(ours)


def test_a_number_beyond_float32_is_infinite(device):
    x = torch.tensor([0.0, 1.0, -2.0], device=device)
    model = memopt.optimize(Lambda(lambda x: x * -1e39), kernels="torch")
    torch.testing.assert_close(model(x), x * -1e39, equal_nan=True)
    assert memopt.status(model).planned_calls


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_gelu_is_as_exact_as_float32_allows(device):
    x = torch.cat([torch.linspace(-12, 12, 20001), torch.tensor([-1e30, -40, 40, 1e30])]).to(device)
    got = memopt.optimize(torch.nn.GELU(), kernels="triton")(x)
    truth = torch.nn.functional.gelu(x.double())
    torch.testing.assert_close(got.double(), truth, rtol=3e-7, atol=1e-7)
