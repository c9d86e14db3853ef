"""`copy_` and `extract` against what a careful user would write in plain PyTorch.

Each case times memopt and its peers in alternation, from the call until the GPU is idle. The
medians, their ratios and the card are in each benchmark's `extra_info`, and `-s` prints them.

pytest -s bench/test_devices.py -k extract   # this part also runs without a GPU, at toy sizes
"""

import functools
import gc
import itertools
import statistics
import time
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import memopt
from memopt.devices import copy_, extract, readers
from memopt.report.meter import device_name

CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if CUDA else torch.device("cpu")
needs_gpu = pytest.mark.skipif(not CUDA, reason="needs a CUDA device")

U8, F16, BF16, F32 = torch.uint8, torch.float16, torch.bfloat16, torch.float32


def wait():
    if CUDA:
        torch.cuda.synchronize()


def compare(benchmark, ours, peers, rounds, warmup_rounds=2):
    """Median seconds of `ours`, under "memopt", and of each of the named `peers`."""
    contenders = {"memopt": ours} | peers
    seconds = {name: [] for name in contenders}

    def run(*names):
        for name in names:
            start = time.perf_counter()
            contenders[name]()
            wait()
            seconds[name].append(time.perf_counter() - start)

    benchmark.pedantic(
        lambda: run("memopt"), setup=lambda: run(*peers), rounds=rounds, warmup_rounds=warmup_rounds
    )
    medians = {name: statistics.median(times[-rounds:]) for name, times in seconds.items()}
    speedups = {name: medians[name] / medians["memopt"] for name in peers}
    benchmark.extra_info.update(
        microseconds={name: median * 1e6 for name, median in medians.items()},
        speedups=speedups,
        card=device_name(DEVICE),
        torch=torch.__version__,
        host_threads=torch.get_num_threads(),
    )
    print(f"\n{benchmark.name:52} {medians['memopt'] * 1e6:8.0f} us", end="")
    for name, speedup in speedups.items():
        print(f"\n{name:>52} {medians[name] * 1e6:8.0f} us: memopt is {speedup:5.2f}x", end="")
    return medians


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


@needs_gpu
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("source", ["pinned", "pageable"])
def test_normalise(benchmark, source, layout):
    """The peer uploads the bytes, and then converts and normalises them in one kernel."""
    src, dst = images(256, U8, source, layout), images(256, F32, "gpu")
    scale, shift = torch.rand(2, 3, 1, 1, device="cuda")
    numbers = {"scale": scale.tolist(), "shift": shift.tolist()}

    def ours():
        return copy_(dst, src, non_blocking=True, **numbers)

    def on_the_card():
        return torch.addcmul(shift, src.cuda(non_blocking=True), scale, out=dst)

    torch.testing.assert_close(ours().clone(), on_the_card())
    compare(benchmark, ours, {"upload, then addcmul": on_the_card}, rounds=11)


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


class Batches:
    """Whole batches for a DataLoader, which is much quicker than collating samples."""

    def __init__(self, data, size):
        self.data, self.size = data, size

    def __len__(self):
        return len(self.data) // self.size

    def __getitem__(self, index):
        return torch.from_numpy(np.asarray(self.data[index * self.size : (index + 1) * self.size]))


@torch.no_grad()
def through_a_loader(model, loader, scale):
    """As `extract`, with no wait between batches: the results land in pinned memory."""
    out = None
    for index, batch in enumerate(loader):
        batch = batch.to(DEVICE, non_blocking=True)
        result = model(batch if scale is None else batch * scale)
        if out is None:
            out = torch.empty(len(loader), *result.shape, pin_memory=CUDA)
        out[index].copy_(result, non_blocking=True)
    wait()
    return out.flatten(0, 1).numpy()


def extraction_job(kind, network):
    """A model, its data, the batch size and the scale."""
    if kind == "images":
        model = memopt.resnet.build("resnet", "imagenet", 18, n_classes=128)
        shape = (1024, 3, 224, 224) if CUDA else (8, 3, 32, 32)
        pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
        return model, pixels, 32 if CUDA else 4, 1 / 255
    patches = np.random.default_rng(0).random((16_384 if CUDA else 256, 1, 64, 64), np.float32)
    return descriptor(network), list(patches) if kind == "list" else patches, 128, None


@pytest.mark.parametrize(
    ("kind", "network"),
    [*itertools.product(("array", "list"), ("two_layers", "three_layers")), ("images", "resnet18")],
)
def test_extract(benchmark, kind, network):
    """`extract` with its helper threads, against itself without them and against DataLoader.

    The loaders' processes are started beforehand, which is not counted.
    """
    model, data, size, scale = extraction_job(kind, network)
    model = model.to(DEVICE).eval()

    def ours():
        return extract(model, data, size, scale=scale)

    def without_threads():
        with mock.patch.object(readers, "_HELPERS", 0):
            return ours()

    peers = {"extract without threads": without_threads}
    for workers in (0, 2, 4) if CUDA else (0, 1):
        processes = {"num_workers": workers, "persistent_workers": workers > 0}
        loader = DataLoader(Batches(data, size), None, pin_memory=CUDA, **processes)
        if workers:
            gc.collect()  # a forked worker would crash if it freed GPU memory
            iter(loader)
        name = f"DataLoader(pin_memory=True, num_workers={workers})"
        peers[name] = functools.partial(through_a_loader, model, loader, scale)

    expected = ours()
    errors = {name: np.abs(peer() - expected).max() for name, peer in peers.items()}
    compare(benchmark, ours, peers, rounds=5, warmup_rounds=0)
    assert max(errors.values()) <= 0.01 * np.abs(expected).max(), errors  # TF32's rounding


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


@needs_gpu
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
    peers = {"Tensor.copy_": lambda: dst.copy_(src, non_blocking=non_blocking)}
    # A blocking `Tensor.copy_` converts on the host, which nobody who has measured it would do.
    if source != "gpu":
        peers["upload, then convert"] = lambda: dst.copy_(src.cuda(non_blocking=True))
    elif target != "gpu":
        peers["convert, then download"] = lambda: dst.copy_(
            src.to(to_dtype, memory_format=torch.contiguous_format), non_blocking=True
        )
    medians = compare(
        benchmark,
        lambda: copy_(dst, src, non_blocking=non_blocking),
        peers,
        rounds=7 if batch == 128 and route != "gpu>gpu" else 11 if batch == 32 else 25,
    )
    mine, *theirs = medians.values()
    benchmark.extra_info["times_as_fast_as_the_best_peer"] = min(theirs) / mine
