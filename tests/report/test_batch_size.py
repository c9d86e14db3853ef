"""`memopt.max_batch_size`."""

import functools
import random
from unittest import mock

import pytest
import torch
from memory import peak_bytes
from torch import nn

import memopt
from memopt.driver import graph
from memopt.report.batch_size import largest_within


class Residual(nn.Sequential):
    def __init__(self):
        super().__init__(nn.LayerNorm(64), nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))

    def forward(self, x):
        return x + super().forward(x)


def loop_peak(model, batch):
    """Of two steps of a usual loop, with all that it holds."""

    def loop():
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            out = model(torch.randn(batch, 64))
            nn.functional.cross_entropy(out, torch.zeros(batch, dtype=torch.long)).backward()
            optimizer.step()
            optimizer.zero_grad()

    return peak_bytes(loop, torch.device("cpu")) + sum(p.nbytes for p in model.parameters())


def test_the_answers_fit_the_default_loop_and_fill_most_of_it():
    model, memory = nn.Sequential(*(Residual() for _ in range(6))), 16 << 20
    batch = memopt.max_batch_size(model, (1, 64), memory=memory)
    assert "forward" not in vars(model) and f"{batch}" == repr(int(batch))
    assert 0.8 * memory < loop_peak(model, batch.eager) <= memory
    memopt.optimize(model, (batch, 64))
    assert 0.7 * memory < loop_peak(model, batch) <= memory and batch > batch.eager


def test_one_capture_serves_the_whole_search(mlp):
    with mock.patch.object(graph, "trace", wraps=graph.trace) as trace:
        batch = memopt.max_batch_size(mlp.cpu(), (1, 64), memory="2MiB", budget="min")
    assert trace.call_count == 1

    def total(rows):
        options = {"budget": "min", "measure": False, "optimizer": torch.optim.AdamW}
        loss = 2 * rows * 64 * 4
        return memopt.profile(mlp, (rows, 64), **options).job.memopt.total + loss

    assert total(batch) <= 2 << 20 < total(batch + 1)


def test_the_length_is_searched_in_round_numbers(llama):
    found = memopt.max_batch_size(llama, (2, 8), memory="24MiB", dim=1, device="cpu")
    assert found % 32 == 0 and found > found.eager > 0
    job = memopt.profile(llama, (2, found.eager), memory="24MiB", device="cpu").job
    assert 0.6 * (24 << 20) < job.eager.total <= 24 << 20


@pytest.mark.parametrize(("dim", "message"), [(2, "No input has a dimension 2"), (-1, "dim is 0")])
def test_bad_dim(mlp, dim, message):
    with pytest.raises(ValueError, match=message):
        memopt.max_batch_size(mlp, (8, 64), memory="1GiB", dim=dim)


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
        memopt.optimize(convnet, (batch, 3, 64, 64))
        for _ in range(3):
            x = torch.empty(batch, 3, 64, 64, device=device, memory_format=torch.channels_last)
            convnet(x.normal_()).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.max_memory_allocated() - before > 0.6 * cap
