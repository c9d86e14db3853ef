"""Clipping crosses the link no more than the step does, and no reader can tell."""

import copy
import io
import pickle

import pytest
import torch
from host.capped import DEVICE, assert_like_resident, batch, capped, network
from links import stall
from torch import nn, optim

from memopt.host import blocks, pending


def clipped(model):
    for seed in (0, 1):
        model(batch(seed)).backward()
    return nn.utils.clip_grad_norm_(model.parameters(), 0.05)


def test_the_hosts_gradients_are_neither_read_nor_written(monkeypatch):
    stall(monkeypatch, "copies", DEVICE)
    model, twin = capped(network()), network().to(DEVICE)
    assert clipped(model).item() == pytest.approx(clipped(twin).item(), rel=1e-5)
    optim.AdamW(model.parameters()).step()
    away = [each for each in model.parameters() if blocks.on_host(each)]
    assert away and all(pending.sealed(each.grad).factors for each in away)
    for ours, theirs in zip(model.parameters(), twin.parameters()):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-3, atol=1e-7)
        assert type(ours.grad) is torch.Tensor


def saved(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def compiled(tensor):
    return torch.compile(lambda x: x * 1, backend="eager")(tensor)


READERS = {
    "data": lambda g: g.data,
    "numpy": lambda g: torch.from_numpy(g.cpu().numpy()),
    "deepcopy": copy.deepcopy,
    "pickle": lambda g: pickle.loads(pickle.dumps(g)),
    "save": saved,
    "dlpack": torch.from_dlpack,
    "list": lambda g: torch.stack([g, g])[1],
    "compiled": compiled,
}


def test_every_reader_finds_the_clipped_gradient():
    model, twin = capped(network()), network().to(DEVICE)
    for each in (model, twin):
        clipped(each)
    pairs = zip(model.layers, twin.layers)
    waiting = [(a.weight, b.weight) for a, b in pairs if pending.sealed(a.weight.grad) is not None]
    for (name, read), (ours, theirs) in zip(READERS.items(), waiting[: len(READERS)], strict=True):
        got = read(ours.grad).cpu()
        torch.testing.assert_close(got, theirs.grad.cpu(), rtol=1e-3, atol=1e-7, msg=name)


@pytest.mark.parametrize("nesterov", [False, True])
def test_gradients_that_are_edited_kept_or_clipped_twice(nesterov):
    def scenario(model):
        optimizer = optim.SGD(model.parameters(), 0.5, 0.9, nesterov=nesterov, foreach=True)
        numbers, kept = [], []
        for step in range(3):
            model(batch(step)).backward()
            kept = kept or [model.layers[1].weight.grad, model.layers[2].weight.grad.data]
            model.layers[3].weight.grad.data.mul_(3)
            numbers += [nn.utils.clip_grad_norm_(model.parameters(), n).item() for n in (0.1, 0.05)]
            numbers += [each.norm().item() for each in kept]
            model(batch(step)).backward()
            numbers.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1).item())
            optimizer.step()  # with Nesterov's momentum this writes to the gradients
            numbers.append(nn.utils.get_total_norm([p.grad for p in model.parameters()]).item())
            optimizer.zero_grad(set_to_none=step == 0)
        return numbers

    assert_like_resident(scenario)


def test_one_clip_and_a_step_that_writes_to_the_gradients():
    def scenario(model):
        clipped(model)
        optim.SGD(model.parameters(), 0.5, 0.9, nesterov=True, foreach=True).step()
        return [each.grad.norm().item() for each in model.parameters()]

    assert_like_resident(scenario)
