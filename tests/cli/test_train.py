import argparse
import dataclasses
import os

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from memopt.cli import train
from memopt.resnet import Options, build
from memopt.resnet.api import saves_memory


def parse(line):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    train.configure(parser)
    return train.resolve(parser.parse_args(line.split()))[0]


def load(path="checkpoints/latest.pt"):
    return torch.load(path, weights_only=True)


def test_old_and_new_spellings_agree():
    old = parse(
        "-data d -dataset cifar10 -manualSeed 3 -nGPU 4 -cudnn default -precision bf16 -nThreads 8 "
        "-nEpochs 5 -epochNumber 2 -batchSize 256 -testOnly false -tenCrop true -save s "
        "-resume none -LR 0.5 -momentum 0.8 -weightDecay 0.01 -netType preresnet -depth 56 "
        "-shortcutType C -retrain none -optimState o -shareGradInput true -optnet false "
        "-resetClassifier true -nClasses 80"
    )
    new = parse(
        "--data d --dataset cifar10 --manual-seed 3 --n-gpu 4 --cudnn default --precision bf16 "
        "--n-threads 8 --n-epochs 5 --epoch-number 2 --batch-size 256 --ten-crop --save s "
        "--lr 0.5 --momentum 0.8 --weight-decay 0.01 --net-type preresnet --depth 56 "
        "--shortcut-type C --optim-state o --share-grad-input --optnet=false "
        "--reset-classifier --n-classes 80"
    )
    assert old == new
    assert (old.batch_size, old.lr, old.share_grad_input, old.optnet) == (256, 0.5, True, False)
    assert parse("-data d -nEpochs 0 -nClasses 0 -nGPU 0") == Options(data="d", n_gpu=0)


def test_help_lists_every_option_and_no_old_spelling(cli):
    text = " ".join(cli.ok("train", "--help").out.split())
    for setting in dataclasses.fields(Options):
        assert f"--{setting.name.replace('_', '-')} " in text
    assert "Nesterov momentum (default: 0.9)" in text and "-nGPU" not in text
    assert max(map(text.index, ("--budget", "--no-plan", "--precision"))) < text.index("--optnet")


@pytest.mark.parametrize(
    ("line", "plans"),
    [
        ("", True),
        ("-shareGradInput false", True),
        ("--n-gpu 0 --plan", True),
        ("--n-gpu 0", False),
        ("--no-plan", False),
        ("-optnet false", False),
    ],
)
def test_on_a_gpu_it_plans_unless_told_not_to(monkeypatch, line, plans):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert saves_memory(parse(line)) == plans


