"""The memory options: the network runs planned, and learns what it learns without them."""

import pytest
import torch

import memopt
from memopt.resnet import Options, build, setup

SMALL = {"dataset": "cifar10", "depth": 8, "precision": "double"}


def step(model, criterion, targets=(0, 1)):
    device = next(model.parameters()).device
    images = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    images = images.to(device, model.fc.weight.dtype)
    criterion(model(images), torch.as_tensor(targets, device=device)).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_planned(model):
    status = memopt.status(model)
    assert status.planned_calls > 0
    assert not status.eager_calls


def keys(model):
    return " ".join(buffer.key for plan in memopt.status(model).plans for buffer in plan.buffers)


@pytest.mark.parametrize(
    ("network", "memory"),
    [
        ({"shortcut_type": "A"}, {"optnet": True}),
        ({"shortcut_type": "C"}, {"budget": "min"}),
        ({"net_type": "preresnet", "shortcut_type": "B"}, {"share_grad_input": True}),
    ],
)
def test_gradients_equal_eagers(network, memory):
    gradients = []
    for options in (Options(**SMALL, **network), Options(**SMALL, **network, **memory)):
        torch.manual_seed(0)
        model, criterion = setup(options)
        gradients.append(step(model, criterion))
    assert_planned(model)
    torch.testing.assert_close(*gradients)
    if "share_grad_input" in memory:
        assert "preact" in keys(model)


def test_segmentation_runs_planned():
    torch.save(build("resnet", "cifar10", 8).state_dict(), "small.pt")
    common = {"dataset": "segmentation", "retrain": "small.pt", "precision": "double"}
    masks = torch.randint(10, (2, 16, 16))
    masks[:, 0] = 255
    expected = step(*setup(Options(**common)), masks)
    model, criterion = setup(Options(**common, optnet=True))
    torch.testing.assert_close(step(model, criterion, masks), expected)
    assert_planned(model)


def test_training_runs_planned_and_the_savings_survive_a_resume(cli, quick):
    torch.save(build("resnet", "cifar10", 8, n_classes=3).state_dict(), "small.pt")
    flags = ["train", *quick[:-2], "--retrain", "small.pt", "--precision", "double"]
    cli.ok(*flags, "--save", "eager")
    cli.ok(*flags, "-shareGradInput", "true", "--n-epochs", 1)
    cli.ok("train", "--resume", "checkpoints", "--n-epochs", 2, "--n-threads", 0)
    for entry in cli.log():
        assert (entry["planned_calls"], entry["eager_calls"]) == (3 + 2, {})
    eager, planned = (torch.load(f"{run}/latest.pt") for run in ("eager", "checkpoints"))
    torch.testing.assert_close(planned["state_dict"], eager["state_dict"])

    model, criterion = setup(Options(resume="checkpoints"))
    step(model, criterion)
    assert_planned(model)
    assert "Conv2d" in keys(model)  # still shared by module type

    cli.ok("train", "--resume", "checkpoints", "--n-epochs", 3, "--share-grad-input", "false")
    assert "planned_calls" not in cli.log()[-1]


@pytest.mark.parametrize("budget", ["2KiB", "lots", "25"])
def test_a_budget_that_cannot_hold_gets_one_line(cli, quick, budget):
    assert "budget" in cli.error("train", *quick, "--budget", budget)
