"""What the host does in a call, counted."""

import cProfile
import pathlib
import pstats
import re
from collections import Counter

import torch
from planning import cuda_graphs_for_small_models
from torch import nn

import memopt
from memopt.runtime import arena


def network(device, depth, width=8):
    blocks = ((nn.Linear(width, width, bias=False), nn.BatchNorm1d(width)) for _ in range(depth))
    return nn.Sequential(*(layer for block in blocks for layer in block)).to(device)


def calls_in(work):
    """Python's functions by their folder, and others by their name."""
    with cProfile.Profile() as profile:
        work()
    calls = Counter()
    for (path, _, name), (count, *_) in pstats.Stats(profile).stats.items():
        builtin = re.search(r"\w+(?=>$|' of)", name) if path == "~" else None
        calls[builtin[0] if builtin else pathlib.PurePath(path).parent.name] += count
    return calls


def test_checking_a_models_tensors_takes_no_python_call_for_each(device):
    def calls(depth):
        # No products: once any weight has streamed, each of those takes calls of its own.
        norms = network(device, depth)[1::2]
        model, x = memopt.optimize(norms), torch.randn(16, 8, device=device)
        model(x).sum().backward()
        found = calls_in(lambda: model(x))
        return found["driver"] + found["runtime"] + found["compat"]

    assert calls(12) - calls(6) < 6 * 2  # six more layers, with two parameters each


def test_gradients_reach_their_parameters_without_a_copy(device):
    model, made = memopt.optimize(network(device, 2)), {}
    for each in model.parameters():
        each.register_hook(lambda grad, each=each: made.update({each: grad.data_ptr()}))
    model(torch.randn(16, 8, device=device)).square().sum().backward()
    assert all(each.grad.data_ptr() == made[each] for each in model.parameters())


def test_views_of_the_arena_are_made_once_for_an_address(device, monkeypatch):
    memory = torch.empty(1 << 20, dtype=torch.uint8, device=device)
    monkeypatch.setattr(arena, "lease", lambda *_: memory)
    monkeypatch.setattr("memopt.runtime.cuda_graphs.CudaGraphs.find", lambda *_: None)
    layers = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(9))).to(device)
    x = torch.randn(16, 8, device=device)
    with torch.inference_mode(), cuda_graphs_for_small_models():
        expected = layers(x)
        memopt.optimize(layers)(x)
    with torch.no_grad(), cuda_graphs_for_small_models():
        torch.testing.assert_close(layers(x), expected)
        calls = calls_in(lambda: layers(x))
    assert calls["mm"] == 9 and calls["as_strided"] <= 9 + 2  # the weights', and the output's
