"""Schedules and scores. tests/cli/ runs the whole loop."""

import math

import pytest
import torch

from memopt.resnet.recipes import RECIPES
from memopt.resnet.training.metrics import PixelTally, Tally


@pytest.mark.parametrize(
    ("dataset", "epochs", "cuts"),
    [("imagenet", 90, [31, 61]), ("cifar10", 164, [81, 122]), ("cifar100", 164, [81, 122])],
)
def test_schedules(dataset, epochs, cuts):
    rate = RECIPES[dataset].schedule.rate
    assert RECIPES[dataset].epochs == epochs
    assert [epoch for epoch in range(2, epochs + 1) if rate(epoch) != rate(epoch - 1)] == cuts
    assert [rate(1), *map(rate, cuts)] == pytest.approx([0.1, 0.01, 0.001])


def test_tally_leaves_out_ignored_targets():
    tally = Tally(-100, torch.device("cpu"))
    scores = torch.arange(6.0).expand(4, 6)  # 5 is first, and 0 is sixth
    tally.add(scores, torch.tensor([5, 1, 0, -100]), torch.tensor(2.0))
    tally.add(scores, torch.full((4,), -100), torch.tensor(math.nan))
    tally.add(scores[:1], torch.tensor([5]), torch.tensor(6.0))
    assert tally.read() == {"loss": 3.0, "top1": 50.0, "top5": 75.0}


def test_mean_iou_covers_the_classes_that_appear():
    tally = PixelTally(255, torch.device("cpu"), n_classes=3)
    scores = torch.eye(3)[[0, 0, 1, 1, 2]].T[None]
    tally.add(scores, torch.tensor([[0, 1, 1, 1, 255]]), torch.tensor(1.0))
    assert tally.read()["mean_iou"] == pytest.approx(100 * (1 / 2 + 2 / 3) / 2)
