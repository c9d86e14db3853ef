"""The model's own `checkpoint` regions are part of one graph, unless that could be noticed."""

import copy
import functools
import warnings

import pytest
import torch
from compare import Lambda, assert_planned
from memory import peak_bytes
from torch import nn
from torch.utils.checkpoint import checkpoint

import memopt


def gradients_after(model, step):
    torch.manual_seed(0)
    model.zero_grad()
    with warnings.catch_warnings(action="ignore"):
        return step(model), [p.grad for p in model.parameters()]


def assert_like_eager(model, step, **options):
    ours = memopt.optimize(copy.deepcopy(model), **options)
    outcomes = [gradients_after(each, step) for each in (ours, model)]
    torch.testing.assert_close(*outcomes, rtol=1e-3, atol=1e-4)
    return ours


@pytest.mark.parametrize(("reentrant", "lora"), [(False, False), (True, True)])
def test_a_checkpointed_language_model_is_one_graph(device, reentrant, lora):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 3}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, use_cache=False)
    model = transformers.LlamaForCausalLM(config)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    if lora:
        options = {"target_modules": "all-linear", "lora_dropout": 0.1, "init_lora_weights": False}
        model = peft.get_peft_model(model, peft.LoraConfig(**options))
    model, ids = model.to(device).train(), torch.randint(256, (8, 128), device=device)

    def step(model):
        (loss := model(input_ids=ids, labels=ids).loss).backward()
        return loss

    ours = assert_like_eager(model, step)
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})  # as TRL does in every step
    gradients_after(ours, step)
    (plan,) = memopt.status(ours).plans
    peaks = [peak_bytes(lambda m=m: gradients_after(m, step), device) for m in (ours, model)]
    assert peaks[0] <= peaks[1]
    assert device.type == "cuda" or 0.7 * peaks[1] <= plan.eager_peak_bytes <= 1.1 * peaks[1]
    assert_planned(ours)


def backward(outputs):
    outputs[0].square().sum().backward()
    return outputs[0]


def test_an_input_that_is_given_out_gets_its_gradient(device):
    def forward(layer, x):
        return checkpoint(layer, leaf := x.sin().requires_grad_(), use_reentrant=False), leaf

    def step(model):
        backward(outputs := model(torch.randn(4, 6, device=device)))
        return outputs[1].grad + 1

    assert_like_eager(Lambda(forward, nn.Linear(6, 6)).to(device), step)


def test_a_model_that_asks_is_told_that_its_input_needs_a_gradient(device):
    def forward(layer, x):
        x = x.sin().requires_grad_().cos()
        return [layer(x * (2 if x.requires_grad else 3))]

    model = Lambda(forward, nn.Linear(6, 6)).to(device)
    assert_like_eager(model, lambda model: backward(model(torch.randn(4, 6, device=device))))


def test_a_reentrant_region_with_frozen_inputs_gives_its_weights_no_gradient(device):
    def forward(first, last, x):
        return [last(checkpoint(first, x, use_reentrant=True))]

    model = Lambda(forward, nn.Linear(6, 6), nn.Linear(6, 6)).to(device)
    ours = assert_like_eager(model, lambda model: backward(model(torch.randn(4, 6, device=device))))
    assert ours.parts[0].weight.grad is None


@pytest.mark.parametrize("reentrant", [False, True])
def test_what_a_region_collects_has_a_history_only_if_eagers_has(device, reentrant):
    def forward(first, inner, x):
        def region(x):
            collected.append(hidden := inner(x))
            return hidden.tanh()

        collected = []
        return [checkpoint(region, first(x), use_reentrant=reentrant) + collected[0]]

    model = Lambda(forward, nn.Linear(6, 6), nn.Linear(6, 6)).to(device)
    assert_like_eager(model, lambda model: backward(model(torch.randn(4, 6, device=device))))


@pytest.mark.parametrize(("reentrant", "depth"), [(False, 1), (True, 1), (False, 2), (True, 2)])
def test_norms_in_a_region_get_eagers_statistics(device, reentrant, depth):
    def forward(first, norms, x):
        for _ in range(depth):
            norms = functools.partial(checkpoint, norms, use_reentrant=reentrant)
        return [norms(first(x)).sin()]

    def step(model):
        for _ in range(2):
            backward(model(torch.randn(4, 6, 5, device=device) + 1))
        with torch.no_grad():  # nothing is run again
            model(torch.randn(4, 6, 5, device=device))
        return list(model.buffers())

    instance = nn.InstanceNorm1d(6, momentum=0.3, track_running_stats=True)
    norms = nn.Sequential(nn.BatchNorm1d(6), nn.Tanh(), instance, nn.Tanh())
    assert_planned(assert_like_eager(Lambda(forward, nn.Linear(5, 5), norms).to(device), step))


def test_only_each_regions_input_is_saved_though_loops_are_fused_across_them(device):
    def layer(norm, linear, x):
        return x + linear(norm(x))

    def forward(first, norms, linears, x):
        x = first(x)
        for parts in zip(norms, linears):
            x = checkpoint(layer, *parts, x, use_reentrant=False)
        return x.sum()

    norms = nn.ModuleList(nn.RMSNorm(64) for _ in range(4))
    linears = nn.ModuleList(nn.Linear(64, 64) for _ in range(5))
    model = Lambda(forward, linears[0], norms, linears[1:]).to(device)
    x = torch.randn(512, 64, device=device)
    (plan,) = memopt.status(memopt.optimize(model, example_inputs=x, budget="1GiB")).plans
    turn, lives = plan.schedule.boundary, plan.schedule.lifetimes
    assert sum(life.size for life in lives if life.start < turn < life.stop - 1) < 4.5 * x.nbytes
