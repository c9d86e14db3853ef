"""Every Python example in the manual runs, and links lead somewhere."""

import pathlib
import queue
import re
import socket
import warnings

import numpy as np
import pytest
import torch
import torchvision
from compare import assert_planned
from torch import nn

import memopt

ROOT = pathlib.Path(__file__).parents[1]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture
def run(device, tmp_path, monkeypatch):
    """Runs examples in an empty folder, with this machine's device for each GPU that they name."""
    monkeypatch.chdir(tmp_path)

    def run(*sources, **given):
        names = {"memopt": memopt, "torch": torch, "nn": nn, "np": np} | given
        for source in sources:
            source = re.sub(r'"cuda(:\d)?"', f'"{device}"', source)
            exec(source.replace(".cuda()", f'.to("{device}")'), names)
        return names

    return run


def test_readme(run, device):
    model = memopt.resnet.build("resnet", "cifar10", 20).to(device)
    images = torch.randn(128, 3, 32, 32, device=device)
    labels = torch.zeros(128, device=device).long()
    run(*examples("README.md"), model=model, images=images, labels=labels, loss=nn.NLLLoss())
    assert_planned(model)


def test_interface(run):
    assert run(*examples("docs/interface.md"))["status"].planned_calls == 1


def test_language_models(run, device, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")
    ids = torch.randint(32, (2, 8), device=device)
    given = {"name": "model", "batch": {"input_ids": ids, "labels": ids}}
    assert_planned(
        run(*examples("docs/language-models.md"), transformers=transformers, **given)["model"]
    )


def test_eager(run):
    model = memopt.optimize(nn.Linear(2, 2))
    with warnings.catch_warnings():
        run(*examples("docs/eager.md"), model=model, warnings=warnings)
        with pytest.raises(memopt.MemoptWarning), torch.autograd.graph.save_on_cpu():
            model(torch.ones(1, 2))


def test_reports(run):
    names = run(*examples("docs/reports.md"))
    assert pathlib.Path("report.html").stat().st_size and names["batch"] > 1


def test_devices(run, device):
    copying, hosting, extracting, handing, external = examples("docs/devices.md")
    batch, mean, std = torch.full((2, 4, 4, 3), 255).byte(), torch.ones(3) / 2, torch.ones(3) / 4
    assert run(copying, batch=batch, mean=mean, std=std)["images"].eq(2).all()

    parts = {"embedding": nn.Embedding(5, 4), "body": nn.Linear(4, 4), "head": nn.Linear(4, 2)}
    assert run(hosting, **parts)["model"](torch.arange(5)).is_cpu

    np.save("patches.npy", np.ones((300, 4), "float32"))
    assert run(extracting, model=parts["body"])["descriptors"].shape == (300, 4)

    assert run(handing, batch=batch, queue=queue.Queue())["batch"].numel() == 96
    assert not batch.numel()

    arrays = pytest.importorskip("cupy") if device.type == "cuda" else np
    shapes = {"x": (3, 4), "weight": (2, 4), "bias": (2,), "y": (3, 2)}
    given = {
        prefix + name: arrays.ones(shape, "float32")
        for name, shape in shapes.items()
        for prefix in ("", "grad_")
    }
    names = run(external, cupy=arrays, stream=None, **given)
    assert (names["y"] == 5).all() and (names["grad_x"] == 2).all()


def test_resnet(run):
    setting_up, loading = examples("docs/resnet.md")
    weights = torchvision.models.resnet50(num_classes=3).state_dict()
    torch.save(weights, "resnet50.pth")
    assert run(setting_up)["model"].fc.out_features == 80

    pathlib.Path("run").mkdir()
    torch.save({"classes": ["a", "b", "c"], "state_dict": weights}, "run/model_best.pt")
    assert torch.equal(run(loading, torchvision=torchvision)["model"].fc.bias, weights["fc.bias"])


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])  # loopback
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore:A budget of")  # these models are too small to halve
@pytest.mark.parametrize("number", [0, 1], ids=["ddp", "fsdp"])
def test_distributed(run, device, one_rank, number):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    class Block(nn.Sequential):
        def forward(self, x):
            return x + self[0](x).tanh()

    model, mesh = nn.Sequential(), init_device_mesh(device.type, (1,))
    model.blocks = nn.Sequential(Block(nn.Linear(8, 8)), Block(nn.Linear(8, 8))).to(device)
    model = run(
        examples("docs/distributed.md")[number],
        model=model,
        DistributedDataParallel=nn.parallel.DistributedDataParallel,
        fully_shard=lambda module: fully_shard(module, mesh=mesh),
    )["model"]
    model(torch.randn(4, 8, device=device)).sum().backward()
    assert_planned(model)


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", (ROOT / page).read_text()):
        assert ((ROOT / page).parent / target).exists(), target
