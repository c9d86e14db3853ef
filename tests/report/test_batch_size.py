"""`memopt.max_batch_size`."""

import functools
import random
from unittest import mock

import pytest
import torch
from torch import nn

import memopt
from memopt.report.batch_size import largest_within


def total_bytes(model, batch, **options):
    report = memopt.profile(model, (batch, 64), budget="min", measure=False, **options)
    return sum(report.resident.values()) + report.memopt.predicted_bytes


def test_the_batch_fits_and_the_next_does_not(mlp):
    mlp.cpu()
    batch = memopt.max_batch_size(mlp, (1, 64), memory="2MiB", optimizer=torch.optim.AdamW)
    sizes = [total_bytes(mlp, n, optimizer=torch.optim.AdamW) for n in (batch, batch + 1)]
    assert sizes[0] <= 2 << 20 < sizes[1]
    assert "forward" not in vars(mlp)


def test_more_memory_than_the_machine_has(device):
    class Masked(nn.Linear):
        def forward(self, x, *, mask, scale):
            return super().forward(x * mask) * scale

    given = {"mask": torch.ones(5, 1), "scale": torch.ones(64)}
    batch = memopt.max_batch_size(
        Masked(64, 64, device=device).requires_grad_(False),
        example_inputs=torch.ones(5, 64, device=device),
        example_kwargs={name: tensor.to(device) for name, tensor in given.items()},
        memory="400GiB",
    )
    # At the least an input and an output, and at the most eager's two temporaries as well.
    assert (400 << 30) / (5 * 64 * 4) < batch < (400 << 30) / (2 * 64 * 4)


def test_a_budget_in_bytes_bounds_the_batch_too(mlp):
    batch = memopt.max_batch_size(mlp.cpu(), (1, 64), memory="2MiB", budget="512KiB")
    (plan,) = memopt.status(memopt.optimize(mlp, (batch, 64), budget="512KiB")).plans
    assert 0.95 * (512 << 10) < plan.peak_bytes <= 512 << 10
    with pytest.raises(ValueError, match="a batch of 1 exceeds the budget"):
        memopt.max_batch_size(mlp, (1, 64), memory="2MiB", budget="2KiB")


def test_memory_as_a_percentage(mlp, monkeypatch):
    monkeypatch.setattr("memopt.host_memory.total", lambda: 16 << 10)
    with pytest.raises(ValueError, match=r"Nothing fits in 4\.0 KiB"):
        memopt.max_batch_size(mlp[0].cpu(), (8, 64), memory="25%")


def test_nothing_fits():
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64))
    with pytest.raises(ValueError, match=r"Nothing fits in 4\.0 KiB: a batch of 2 needs"):
        memopt.max_batch_size(model, (8, 64), memory=4096)


def test_a_bug_is_told_from_an_input_that_the_model_refuses(mlp, monkeypatch):
    with pytest.raises(ValueError, match="The model fails on 2x63 float32"):
        memopt.max_batch_size(mlp, (8, 63), memory="1GiB")
    bug = KeyError("a bug")
    monkeypatch.setattr("memopt.report.plans.Forecast", mock.Mock(side_effect=bug))
    with pytest.raises(KeyError) as caught:
        memopt.max_batch_size(mlp, (8, 64), memory="1GiB")
    assert caught.value is bug


@pytest.mark.parametrize("memory", ["lots", 16, 0.5, True, -1, None])
def test_bad_memory(mlp, memory):
    with pytest.raises(ValueError, match=r'memory must be .*"16GiB"'):
        memopt.max_batch_size(mlp.cpu(), (8, 64), memory=memory)


@pytest.mark.parametrize("seed", range(20))
def test_the_search_on_uneven_curves(seed):
    choose = random.Random(seed)
    fixed, slope, stair = (
        choose.randrange(10**8),
        choose.randrange(1, 10**6),
        choose.randrange(1, 9),
    )
    floor = choose.randrange(2 * fixed)  # as when the gradients set the peak of small batches

    @functools.cache
    def needs(batch):
        return max(floor, fixed + slope * (batch // stair * stair) + int(slope * batch**0.5))

    limit = needs(2) + choose.randrange(10**9)
    batch = largest_within(needs, limit, 2)
    assert needs.cache_info().misses <= 20
    assert needs(batch) <= limit < needs(batch + 1)


def test_the_search_ends_if_memory_does_not_grow():
    with pytest.raises(ValueError, match="does not grow"):
        largest_within(lambda batch: 1, 2, 2)


@pytest.mark.gpu
def test_the_batch_trains_under_that_cap(convnet, device):
    convnet.to(memory_format=torch.channels_last)
    optimizer, cap = torch.optim.AdamW(convnet.parameters()), 2 << 30
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    batch = memopt.max_batch_size(convnet, 64, memory=cap, optimizer=optimizer)
    assert torch.cuda.max_memory_allocated() - before < 1 << 20

    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + cap) / total)
    try:
        memopt.optimize(convnet, (batch, 3, 64, 64), budget="min")
        for _ in range(3):
            x = torch.empty(batch, 3, 64, 64, device=device, memory_format=torch.channels_last)
            convnet(x.normal_()).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.max_memory_allocated() - before > 0.6 * cap
