"""`memopt profile`."""

import dataclasses
import os
import re
import shlex
import sys

import pytest

import memopt
from memopt.cli import catalog, pretrained, profile


@pytest.fixture
def run(cli, tmp_path):
    (tmp_path / "profiled_nets.py").write_text(
        "from torch import nn\n"
        "def small(): return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())\n"
        "def pair(): return nn.Bilinear(4, 5, 6)\n"
        "def broken(): return {}['weights']\n"
    )
    yield lambda line: dataclasses.astuple(cli("profile", *shlex.split(line)))
    sys.modules.pop("profiled_nets", None)


def test_it_measures_prints_and_saves(run, tmp_path):
    status, out, err = run(
        "profiled_nets:small --input-size 8,3,16,16 --budget min --amp bf16 --channels-last "
        "--optimizer adamw --html page --json r.json --dot g.dot"
    )
    assert status == 0 and "Measuring memopt" in err
    report = memopt.Report.load(tmp_path / "r.json")
    assert out == f"{report}\n" and report.memopt.allocated_bytes > 0
    assert out.startswith("profiled_nets:small, training, 8x3x16x16 float32, bfloat16 autocast")
    assert report.resident["optimizer state"] == 2 * report.resident["parameters"]
    assert (tmp_path / "page").read_text().startswith("<!doctype html>")
    assert (tmp_path / "g.dot").read_text().startswith("digraph")


@pytest.mark.parametrize(
    ("line", "title"),
    [
        ("cifar-resnet8", "inference, 32x3x32x32"),
        ("profiled_nets:pair --input-size 2,4 --input-size 2x5", "2x4 float32, 2x5 float32"),
    ],
)
def test_it_predicts(run, line, title):
    status, out, _ = run(f"{line} --no-measure --inference")
    assert status == 0 and title in out and "measured" not in out


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("cifar-resnet8 --input-size '(8, 3, 32, 32)' --budget 8G", {"budget": "8G"}),
        ("cifar-resnet8 --input-size (8, 3, 32, 32) --budget 50%", {"budget": "50%"}),
        ("--input_size 8 3 32 32 CIFAR_ResNet-8 --offload 8G", {"offload": "8G"}),
        ("--input-size=8x3x32x32 --offload cifar-resnet8", {"offload": True}),
        ("--input-size [8,3,32,32] cifar-resnet8 --sharing Module-Type", {"offload": False}),
        ("cifar-resnet8 --input-size 16 --amp bfloat16 --optimizer AdamW --device CPU", None),
    ],
)
def test_spellings(run, monkeypatch, line, expected):
    def profiler(request, *_):
        requests.append(request)
        raise KeyboardInterrupt

    requests = []
    monkeypatch.setattr(profile, "Profiler", profiler)
    assert run(line)[0] == 130
    (request,) = requests
    assert request.input_size == [(8, 3, 32, 32) if expected else (32, 3, 16, 16)]
    assert request.options.items() >= (expected or {}).items()


def test_the_report_is_printed_even_if_it_cannot_be_saved(run, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    status, out, err = run("profiled_nets:small --input-size 8 --no-measure --inference --json r")
    assert status == 1 and "predicted peak" in out and "r: No space left" in err


@pytest.mark.parametrize(
    ("name", "kind", "side"),
    [
        ("preresnet18", "ResNet", 224),
        ("torchvision:lraspp_mobilenet_v3_large", "LRASPP", 224),
        ("timm:test_vit", "VisionTransformer", 160),
    ],
)
def test_models_by_name(name, kind, side):
    model, size = catalog.build(name)
    assert (type(model).__name__, size) == (kind, side)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("vgg16", "Unknown model 'vgg16'"),
        ("resnet51", "51"),
        ("torchvision:resnet05", "Did you mean"),
        ("torchvision:resnet18.best", "torchvision has no model"),
        ("timm:zzzz", "timm.list_models() lists all"),
        ("hf:./missing", "There is no folder ./missing. Give a name"),
        ("timm:resnet18.best", "timm cannot make 'resnet18.best'"),
        ("profiled_nets.py:small", "Leave .py out"),
        ("no_such_package:net", "No module named 'no_such_package'"),
        ("profiled_nets:missing", "no attribute 'missing'"),
        ("profiled_nets:broken", "KeyError: 'weights'"),
        ("os:getcwd", "returned a str"),
        ("profiled_nets:small --input-size 8,three", "positive sizes"),
        ("profiled_nets:small --input-size 8,4,16,16", "fails on 8x4x16x16"),
        ("profiled_nets:small --input-size 8,0,16,16", "positive sizes"),
        (f"profiled_nets:small --input-size {10**20},3,8,8", "--input-size is too large"),
        ("--input-size 8,3,16,16", "required: MODEL"),
        ("profiled_nets:small --offload lots", "offload must be"),
        ("profiled_nets:small --sharing all", "sharing must be one of"),
        ("profiled_nets:small --html r --json ./r", "one file"),
        ("profiled_nets:small --html \x1b[2J/r.html", r"no folder \x1b[2J"),
        ("profiled_nets:small --\x1b[2J", r"unrecognized arguments: --\x1b[2J"),
        ("profiled_nets:small --budget 1.5", "budget must be"),
        ("profiled_nets:small --budget lots", "budget must be"),
        ("profiled_nets:small --device tpu", "this machine has cpu"),
        ("profiled_nets:small --html nowhere/r.html", "there is no folder nowhere"),
    ],
)
def test_a_mistake_gets_one_line(run, line, message):
    status, out, err = run(line)
    assert status in (1, 2) and not out
    assert message in err and err[:-1].isprintable()


