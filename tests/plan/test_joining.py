"""A recomputed loop and a loop of backward that read one tensor run as one."""

import random

import pytest
import torch
from compare import Lambda, assert_matches_eager
from planning import candidates_of, plan_of
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import memopt
from memopt.plan import joining, schedule


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(joining, "_LEAST_SHARED", 1)


def checkpointed(first, middle, last):
    def function(first, middle, last, x):
        return checkpoint(lambda x: last(middle(first(x))), x, use_reentrant=False)

    return Lambda(function, first, middle, last)


def joined_loops(plan):
    steps = plan.schedule.instructions
    return [each.op for each in steps if each.recomputed and each.op.backward]


@pytest.mark.parametrize(
    "middle",
    [nn.GELU(), nn.LayerNorm(48), Lambda(lambda x: F.silu(x) * x.cos())],
    ids=["gelu", "norm", "gated"],
)
def test_what_a_weights_gradient_needs_is_made_by_its_own_backward(device, middle):
    model = checkpointed(nn.Linear(16, 48), middle, nn.Linear(48, 16)).to(device)
    x = torch.randn(3, 33, 16, device=device)
    ours = assert_matches_eager(model, x, kernels="triton", budget="1GiB")
    (op,) = joined_loops(plan_of(ours))
    assert sum(storage.nbytes == 3 * x.nbytes for storage in op.writes) == 2


@pytest.mark.parametrize("seed", range(3))
def test_no_schedule_needs_more_memory_for_it(device, monkeypatch, seed):
    draw, layers, width = random.Random(seed), [], 16
    for _ in range(6):
        wider = draw.choice([16, 64])
        layers += [nn.Linear(width, wider), draw.choice([nn.GELU(), nn.LayerNorm(wider)])]
        width = wider
    model = memopt.optimize(nn.Sequential(*layers).to(device), (512, 16), kernels="triton")

    def plans():
        found = candidates_of(model)
        return [found.plan(each, spill=False).plans[0] for each in found]

    ours = plans()
    monkeypatch.setattr(schedule, "joined", lambda problem, slots, _: slots)
    for with_joins, without in zip(ours, plans(), strict=True):
        assert with_joins.used_bytes().max() <= without.used_bytes().max()
    assert any(map(joined_loops, ours))
