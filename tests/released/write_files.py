"""Writes files/ with memopt 0.1.0, and records in expected.json what that release made of them.

Run it with torch 2.11, the oldest supported, and a checkout of commit aa8c49f611 on PYTHONPATH.
"""

import contextlib
import gzip
import io
import json
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import torch
from PIL import Image
from torch import fx, nn

import memopt
from memopt.cli import main

FILES = Path(__file__).with_name("files")
FACTORY = ("--net-type", "released_net:tiny")


def ramp(*shape):
    """Inputs that need no random numbers."""
    return torch.arange(torch.Size(shape).numel()).view(shape).mul(0.7).sin()


def write_photo(path):
    Image.linear_gradient("L").resize((8, 8)).save(path)


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))


def overlapping(model):
    """Make every weight a view of one short storage, which is all that torch.save writes."""
    shared = ramp(1024) / 8
    for weight in model.parameters():
        weight.data = shared.as_strided(weight.shape, [1] * weight.dim())
    return model.eval()


def whole_models():
    """By name: a module, and the shape of an input."""
    build, images = memopt.resnet.build, (1, 3, 8, 8)
    options = {"budget": "1MiB", "sharing": "module_type", "inplace": False, "kernels": "torch"}
    keyed = mlp()
    memopt.share_key(keyed[0], "first")
    return {
        "optimized": (memopt.optimize(keyed, **options), (3, 4)),
        "optimized_fx": (memopt.optimize(fx.symbolic_trace(mlp()), **options), (3, 4)),
        "frozen": (memopt.optimize(mlp().eval(), remove_grads=True), (3, 4)),
        "wrapper": (memopt.GPU(mlp(), "cpu", "cpu"), (3, 4)),
        "resnet": (overlapping(build("resnet", "cifar10", 8, n_classes=3)), images),
        "preresnet": (overlapping(build("preresnet", "cifar10", 8, n_classes=3)), images),
        "bottleneck": (overlapping(build("resnet", "imagenet", 50).layer1[0]), (1, 64, 1, 1)),
    }


def save(value, name):
    torch.save(value, buffer := io.BytesIO())
    (FILES / f"{name}.pt.gz").write_bytes(gzip.compress(buffer.getvalue(), mtime=0))


def command(*words):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(words) == 0
    return printed.getvalue()


def write_run():
    """One epoch on the digits, by a clock that ticks once for each reading."""
    with (
        mock.patch("time.perf_counter", side_effect=range(10**6)),
        mock.patch("memopt.resnet.training.trainer.peak_memory", return_value=1 << 20),
    ):
        command("train", *FACTORY, "--n-epochs", "1", "--batch-size", "512")
    checkpoint = Path("checkpoints/latest.pt").read_bytes()
    (FILES / "checkpoint.pt.gz").write_bytes(gzip.compress(checkpoint, mtime=0))
    shutil.copy("checkpoints/log.jsonl", FILES)
    write_photo("photo.png")
    command("extract", "checkpoints", "photo.png", *FACTORY)
    shutil.copy("features.npz", FILES)
    return {
        "classify": command("classify", "checkpoints", "photo.png", *FACTORY),
        "test": command("train", "--resume", "checkpoints", "--test-only", *FACTORY),
    }


def write_report():
    report = memopt.profile(mlp(), (64, 4), optimizer=torch.optim.Adam, measure=False)
    report.save(FILES / "report.json")
    return repr(report)


def write_all():
    torch.manual_seed(0)
    outputs = {}
    for name, (model, shape) in whole_models().items():
        save(model, name)
        outputs[name] = {"shape": shape, "start": model(ramp(*shape)).flatten()[:8].tolist()}
    options = memopt.resnet.Options(dataset="segmentation", depth=18, ignore_label=1)
    save({"options": options, "criterion": memopt.resnet.setup(options)[1]}, "settings")
    expected = {"outputs": outputs, "report": write_report(), **write_run()}
    (FILES / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_all()
