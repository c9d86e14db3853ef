"""Blocks of vision models with memopt's own products, and with the libraries' and separate passes.

pytest bench/test_products.py -s
"""

import copy

import pytest
import torch
from torchvision.models.convnext import CNBlock
from torchvision.models.resnet import Bottleneck

import memopt
from memopt.plan.machine import Machine

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
BATCH = 128
BLOCKS = {
    "bottleneck": (lambda width: Bottleneck(width, width // 4), 256),
    "convnext": (lambda width: CNBlock(width, 1.0, 0.0), 96),
}


@pytest.mark.parametrize("stage", range(3))
@pytest.mark.parametrize("name", BLOCKS)
def test_two_blocks(name, stage, monkeypatch):
    build, width, side = BLOCKS[name][0], BLOCKS[name][1] << stage, 56 >> stage
    model = torch.nn.Sequential(build(width), build(width))
    model.to("cuda", torch.bfloat16, memory_format=torch.channels_last)
    x = torch.randn(BATCH, side, side, width, device="cuda").bfloat16().permute(0, 3, 1, 2)

    do_bench = pytest.importorskip("triton.testing").do_bench

    def timed():
        ours = memopt.optimize(copy.deepcopy(model), budget=1.0)
        return do_bench(lambda: ours(x).backward(x), return_mode="median"), ours(x).detach().float()

    fused, got = timed()
    monkeypatch.setattr(Machine, "fuses_products", False)
    apart, expected = timed()
    print(f"\n{name} of {width} channels: {fused / apart:.2f} of {apart:.2f} ms")
    assert (got - expected).norm() < 0.01 * expected.norm()
