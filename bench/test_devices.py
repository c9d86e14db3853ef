"""`copy_` and `extract` against plain PyTorch, on a GPU.

Each case times memopt and its peer in alternation, from the call until the GPU is idle. The
medians, their ratio and the card are in each benchmark's `extra_info`, and `-s` prints them.
"""

import statistics
import time

import numpy as np
import pytest
import torch
from torch import nn

from memopt.devices import copy_, extract

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

U8, F16, BF16, F32 = torch.uint8, torch.float16, torch.bfloat16, torch.float32


def compare(benchmark, ours, peer, rounds):
    """Median seconds of each."""
    seconds = {ours: [], peer: []}

    def timed(function):
        start = time.perf_counter()
        function()
        torch.cuda.synchronize()
        seconds[function].append(time.perf_counter() - start)

    benchmark.pedantic(
        timed, setup=lambda: timed(peer) or ((ours,), {}), rounds=rounds, warmup_rounds=2
    )
    mine, theirs = (statistics.median(seconds[function][-rounds:]) for function in (ours, peer))
    benchmark.extra_info.update(
        memopt_us=mine * 1e6,
        peer_us=theirs * 1e6,
        speedup=theirs / mine,
        card=torch.cuda.get_device_name(),
        torch=torch.__version__,
        host_threads=torch.get_num_threads(),
    )
    figures = f"{mine * 1e6:7.0f} us, peer {theirs * 1e6:7.0f}: {theirs / mine:5.2f}x"
    print(f"\n{benchmark.name:52} {figures}", end="")
    return mine, theirs


def images(batch, dtype, where, layout="nchw"):
    """Random values, with the shape (batch, 3, 224, 224)."""
    shape = {"nchw": (3, 224, 224), "nhwc": (224, 224, 3), "cropped": (3, 256, 256)}
    shape |= {"transposed": (3, 224, 224), "stepped": (3, 224, 448)}
    tensor = (torch.rand(batch, *shape[layout], device="cuda") * 255).to(dtype)
    if where != "gpu":
        tensor = torch.empty_like(tensor, device="cpu", pin_memory=where == "pinned").copy_(tensor)
    if layout == "nhwc":
        return tensor.permute(0, 3, 1, 2)
    if layout == "cropped":
        return tensor[..., 5:229, 5:229]
    if layout == "stepped":
        return tensor[..., ::2]
    return tensor.mT if layout == "transposed" else tensor


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("source", ["pinned", "pageable"])
def test_normalise(benchmark, source, layout):
    """The peer converts and normalises on the host, in place where it can, and then copies."""
    src, dst = images(256, U8, source, layout), images(256, F32, "gpu")
    scale, shift = torch.rand(2, 3, 1, 1)
    compare(
        benchmark,
        lambda: copy_(dst, src, scale=scale.tolist(), shift=shift.tolist()),
        lambda: dst.copy_(src.float().mul_(scale).add_(shift)),
        rounds=5,
    )


def descriptor(name):
    if name == "two_layers":
        return nn.Sequential(
            nn.Conv2d(1, 32, 7, stride=2),
            nn.Tanh(),
            nn.MaxPool2d(2),
            nn.Conv2d(32, 64, 6),
            nn.Tanh(),
            nn.Flatten(),
            nn.Linear(64 * 9 * 9, 128),
        )
    layers = []
    for narrow, wide in [(1, 16), (16, 32), (32, 64)]:
        layers += [nn.Conv2d(narrow, wide, 3, 2, 1), nn.BatchNorm2d(wide), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 8 * 8, 128))


@pytest.mark.parametrize("kind", ["array", "list"])
@pytest.mark.parametrize("network", ["two_layers", "three_layers"])
def test_extract(benchmark, network, kind):
    model = descriptor(network).cuda().eval()
    patches = np.random.default_rng(0).random((32_768, 1, 64, 64), dtype=np.float32)
    data = patches if kind == "array" else list(patches)

    @torch.no_grad()
    def loop():
        batches = (np.asarray(data[i : i + 128]) for i in range(0, len(data), 128))
        return torch.cat([model(torch.from_numpy(x).cuda()).cpu() for x in batches])

    np.testing.assert_allclose(extract(model, data), loop(), atol=1e-5)
    compare(benchmark, lambda: extract(model, data), loop, rounds=3)


# The source's dtype and layout, and the destination's dtype.
CONVERSIONS = {
    "f32": (F32, "nchw", F32),
    "u8_to_f32": (U8, "nchw", F32),
    "f32_to_f16": (F32, "nchw", F16),
    "f32_to_u8": (F32, "nchw", U8),
    "i64_to_i32": (torch.int64, "nchw", torch.int32),
    "u8_nhwc_to_bf16": (U8, "nhwc", BF16),
    "f32_transposed": (F32, "transposed", F32),
    "u8_transposed": (U8, "transposed", U8),
    "f32_cropped": (F32, "cropped", F32),
    "u8_stepped": (U8, "stepped", U8),
}
ROUTES = [
    "gpu>gpu",
    "pinned>gpu",
    "pinned>gpu>async",
    "pageable>gpu",
    "pageable>gpu>async",
    "gpu>pinned",
    "gpu>pinned>async",
    "gpu>pageable",
]


@pytest.mark.parametrize("conversion", CONVERSIONS)
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("batch", [1, 8, 32, 128])
def test_copy(benchmark, route, conversion, batch):
    source, target, *asynchronous = route.split(">")
    non_blocking = bool(asynchronous)
    from_dtype, layout, to_dtype = CONVERSIONS[conversion]
    src, dst = images(batch, from_dtype, source, layout), images(batch, to_dtype, target)
    expected = dst.clone().copy_(src)
    assert torch.equal(copy_(dst, src), expected)
    mine, theirs = compare(
        benchmark,
        lambda: copy_(dst, src, non_blocking=non_blocking),
        lambda: dst.copy_(src, non_blocking=non_blocking),
        rounds=7 if batch == 128 and route != "gpu>gpu" else 11 if batch == 32 else 25,
    )
    benchmark.extra_info["within_5_percent_and_15_us"] = mine <= 1.05 * theirs + 15e-6
