"""Files that memopt 0.1.0 wrote open whole, and give what they gave then. See write_files.py."""

import dataclasses
import gzip
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from compare import assert_planned
from released.write_files import FACTORY, FILES, ramp, write_photo

import memopt
from memopt.driver.install import installed
from memopt.resnet import Options, setup

EXPECTED = json.loads((FILES / "expected.json").read_text())
ON_THE_CPU = (*FACTORY, "--n-gpu", 0)


def unpacked(name):
    return gzip.decompress((FILES / f"{name}.pt.gz").read_bytes())


def load(name):
    return torch.load(io.BytesIO(unpacked(name)), weights_only=False)


def assert_gives_its_outputs(model, name):
    recorded = EXPECTED["outputs"][name]
    output = model(ramp(*recorded["shape"]))
    assert output.flatten()[:8].tolist() == pytest.approx(recorded["start"], rel=1e-4, abs=1e-6)
    return output


@pytest.mark.parametrize("name", ["optimized", "optimized_fx"])
def test_an_optimized_model_keeps_its_options_and_trains(name):
    model = load(name)
    assert isinstance(model, torch.fx.GraphModule) == (name == "optimized_fx")
    assert_gives_its_outputs(model, name).sum().backward()
    assert_planned(model)
    options = dataclasses.asdict(installed(model).manager.options)
    saved = {"budget": "1MiB", "sharing": "module_type", "inplace": False, "kernels": "torch"}
    assert options.items() >= saved.items()
    keys = " ".join(buffer.key for buffer in memopt.status(model).plans[0].buffers)
    assert ("first" in keys) == (name == "optimized")

    gradients = [weight.grad for weight in model.parameters()]
    memopt.restore(model).zero_grad()
    assert_gives_its_outputs(model, name).sum().backward()
    torch.testing.assert_close(gradients, [weight.grad for weight in model.parameters()])


def test_a_frozen_model_thaws():
    model = load("frozen")
    assert not assert_gives_its_outputs(model, "frozen").requires_grad
    assert_planned(model)
    assert all(weight.requires_grad for weight in memopt.restore(model).parameters())


def test_a_wrapper_keeps_its_placement():
    wrapper = load("wrapper")
    assert type(wrapper) is memopt.GPU
    assert wrapper.device == wrapper.outdevice == torch.device("cpu")
    assert_gives_its_outputs(wrapper, "wrapper")


@pytest.mark.parametrize("name", ["resnet", "preresnet", "bottleneck"])
def test_a_whole_resnet(name):
    assert_gives_its_outputs(load(name), name)


def test_options_and_a_criterion():
    saved = load("settings")
    same = Options(dataset="segmentation", depth=18, ignore_label=1, cudnn="fastest")
    assert saved["options"] == same
    assert saved["criterion"](ramp(1, 3, 2, 2), torch.ones(1, 2, 2).long()) == 0


def test_a_report_shows_and_is_saved_as_it_was():
    report = memopt.Report.load(FILES / "report.json")
    assert repr(report) == EXPECTED["report"] and "optimizer state" in str(report)
    for suffix in ("html", "dot", "json"):
        report.save(f"again.{suffix}")
    again, released = Path("again.json"), FILES / "report.json"
    assert json.loads(again.read_text()) == json.loads(released.read_text())


@pytest.fixture
def run(monkeypatch):
    """The released run's folder, beside a photo."""
    monkeypatch.syspath_prepend(FILES.parent)
    Path("run").mkdir()
    Path("run/latest.pt").write_bytes(unpacked("checkpoint"))
    shutil.copy(FILES / "log.jsonl", "run")
    write_photo("photo.png")
    return "run"


def test_a_checkpoint_classifies_extracts_and_tests(cli, run):
    assert cli.ok("classify", run, "photo.png", *ON_THE_CPU).out == EXPECTED["classify"]
    assert cli.ok("train", "--resume", run, "--test-only", *ON_THE_CPU).out == EXPECTED["test"]
    cli.ok("extract", run, "photo.png", *ON_THE_CPU)
    with np.load("features.npz") as ours, np.load(FILES / "features.npz") as released:
        assert set(ours) >= set(released) and ours["paths"] == released["paths"]
        assert ours["format_version"] == released["format_version"]
        np.testing.assert_allclose(ours["features"], released["features"], atol=1e-5)


def test_a_run_resumes_and_keeps_its_log(cli, run):
    cli.ok("train", "--resume", run, "--n-epochs", 2, *ON_THE_CPU)
    first, second = cli.log(run)
    assert first == json.loads((FILES / "log.jsonl").read_text())
    assert second.keys() == first.keys() and second["train_loss"] < first["train_loss"]
    ours, released = torch.load("run/latest.pt", weights_only=True), load("checkpoint")
    assert ours.keys() == released.keys() and ours["options"].keys() >= released["options"].keys()
    for name in ("architecture", "preprocess", "schedule", "classes"):
        assert ours[name] == released[name]


@pytest.mark.parametrize("name", ["0.weight", "1.running_var"])
def test_a_checkpoint_with_nan_opens_but_gives_no_answer(cli, run, name):
    saved = load("checkpoint")
    saved["state_dict"][name].fill_(torch.nan)
    torch.save(saved, "run/latest.pt")
    with pytest.warns(memopt.MemoptWarning, match=f"NaN or infinity in {name}"):
        model, _ = setup(Options(resume=run, net_type=FACTORY[1], n_gpu=0))
    torch.testing.assert_close(model.state_dict(), saved["state_dict"], equal_nan=True)
    for command in ("classify", "extract"):
        assert "NaN or infinity" in cli.error(command, run, "photo.png", *ON_THE_CPU)
