"""The manual's Python examples run, its commands are valid, and its links lead somewhere."""

import pathlib
import queue
import re
import shlex
import socket
import warnings

import numpy as np
import pytest
import torch
import torchvision
from compare import assert_planned
from torch import nn

import memopt
from memopt import cli

ROOT = pathlib.Path(__file__).parents[1]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]


def examples(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(page):
    """The arguments of each `memopt` command on the page."""
    text = "".join(examples(page, "sh")).replace("\\\n", " ")
    lines = (shlex.split(line, comments=True) for line in text.splitlines())
    return [words[words.index("memopt") + 1 :] for words in lines if "memopt" in words]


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


def tiny_llama(vocabulary=32):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=vocabulary, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config)


def test_readme(run, device):
    resnet, llama = memopt.resnet.build("resnet", "cifar10", 20).to(device), tiny_llama()
    images = torch.randn(64, 3, 32, 32, device=device)
    labels, ids = torch.zeros(64, device=device).long(), torch.randint(32, (2, 8), device=device)
    given = {"images": images, "labels": labels, "batch": {"input_ids": ids, "labels": ids}}
    run(*examples("README.md"), resnet=resnet, llama=llama, loss=nn.NLLLoss(), **given)
    assert_planned(resnet)
    assert_planned(llama)
    memopt.restore(llama)


def test_tutorial(run, capsys):
    def wording(text):
        return {" ".join(re.sub(r"\b[\d.]+( [KMG]iB)?", "N", x).split()) for x in text.splitlines()}

    page = "docs/tutorial.md"
    assert cli.main(commands(page)[0]) == 0
    names = run(*examples(page))
    printed = capsys.readouterr().out
    assert wording("".join(examples(page, "text"))) <= wording(printed)
    eager, ours = (
        [float(each) for each in losses.split(",")]
        for losses in re.findall(r"^\[(.*)\]$", printed, re.MULTILINE)
    )
    assert ours == pytest.approx(eager, abs=0.01)
    assert_planned(names["model"])
    assert names["plan"].peak_bytes <= 0.4 * names["plan"].eager_peak_bytes


def test_interface(run):
    assert run(*examples("docs/interface.md"))["status"].planned_calls == 1


def test_language_models(run):
    pytest.importorskip("trl")
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "end": 1}, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="end", pad_token="end"
    )
    for each in (tokenizer, tiny_llama()):  # a folder of the hub's name is read in its place
        each.save_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = run(*examples("docs/language-models.md"))["model"]
    assert_planned(model)
    assert memopt.status(model).planned_calls == 3
    memopt.restore(model)


def test_whole_job(run, capsys):
    memopt.restore(run(*examples("docs/whole-job.md"), model=nn.Linear(2, 2))["model"])
    assert "within 8.00 GiB" in capsys.readouterr().out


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
def test_commands(page):
    for arguments in commands(page):
        assert cli._parse(arguments).run


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links(page):
    for target, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)", (ROOT / page).read_text()
    ):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
            assert anchor in anchors, f"{target}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in PAGES[1:] if f"]({page})" not in readme] == []
