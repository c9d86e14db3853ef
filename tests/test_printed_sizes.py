"""A size that memopt prints as a minimum works when it is passed back."""

import random
import re

import pytest
import torch
from torch import nn

import memopt
from memopt.cli.flags import budget
from memopt.plan.budget import Budget
from memopt.sizes import format_needed, parse_bytes


def minimums(error):
    """Each way in which the error gives it."""
    rounded, exact = re.search(r"([\d.]+ \w+) \((\d+ bytes)\)", str(error)).groups()
    return rounded, exact, error.minimum_bytes


def stack(rng):
    width = rng.randrange(100, 300)
    layers = [(nn.Linear(width, width), nn.GELU()) for _ in range(rng.randrange(3, 7))]
    return nn.Sequential(*sum(layers, ())), (rng.randrange(50, 900), width)


def test_a_needed_size_reads_back_as_enough_and_little_more():
    rng = random.Random(0)
    edges = [(1 << power) + step for power in (10, 20, 30, 40) for step in (-1, 0, 1)]
    for nbytes in (*edges, *(int(2 ** rng.uniform(0, 44)) for _ in range(20_000))):
        text = format_needed(nbytes)
        assert nbytes <= parse_bytes(text) <= 1.1 * nbytes, text
        assert Budget.parse(budget(text)).nbytes == parse_bytes(text)


@pytest.mark.parametrize("seed", range(4))
def test_the_smallest_budget_is_met(device, seed):
    model, size = stack(random.Random(seed))
    with pytest.raises(memopt.BudgetError) as caught:
        memopt.optimize(model.to(device), size, budget=["8KiB", 0.01][seed % 2])
    for minimum in minimums(caught.value):
        (plan,) = memopt.status(memopt.optimize(model, size, budget=minimum)).plans
        assert plan.peak_bytes <= parse_bytes(minimum)


@pytest.mark.filterwarnings("error::memopt.MemoptWarning")
def test_the_budget_in_a_later_calls_warning_is_met(device):
    model, size = stack(random.Random(0))
    x = torch.randn(size, device=device)
    with pytest.warns(memopt.MemoptWarning) as caught:
        memopt.optimize(model.to(device), budget="8KiB")(x)
    memopt.optimize(model, budget=re.search(r"needs (.*?) \(", str(caught[0].message))[1])(x)


@pytest.mark.parametrize("seed", range(4))
def test_the_smallest_cap_is_met(device, seed):
    model, size = stack(random.Random(seed))
    with pytest.raises(memopt.BudgetError) as caught:
        memopt.optimize(model, size, memory=f"{64 << seed}KiB", device=device)
    for minimum in minimums(caught.value)[::2]:
        memopt.optimize(model, size, memory=minimum, device=device)
        assert memopt.status(memopt.restore(model)).optimized is False
