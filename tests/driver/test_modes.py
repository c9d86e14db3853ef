"""Training flags, grad modes, autocast and threads."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from driver.twins import (
    IMAGES,
    MLP,
    ROWS,
    ConvNet,
    batch,
    loss_of,
    step,
)
from torch import nn
from torch.nn import functional as F

import memopt

pytestmark = pytest.mark.settings(sharing="module_type")


@pytest.mark.settings(dtype="float32", kernels="triton")
def test_train_eval_toggles(pair):
    class Functional(ConvNet):
        def forward(self, x):
            return super().forward(F.dropout(x, 0.3, self.training))

    twins = pair(Functional().eval(), IMAGES)

    def frozen_norm(model):
        model.train().block.norm1.eval()

    for switch in (nn.Module.train, nn.Module.eval, frozen_norm, nn.Module.train):
        twins.change(switch)
        twins.step(IMAGES)


def test_layers_frozen_and_unfrozen_later(pair):
    model = ConvNet()
    model.stem.requires_grad_(False)
    twins = pair(model, IMAGES)
    twins.step(IMAGES)
    assert twins.optimized.stem[0].weight.grad is None

    twins.change(lambda model: model.requires_grad_(True))
    twins.step(IMAGES)
    twins.change(lambda model: model.block.requires_grad_(False))
    twins.step(IMAGES)
    assert twins.optimized.stem[0].weight.grad.any()
    assert twins.optimized.block.conv1.weight.grad is None


def test_inference_mode_then_training(pair):
    twins = pair(ConvNet(), IMAGES)

    @torch.inference_mode()
    def validate(model):
        return [model.eval()(batch(model, IMAGES)) for _ in range(2)]

    for _ in range(2):
        twins.check(validate)
        twins.check(lambda model: step(model.train(), IMAGES))


def test_bf16_autocast_switched_on_and_off(pair, device):
    twins = pair(MLP(), ROWS, dtype=torch.float32)
    twins.step(ROWS)

    def mixed(model):
        model.zero_grad()
        with torch.autocast(device.type, torch.bfloat16):
            output = model(batch(model, ROWS))
        loss_of(output.float()).backward()
        return output

    assert twins.check(mixed, tolerance=3e-2).dtype == torch.bfloat16
    assert twins.step(ROWS).dtype == torch.float32


def test_full_precision_region_inside_autocast(pair, device):
    class PreciseHead(MLP):
        def forward(self, x):
            with torch.autocast(x.device.type, enabled=False):
                return super().forward(x.float())

    twins = pair(PreciseHead(), ROWS, dtype=torch.float32)

    def scenario(model):
        with torch.autocast(device.type, torch.bfloat16):
            output = model(batch(model, ROWS))
        loss_of(output).backward()
        return output

    assert twins.check(scenario).dtype == torch.float32


def test_concurrent_inference_from_threads(pair):
    twins = pair(ConvNet().eval(), IMAGES, kernels="auto")

    def scenario(model):
        queues = [[batch(model, (n, 3, 8, 8)) for _ in range(50)] for n in (4, 4, 4, 2)]
        start = threading.Barrier(len(queues), timeout=60)

        @torch.no_grad()
        def serve(queue):
            start.wait()
            return [model(x) for x in queue]

        with ThreadPoolExecutor(len(queues)) as pool:
            return list(pool.map(serve, queues))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        twins.check(scenario)
    finally:
        sys.setswitchinterval(interval)


def test_a_fused_transformer_layer_under_the_cpus_autocast_runs_eagerly():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = nn.Sequential(nn.Linear(8, 8), layer).eval(), torch.randn(2, 3, 8)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        expected = model(x)
        with pytest.warns(memopt.MemoptWarning, match="runs this eagerly"):
            assert memopt.optimize(model)(x).equal(expected)
