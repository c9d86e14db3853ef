"""The user's mistakes get one line, and bugs their traceback."""

import re

import pytest
import torch

from memopt.errors import BudgetError

PLACES = {
    "memopt.resnet.training.run.make_optimizer": "train --depth 8",
    "memopt.cli.classifier.list_images": "classify model.pt .",
    "memopt.report.records.module_rows": "profile torch.nn:Tanh --no-measure",
    "memopt.report.workspaces.estimate": "profile torch.nn:Tanh --no-measure",
    "memopt.report.profiling.Planning": "profile torch.nn:Tanh --no-measure",
}


def failing(error):
    def fail(*args, **kwargs):
        raise error

    return fail


@pytest.mark.parametrize("kind", [ValueError, OSError, FileNotFoundError, ImportError])
@pytest.mark.parametrize("place", PLACES)
def test_a_bug_keeps_its_traceback(cli, monkeypatch, place, kind):
    monkeypatch.setattr(place, failing(bug := kind("a bug")))
    with pytest.raises(kind) as caught:
        cli(*PLACES[place].split())
    assert caught.value is bug


@pytest.mark.parametrize("place", ["api.optimize", "driver.manager.Manager.call"])
def test_a_bug_is_not_blamed_on_the_users_network(cli, quick, monkeypatch, place):
    monkeypatch.setattr(f"memopt.{place}", failing(bug := ValueError("a bug")))
    with pytest.raises(ValueError) as caught:
        cli("train", *quick, "--net-type", "resnet.nets:linear", "--optnet")
    assert caught.value is bug


@pytest.mark.parametrize(
    ("error", "line"),
    [
        (PermissionError(13, "Permission denied", "photos"), "photos: Permission denied."),
        (OSError(28, "No space left on device"), "No space left on device"),
        (MemoryError(), "MemoryError"),
        (BudgetError(1024, 2048, "a layer"), "A budget of 1.0 KiB is too small"),
    ],
)
def test_what_the_user_can_mend_gets_one_line(cli, monkeypatch, error, line):
    monkeypatch.setattr("memopt.cli.classifier.list_images", failing(error))
    assert line in cli.error("classify", "model.pt", ".")


def test_the_traceback_is_there_on_request(cli, monkeypatch):
    monkeypatch.setenv("MEMOPT_TRACEBACK", "1")
    with pytest.raises(FileNotFoundError):
        cli("train", "--data", "nowhere")


def test_the_smallest_budget_can_be_pasted_without_quotes(cli, quick):
    line = cli.error("train", *quick, "--budget", "1", "KiB")
    cli.ok("train", *quick, "--budget", *re.search(r"needs (.*?) \(", line)[1].split())


def test_an_unknown_flag_gets_those_that_exist(cli):
    line = cli.error("classify", "model.pt", ".", "--batchsize", 4)
    assert "Did you mean --batch-size?" in line and "--net-type" in line


@pytest.mark.parametrize(
    "words",
    [
        "train --n-epochs -1",
        "train --image-size 99999",
        "train --weight-decay -1",
        "train --net-type vgg",
        "train --optnet --share-grad-input",
        "train --dataset segmentation --ten-crop",
        "train --resume other.pt",
        "train --retrain other.pt",
        "classify other.pt photos",
        "extract other.pt photos",
        f"profile cifar-resnet8 --input-size {10**20},3,8,8",
    ],
)
def test_advice_names_only_flags_that_exist(cli, photos, words):
    torch.save(torch.nn.Linear(2, 2).state_dict(), "other.pt")
    line, usage = cli.error(*words.split()), cli.ok(words.split()[0], "--help").out
    flags = re.findall(r"--[a-z-]+", line)
    assert flags and all(flag in usage for flag in flags), line
    assert not re.search(r"[a-z]_[a-z]", line), line
