"""Each kernel against the ATen operators that it replaces, and against the card's copy bandwidth.

pytest bench/test_kernels.py -s
"""

import collections
import math
import time

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import memopt
from memopt.ir import Form
from memopt.kernels import launch
from memopt.runtime.fingerprints import Fingerprinter, Pending

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
LARGE = 64 << 20
Seconds = collections.namedtuple("Seconds", "card host")


class Case(nn.Module):
    def __init__(self, function, module=None):
        super().__init__()
        self.function, self.module = function, module

    def forward(self, *inputs):
        return self.function(self.module, *inputs)


def random(*shape):
    layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    values = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
    return values.contiguous(memory_format=layout).requires_grad_()


MAPS, TOKENS = (128, 256, 56, 56), (131072, 1024)
CASES = {
    "batch_norm_add_relu": lambda: (
        Case(lambda f, x, y: (f(x) + y).relu(), nn.BatchNorm2d(256)),
        [MAPS] * 2,
    ),
    "batch_norm_silu": lambda: (Case(lambda f, x: F.silu(f(x)), nn.BatchNorm2d(256)), [MAPS]),
    "group_norm_silu": lambda: (
        Case(lambda f, x: F.silu(f(x)), nn.GroupNorm(32, 256).bfloat16()),
        [MAPS],
    ),
    "add_layer_norm": lambda: (
        Case(lambda f, x, y: f(x + y), nn.LayerNorm(1024).bfloat16()),
        [TOKENS] * 2,
    ),
    "add_rms_norm": lambda: (
        Case(lambda f, x, y: f(x + y), nn.RMSNorm(1024).bfloat16()),
        [TOKENS] * 2,
    ),
    "gelu": lambda: (Case(lambda _, x: F.gelu(x)), [TOKENS]),
    "swiglu": lambda: (Case(lambda _, x, y: F.silu(x) * y), [TOKENS] * 2),
    "max_pool": lambda: (Case(lambda _, x: F.max_pool2d(x, 3, 2, 1)), [MAPS]),
    "cat": lambda: (Case(lambda _, *parts: torch.cat(parts, 1)), [(128, 32, 56, 56)] * 8),
    "log_softmax": lambda: (Case(lambda _, x: x.log_softmax(1)), [(4096, 32768)]),
}


def seconds(function, repeats=10):
    """Of a call: the card's time, and the host's. The card is held back until all is queued."""
    function()
    start, end = torch.cuda.Event(True), torch.cuda.Event(True)
    for cycles in (20_000_000, 100_000_000, 500_000_000):
        torch.cuda._sleep(cycles)
        start.record()
        began = time.perf_counter()
        for _ in range(repeats):
            function()
        end.record()
        issuing, ahead = time.perf_counter() - began, not start.query()
        end.synchronize()
        if ahead:
            return Seconds(start.elapsed_time(end) / repeats / 1000, issuing / repeats)
    pytest.fail("the host never got ahead of the card")


@pytest.fixture(scope="module")
def copy_bandwidth():
    source, target = (torch.randn(1 << 27, device="cuda") for _ in range(2))
    return 2 * source.nbytes / seconds(lambda: target.copy_(source)).card


def shares_of_bandwidth(model, copy_bandwidth):
    for step in memopt.status(model).plans[0].schedule.instructions:
        op = step.op
        if op.form not in (Form.LOOP, Form.KERNEL):
            continue
        kernel, views = op.kind.run(op)
        points = math.prod(op.nest.shape) if op.form is Form.LOOP else math.inf  # of a slice, say
        moved = sum(min(view.storage.nbytes, points * view.dtype.itemsize) for view in set(views))
        if moved >= LARGE:
            memory = {
                view.storage: torch.rand(
                    view.storage.nbytes // view.dtype.itemsize, device="cuda"
                ).to(view.dtype)
                for view in views
            }
            tensors, ready = (
                [memory[view.storage][view.offset :] for view in views],
                kernel.launch(),
            )
            taken = seconds(lambda: launch.run(ready, *tensors)).card  # noqa: B023
            yield op.name, round(moved / taken / copy_bandwidth, 2)


@pytest.mark.parametrize("name", CASES)
def test_forward_and_backward(benchmark, copy_bandwidth, monkeypatch, name):
    # The host would wait for them, and so could not queue the work ahead.
    monkeypatch.setattr(Fingerprinter, "__call__", lambda *_: Pending([]))
    model, shapes = CASES[name]()
    model, inputs = model.cuda(), [random(*shape) for shape in shapes]
    seed = torch.randn_like(model(*inputs))

    def step():
        torch.autograd.grad(model(*inputs), [*inputs, *model.parameters()], seed)

    aten = seconds(step)
    memopt.optimize(model, example_inputs=inputs)
    ours = seconds(step)
    benchmark.extra_info.update(
        card=torch.cuda.get_device_name(),
        time_over_aten=round(ours.card / aten.card, 2),
        host_ms={"memopt": round(ours.host * 1e3, 2), "aten": round(aten.host * 1e3, 2)},
        share_of_copy_bandwidth=list(shares_of_bandwidth(model, copy_bandwidth)),
    )
    assert not memopt.status(model).eager_calls
    print(f"\n{name}: {benchmark.extra_info}")
    benchmark.pedantic(lambda: (step(), torch.cuda.synchronize()), rounds=5)
