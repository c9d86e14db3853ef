"""A model whose job is four times its cap, and a resident twin to hold it to."""

import copy
import functools
import gc
import pkgutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from memory import peak_bytes
from torch import nn

import memopt
from memopt.host import blocks

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
WIDTH, CAP = (2048, 320 << 20) if DEVICE.type == "cuda" else (192, 3 << 20)
DEPTH, VOCABULARY = 16, 2 * WIDTH


class Tied(nn.Module):
    def __init__(self, depth=DEPTH):
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, WIDTH)
        nn.init.normal_(self.table.weight, std=WIDTH**-0.5)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(depth))

    def forward(self, ids):
        x = self.stack(self.layers, self.table(ids))
        return nn.functional.cross_entropy(x @ self.table.weight.T, ids.roll(1))

    @staticmethod
    def stack(layers, x):
        for layer in layers:
            x = x + layer(x).tanh() / 4
        return x


def network(kind=Tied, **options):
    torch.manual_seed(0)
    return kind(**options)


def batch(seed, rows=24):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(VOCABULARY, (rows,), generator=generator).to(DEVICE)


def train(model, optimizer, steps=range(2), scaler=None):
    scaler, numbers = scaler or torch.amp.GradScaler(enabled=False), []
    for step in steps:
        for seed in (2 * step, 2 * step + 1):
            scaler.scale(loss := model(batch(seed))).backward()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        numbers += [loss.item(), norm.nan_to_num(0, 0).item()]
    return numbers


def capped(model, memory=CAP, **options):
    return memopt.optimize(model, memory=memory, device=DEVICE, **options)


def on_host(model):
    return [name for name, each in model.named_parameters() if blocks.on_host(each)]


def read_files_elsewhere(monkeypatch):
    """On the CPU, what a trainer reads into the host's memory would count as the card's."""

    def on_a_thread(read, *args, **kwargs):
        with ThreadPoolExecutor(1) as pool:  # the profiler sees only this thread
            return pool.submit(read, *args, **kwargs).result()

    for name in ("torch.load", "safetensors.torch.load_file") if DEVICE.type == "cpu" else ():
        monkeypatch.setattr(name, functools.partial(on_a_thread, pkgutil.resolve_name(name)))


def most_reserved(job):
    """On the CPU, whose allocator stands in for the card's, it is all that the job allocates."""
    if DEVICE.type == "cpu":
        return peak_bytes(job, DEVICE)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    job()
    return torch.cuda.max_memory_reserved() - before


def assert_like_resident(scenario, start=None, memory=CAP, tolerance=1e-4, **options):
    """`scenario(model)` returns numbers. Returns the capped model."""
    start = start or network()
    ours, twin, numbers = copy.deepcopy(start), copy.deepcopy(start).to(DEVICE), []
    expected = scenario(twin)
    twin.cpu()
    used = most_reserved(lambda: numbers.extend(scenario(capped(ours, memory, **options))))
    assert used <= memory, used / memory
    assert numbers == pytest.approx(expected, rel=tolerance)
    began = dict(start.named_parameters())
    for (name, got), wanted in zip(ours.named_parameters(), twin.parameters(), strict=True):
        moved = (wanted - began.get(name, 0)).norm()
        assert (got.cpu() - wanted).norm() <= 100 * tolerance * moved, name
    return ours