def test_a_resumed_run_does_not_start_to_plan(cli, quick, monkeypatch):
    cli.ok("train", *quick, "--n-gpu", 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert not saves_memory(parse("--resume checkpoints"))
    assert saves_memory(parse("--resume checkpoints --plan"))


@pytest.mark.parametrize(
    ("text", "value"), [("0.25", 0.25), ("1", 1.0), ("4096", 4096), ("6GiB", "6GiB")]
)
def test_a_budget_keeps_its_type(text, value):
    budget = parse(f"--budget {text}").budget
    assert (budget, type(budget)) == (value, type(value))


def test_with_no_data_it_learns_the_digits(cli):
    result = cli.ok("train", "--depth", 8, "--epoch-number", 8, "--n-epochs", 11)
    assert "10 classes, 1437 training and 360 validation images" in result.out
    log = cli.log()
    assert [entry["epoch"] for entry in log] == [8, 9, 10, 11]
    assert [entry["lr"] for entry in log] == pytest.approx([0.1, 0.1, 0.1, 0.01])
    assert log[-1]["val_top1"] > 90
    assert log[-1]["images_per_second"] > 0 and log[-1]["peak_memory_bytes"] > 0
    (group,) = load()["optimizer"]["param_groups"]
    assert (group["nesterov"], group["momentum"], group["weight_decay"]) == (True, 0.9, 1e-4)

    tested = cli.ok("train", "--resume", "checkpoints", "--test-only").out
    assert f"top-1 {log[-1]['val_top1']:.2f}%" in tested
    cropped = cli.ok("train", "--resume", "checkpoints", "--test-only", "--ten-crop").out
    assert cropped != tested
    assert float(cropped.split("top-1 ")[1].split("%")[0]) > 90
    assert cli.log() == log


@pytest.mark.parametrize("precision", ["single", "double", "half", "bf16"])
def test_each_precision_learns(cli, quick, precision):
    cli.ok("train", *quick, "--precision", precision, "--n-epochs", 5, "--ten-crop")
    assert cli.log()[-1]["val_top1"] == 100
    saved = load()
    expected = torch.float64 if precision == "double" else torch.float32
    assert saved["state_dict"]["0.weight"].dtype == expected
    assert bool(saved["scaler"]) == (precision == "half")


def test_reduced_precision_and_the_seed_change_the_result(cli, quick):
    flags = {"a": [], "b": [], "bf16": ["--precision", "bf16"], "seed": ["--manual-seed", 1]}
    for name, extra in flags.items():
        cli.ok("train", *quick, *extra, "--save", name)
    a, b, bf16, seed = (cli.log(name)[-1]["train_loss"] for name in flags)
    assert a == b
    assert a != bf16 and a != seed


def test_optim_state_supplies_the_momentum(cli, quick):
    cli.ok("train", *quick, "--n-epochs", 2, "--save", "whole", "--net-type", "resnet.nets:linear")
    again = [*quick, "--net-type", "resnet.nets:linear", "--retrain", "whole/model_1.pt"]
    again += ["--epoch-number", 2]
    cli.ok("train", *again, "--optim-state", "whole/model_1.pt", "--save", "with")
    cli.ok("train", *again, "--save", "without")
    whole, kept, lost = (
        load(f"{name}/latest.pt")["state_dict"]["2.weight"] for name in ("whole", "with", "without")
    )
    assert torch.equal(whole, kept)
    assert not torch.equal(whole, lost)
    assert "2 parameters" in cli.error("train", *quick, "--optim-state", "whole/latest.pt")


def test_gen_and_backend_are_accepted_with_a_notice(cli, quick):
    result = cli.ok("train", *quick, "-gen", "gen", "-backend", "cudnn")
    assert "--gen has no effect" in result.err
    assert "--backend has no effect" in result.err


def test_a_terminal_gets_a_progress_bar(cli, quick, monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "120"}.items():
        monkeypatch.setenv(name, value)
    bar = cli.ok("train", *quick).err
    assert all(word in bar for word in ("Epoch 1", "loss", "top-1", "top-5", "img/s", "peak"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data nowhere", "The data folder nowhere does not exist"),
        ("--data photos/train", "has no train/ folder; it holds blue/, green/, red/"),
        ("--dataset digits", "leave --data out"),
        ("--net-type resnet --depth 20", "cannot have depth 20"),
        ("--retrain gone.pt", "gone.pt does not exist"),
        ("--optim-state gone.pt", "gone.pt: No such file"),
        ("--resume gone", "gone does not exist"),
        ("--resume photos", "photos holds no checkpoint"),
        ("--save photos/val/red/0.png", "is not a folder"),
        ("--net-type resnet.nets:softmax_last --reset-classifier", "(Softmax), is not a linear"),
        ("--net-type resnet.nets:two_outputs", "scores of shape (8, 3), not shape (8, 2)"),
        ("--net-type resnet.nets:not_a_module", "returned a str"),
        ("--net-type resnet.nets:absent", "Cannot find resnet.nets:absent"),
        ("--net-type no_such_package:net", "Cannot import no_such_package"),
        ("--net-type resnet.nets:broken", "Cannot make resnet.nets:broken: KeyError"),
        ("--net-type resnet.nets:greyscale", "fails on a batch of shape (8, 3, 16, 16)"),
        ("--net-type resnet.nets:greyscale --optnet", "fails on a batch of shape (8, 3, 16, 16)"),
        ("--net-type resnet --depth 18 --batch-size 1", "more than 1 value per channel"),
        ("--net-type resnet.nets:frozen", "nothing can train"),
        ("--image-size 30000", "the limit is 8192"),
        (f"--n-classes {10**14} --reset-classifier --net-type resnet.nets:two_outputs", "allocate"),
        ("--net-type nets/mine.py:net", "not of the form package.module:function"),
        ("--n-classes 2", "the data has 3 classes"),
        ("--n-gpu 64", "--n-gpu is 64, but this machine has"),
        ("--epoch-number 3", "past the last epoch, 2"),
        ("--lr 1e30", "diverged in epoch 1"),
        ("--net-type resnet.nets:bad_statistic", "0.running_var is not finite"),
        ("--net-type resnet.nets:bad_when_testing", "the validation loss is not finite"),
        ("--batch-size many", "invalid int value: 'many'"),
        ("-optnet yes", "expected true or false"),
        ("--batch 8", "unrecognized arguments: --batch 8. The flags are"),
    ],
)
def test_bad_input_gets_one_line(cli, quick, tmp_path, flags, message):
    assert message in cli.error("train", *quick, *flags.split())
    assert not list(tmp_path.glob("checkpoints/*.pt"))


def test_a_test_whose_loss_is_not_finite_prints_no_score(cli, quick):
    result = cli("train", *quick, "--net-type", "resnet.nets:bad_when_testing", "--test-only")
    assert (result.code, result.out) == (1, "")
    assert "The validation loss is nan" in result.err


def test_a_buffer_that_is_meant_to_be_infinite_trains_and_resumes(cli, quick):
    flags = ["train", *quick, "--net-type", "resnet.nets:with_infinite_mask"]
    cli.ok(*flags, "--n-epochs", 1)
    cli.ok(*flags, "--resume", "checkpoints")
    assert load()["epoch"] == 2


def test_several_gpus_relaunch_under_torchrun(cli, monkeypatch):
    launched = []

    def execv(program, argv):
        launched.extend(argv[1:])
        raise SystemExit(0)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(os, "execv", execv)
    cli.ok("train", "-nGPU", 4)
    expected = "-m torch.distributed.run --standalone --nproc-per-node=4 -m memopt train -nGPU 4"
    assert launched == expected.split()


def test_fine_tuning_asks_for_a_reset_when_the_classes_differ(cli, quick, photos):
    torch.save(build("resnet", "cifar10", 8).state_dict(), "ten.pt")
    assert "--reset-classifier" in cli.error("train", *quick[:-2], "--retrain", "ten.pt")
    cli.ok("train", *quick, "--save", "first")
    for split in ("train", "val"):
        (photos / split / "blue").rename(photos / split / "violet")
    assert "only one has 'blue'" in cli.error("train", *quick, "--retrain", "first")
    cli.ok("train", *quick, "--retrain", "first", "--reset-classifier")
    assert load()["classes"] == ["green", "red", "violet"]


@pytest.mark.pretrained
def test_a_pretrained_resnet_fine_tunes(cli, quick):
    path = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    flags = ["--retrain", path, "--reset-classifier", "--image-size", 64, "--lr", 0.02]
    cli.ok("train", *quick[:-2], *flags)
    first, last = cli.log()
    assert last["train_loss"] < first["train_loss"] < 1.2
    before, after = load_file(path), load()["state_dict"]
    assert after["fc.weight"].shape == (3, 512)
    stems = [state["conv1.weight"].flatten() for state in (before, after)]
    assert not torch.equal(*stems)
    assert torch.cosine_similarity(*stems, dim=0) > 0.9  # a fresh one would give about 0
