"""A seeded slice of PyTorch's own operator samples, given NaN, infinities, zeros and ties."""

import itertools
import math
import random
from unittest import mock

import pytest
import torch
from compare import Lambda, assert_planned, observe

import memopt

OPERATORS = """
    abs add addcmul clamp cos div erf exp expm1 log log1p masked_fill maximum mean minimum mul neg
    pow reciprocal rsqrt rsub sigmoid sin softmax log_softmax sqrt sub sum tanh where cat
    nn.functional.avg_pool2d nn.functional.batch_norm nn.functional.conv2d nn.functional.elu
    nn.functional.cross_entropy nn.functional.gelu nn.functional.group_norm nn.functional.hardswish
    nn.functional.hardsigmoid nn.functional.hardtanh nn.functional.layer_norm nn.functional.mish
    nn.functional.leaky_relu nn.functional.max_pool2d nn.functional.relu nn.functional.rms_norm
    nn.functional.silu nn.functional.softplus nn.functional.threshold
""".split()  # noqa: SIM905
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, 1.0, -1.0, 3.0, -3.0, 6.0, 20.0, -20.0]


@pytest.fixture(scope="module")
def database():
    with mock.patch("torch.backends.disable_global_flags"):  # PyTorch's suite would freeze them
        from torch.testing._internal.common_methods_invocations import op_db
    return {info.name: info for info in reversed(op_db)}


@pytest.mark.parametrize("name", OPERATORS)
def test_special_values(database, device, monkeypatch, name):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    # On some processors oneDNN's GELU of infinity is NaN, where ATen's own is infinity.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", not name.endswith("gelu"))
    info, draw = database[name], random.Random(name)
    samples = itertools.islice(info.sample_inputs(device.type, torch.float32), 40)
    listed = [(s, s.input if isinstance(s.input, list | tuple) else [s.input]) for s in samples]
    sample, inputs = draw.choice([pair for pair in listed if pair[1][0].numel() > 12] or listed[:1])
    inputs = [x.contiguous() for x in inputs]
    flat = inputs[0].view(-1)
    for place, value in zip(draw.sample(range(len(flat)), len(flat)), SPECIAL):
        flat[place] = value

    def forward(*inputs):
        first = inputs[0] if torch.is_tensor(sample.input) else inputs
        return info.op(first, *sample.args, **sample.kwargs)

    ours = memopt.optimize(Lambda(forward), kernels="triton")
    got, expected = observe(ours, inputs), observe(Lambda(forward), inputs)
    if device.type == "cpu" and name.endswith((".elu", "hardswish", "hardtanh")):
        for each in (got, expected):  # there ATen's own vector and scalar code disagree
            each["gradient of input 0"].masked_fill_(inputs[0].isnan(), 0)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    assert_planned(ours)