@pytest.fixture
def configs(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "vocab_size": 512}
    transformers.LlamaConfig(**sizes).save_pretrained(tmp_path / "llama")
    transformers.ViTConfig(**sizes, image_size=32).save_pretrained(tmp_path / "vit")
    bert = transformers.BertConfig(**sizes, architectures=["BertForSequenceClassification"])
    bert.save_pretrained(tmp_path / "bert")
    (tmp_path / "empty").mkdir()
    (tmp_path / "odd").mkdir()
    (tmp_path / "odd" / "config.json").write_text('{"model_type": "\\u001b[2J"}')


def test_it_says_whether_a_model_fits_from_its_config(run, configs, tmp_path):
    line = "hf:llama --input-size 4,64 --lora 8 --optimizer adamw --card 4090 --memory"
    status, out, err = run(f"{line} 20GiB --json r.json")
    assert status == 0 and "Planning" in err and "does not fit" not in out
    assert out.endswith('memopt.optimize(model, memory="20GiB", device="cuda")\n')
    job = memopt.Report.load(tmp_path / "r.json").job
    adapters = 8 * (4 * (64 + 64) + 3 * (64 + 128)) * 2
    assert (job.eager.gradients, job.memopt.optimizer_state) == (adapters, 2 * adapters)

    status, out, _ = run(f"{line} 1KiB")
    assert status == 0 and "memopt does not fit" in out and "would fit with --memory" in out


@pytest.mark.parametrize(
    ("name", "shape", "shapes"),
    [
        ("llama", None, {"input_ids": (4, 2048), "attention_mask": (4, 2048), "labels": (4, 2048)}),
        ("bert", (9,), {"input_ids": (1, 9), "attention_mask": (1, 9), "labels": (1,)}),
        ("vit", None, {"pixel_values": (32, 3, 32, 32), "labels": (32,)}),
    ],
)
def test_a_config_gives_a_model_without_weights_and_its_batch(
    configs, tmp_path, name, shape, shapes
):
    model = pretrained.build(str(tmp_path / name), None)
    assert all(each.is_meta and each.itemsize == 2 for each in model.parameters())
    assert {k: x.shape for k, x in pretrained.batch_for(model, shape, True).items()} == shapes


def test_it_finds_the_largest_batch(run):
    status, out, _ = run("profiled_nets:small --input-size 32 --memory 1GiB --largest batch")
    ours, eager = map(int, re.findall(r"is (\d+)", out))
    assert status == 0 and min(ours, eager) > 1000 and out.endswith("memopt.optimize(model)\n")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("hf:", "Give hf:NAME_OR_FOLDER"),
        ("hf:empty", "has no config.json"),
        ("hf:./no/such/folder", "or a folder with a config.json"),
        ("hf:odd", "that transformers knows"),
        ("hf:llama --input-size 8,3,32,32", "ROWS,LENGTH"),
        ("hf:llama --card B9000", "T4, L4"),
        ("hf:llama --lora 0", "positive count"),
        ("hf:llama --memory lots", "memory must be"),
        ("hf:llama --memory 8G --budget 0.5", "not both"),
        ("hf:llama --largest batch --html r", "no report to save"),
        ("profiled_nets:small --lora 4", "no linear layer"),
    ],
)
def test_a_mistake_about_a_job_gets_one_line(run, configs, line, message):
    status, out, err = run(line)
    assert status in (1, 2) and not out
    assert message in err and err[:-1].isprintable()
