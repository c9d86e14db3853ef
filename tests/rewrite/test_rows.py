"""Random wide regions, run in rows whether or not that pays, give eager's results."""

import copy
import random

import torch
from compare import Lambda, assert_planned, observe, step_names
from planning import in_the_last_form
from torch import nn
from torch.nn import functional as F

import memopt
from memopt.rewrite import defer

WIDTH = 256
# Each takes two tensors of (batch, length, WIDTH), and gives one. Some mix the rows.
STEPS = [
    lambda a, b: a * b.sigmoid(),
    lambda a, b: a.softmax(-1) + b,
    lambda a, b: a.log_softmax(-1) * 0.1 - b.tanh(),
    lambda a, b: a - b.logsumexp(-1, keepdim=True),
    lambda a, b: a * b.mean(-1, keepdim=True).cos(),
    lambda a, b: a + b.gather(-1, a.argmax(-1, keepdim=True)),
    lambda a, b: F.layer_norm(a, (WIDTH,)) + b.max(-1, keepdim=True).values,
    lambda a, b: torch.cat([a[..., :100], b[..., 100:]], -1),
    lambda a, b: F.dropout(a) + b,
    lambda a, b: a + b.mean(1, keepdim=True),
    lambda a, b: a * b.mean(),
    lambda a, b: a + b[:1],
    lambda a, b: a + b[:, -1:],
    lambda a, b: a + F.pad(b[:, 1:], (0, 0, 0, 1)),
    lambda a, b: a + b.transpose(0, 1).reshape(a.shape),
    lambda a, b: a.softmax(1) + b,
    lambda a, b: a * torch.arange(a.shape[1]).to(a)[:, None].sin(),
]
ENDS = [
    lambda down, z: (down(z),),
    lambda down, z: (z.sum(-1), down(z).sum()),
    lambda down, z: (z[:, :-1].logsumexp(-1).mean(),),
    lambda down, z: (F.cross_entropy(z.flatten(0, 1), z.argmin(-1).flatten()), z),
    lambda down, z: (z.log_softmax(-1).gather(-1, z.argmin(-1, keepdim=True)).mean(),),
]


def run_in_rows(seed, device):
    """Returns whether any of it was."""
    draw = random.Random(seed)
    steps = [(draw.choice(STEPS), draw.randrange(9)) for _ in range(draw.randrange(4))]
    end, batch = draw.choice(ENDS), draw.choice([1, 4])

    def function(first, second, down, x):
        made = [second(x), first(x)]
        for step, other in steps:
            made.append(step(made[-1], made[other % len(made)]))
        return end(down, made[-1])

    layers = nn.Linear(4, WIDTH), nn.Linear(4, WIDTH, bias=False), nn.Linear(WIDTH, 4)
    eager = Lambda(function, *layers).to(device, torch.float64)
    ours = memopt.optimize(copy.deepcopy(eager), budget="min")
    for length in (13, 11, 10)[: draw.choice([1, 1, 3])]:
        x = torch.randn(batch, length, 4, device=device, dtype=torch.float64)
        torch.testing.assert_close(
            observe(ours, [x]), observe(eager, [x]), msg=f"seed {seed}: {{}}".format
        )
    assert_planned(ours)
    return "repeat" in step_names(ours)


def test_random_regions(device, monkeypatch):
    monkeypatch.setattr(defer, "_WORTH_DEFERRING", 1)
    with in_the_last_form(parts=3):
        assert sum(run_in_rows(seed, device) for seed in range(12)) >= 4
