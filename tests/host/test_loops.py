"""The user's own loop, on a model that does not fit its cap."""

import io
import random

import pytest
import torch
from compare import assert_planned
from host.capped import (
    CAP,
    DEVICE,
    WIDTH,
    Tied,
    assert_like_resident,
    batch,
    capped,
    network,
    on_host,
    train,
)
from links import stall
from planning import runners
from torch import nn, optim

import memopt
from memopt.host import blocks


class Coupled(optim.Optimizer):
    """Each weight's step depends on all the others, and its temporaries are as large as they."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self, closure=None):
        weights = self.param_groups[0]["params"]
        for each in weights:
            self.state[each].setdefault("mean", each.grad.clone().detach()).lerp_(each.grad, 0.5)
        sizes = torch._foreach_abs([self.state[each]["mean"] for each in weights])
        scale = -1 / sum(each.sum() for each in sizes).item()
        torch._foreach_add_(weights, [self.state[w]["mean"] for w in weights], alpha=100 * scale)


def adamw(parameters, **options):
    return optim.AdamW(parameters, 1e-3, eps=1e-5, **options)


OPTIMIZERS = {
    "adamw": adamw,
    "fused": lambda p: adamw(p, fused=True, amsgrad=True),
    "nesterov": lambda p: optim.SGD(p, 0.1, momentum=0.9, nesterov=True, foreach=True),
    "rmsprop": lambda p: optim.RMSprop(p, 1e-4, eps=1e-4, momentum=0.5, centered=True),
    "adafactor": lambda p: optim.Adafactor(p, 1e-2),
    "the user's own": Coupled,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_accumulating_clipping_and_stepping(name, monkeypatch):
    stall(monkeypatch, "copies", DEVICE)
    ours = assert_like_resident(lambda model: train(model, OPTIMIZERS[name](model.parameters())))
    assert_planned(ours)
    assert len(on_host(ours)) > 10


@pytest.mark.parametrize("fused", [False, True])
def test_a_loss_scale_that_overflows_at_first(fused, monkeypatch):
    stall(monkeypatch, "computation", DEVICE)

    def scenario(model):
        scaler = torch.amp.GradScaler(DEVICE.type, 2.0**127, backoff_factor=2.0**-120)
        optimizer = adamw(model.parameters(), fused=fused)
        scaler.scale(model(batch(9)) * 1e6).backward()
        return [*train(model, optimizer, range(3), scaler), scaler.get_scale()]

    assert_like_resident(scenario)


def test_saving_and_resuming_with_a_new_optimizer():
    safetensors = pytest.importorskip("safetensors.torch")
    results = []
    for model in (network().to(DEVICE), capped(network())):
        optimizer, file = adamw(model.parameters()), io.BytesIO()
        train(model, optimizer, [0])
        assert {type(each) for each in model.state_dict().values()} == {torch.Tensor}
        weights = safetensors.save(model.state_dict())
        torch.save(optimizer.state_dict(), file)
        train(model, optimizer, [5])
        optimizer = adamw(model.parameters())
        model.load_state_dict(safetensors.load(weights))
        optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"))
        for each in model.parameters():
            assert blocks.on_host(optimizer.state[each]["exp_avg"]) == blocks.on_host(each)
        results.append(train(model, optimizer, [1, 2]))
    assert results[1] == pytest.approx(results[0], rel=1e-4) and on_host(model)


def test_a_closure_hooks_and_a_schedule():
    def scenario(model):
        optimizer, seen = optim.SGD(model.parameters(), 0.1), []
        schedule = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        optimizer.register_step_pre_hook(lambda *_: seen.append(model.table.weight[0, 0].item()))
        optimizer.register_step_post_hook(lambda *_: seen.append(model.table.weight[0, 0].item()))

        def closure():
            optimizer.zero_grad(set_to_none=False)
            (loss := model(batch(0))).backward()
            return loss

        for _ in range(2):
            seen.append(optimizer.step(closure).item())
            schedule.step()
        return seen

    assert_planned(assert_like_resident(scenario))


def test_hooks_and_autograd_grad_see_whole_gradients(monkeypatch):
    stall(monkeypatch, "copies", DEVICE)

    def scenario(model):
        first, second, seen = model.layers[3].weight, model.layers[4].weight, []
        first.register_hook(lambda gradient: seen.append(gradient.norm().item()))
        second.register_post_accumulate_grad_hook(lambda w: seen.append(w.grad.norm().item()))
        for seed in range(2):
            model(batch(seed)).backward()
        seen.append(torch.autograd.grad(model(batch(2)), first)[0].norm().item())
        (model(batch(3)) + model(batch(4))).backward()
        (loss := model(batch(5))).backward(retain_graph=True)
        loss.backward()
        return seen + [each.grad.norm().item() for each in model.parameters()]

    (runner,) = runners(assert_like_resident(scenario))
    assert max(each.plan.peak_bytes for each in runner._rereaders.values()) < CAP // 2


@pytest.mark.parametrize("together", [True, False])
def test_several_calls_that_each_fill_the_cap_before_their_backward(together):
    def scenario(model):
        losses = [model(batch(seed, WIDTH // 2)) for seed in range(4)]
        for loss in [sum(losses)] if together else [losses[1], losses[3], losses[0]]:
            loss.backward()
        return [each.grad.norm().item() for each in model.parameters()]

    assert_planned(assert_like_resident(scenario))


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(WIDTH, 4), nn.Linear(4, WIDTH)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def test_freezing_editing_replacing_and_adapting_after_set_up():
    def scenario(model):
        assert model.to(DEVICE) is model
        numbers = train(model, optim.SGD(model.parameters(), 0.1), [0])
        torch.manual_seed(1)
        model.layers[0].weight.data.mul_(2)
        model.layers[1].weight = nn.Parameter(torch.eye(WIDTH, device=DEVICE))
        model.layers[2].weight.data = model.layers[2].weight.data.flip(0)
        numbers += train(model, optim.SGD(model.parameters(), 0.1), [1])
        model.requires_grad_(False)
        model.layers[5] = Adapter(model.layers[5]).to(DEVICE)
        with torch.no_grad():  # in train mode
            numbers.append(model(batch(7)).item())
        return numbers + train(model, adamw(model.parameters()), [2, 3])

    assert_planned(assert_like_resident(scenario))


class Broken(Tied):
    def forward(self, ids):
        x = self.table(ids)
        for half in (self.layers[:8], self.layers[8:]):
            x = through(half, x)
        return x.square().mean()


def through(layers, x):
    torch._dynamo.graph_break()
    return Tied.stack(layers, x)


def test_graph_breaks():
    ours = assert_like_resident(lambda m: train(m, adamw(m.parameters())), network(Broken))
    assert memopt.status(ours).placement.uploaded_bytes > CAP


@pytest.mark.parametrize("seed", range(3))
def test_random_programs_with_changing_sizes(seed, monkeypatch):
    """Every plan goes through the verifier. Weights are used twice, out of order, or not at all."""
    stall(monkeypatch, "copies", DEVICE)
    draw = random.Random(seed)
    route = [(draw.randrange(12), draw.choice([torch.tanh, torch.sin])) for _ in range(14)]

    class Wandering(Tied):
        def forward(self, ids):
            values = [self.table(ids)]
            for (at, function), back in zip(route, [1, 1, 2, 1, 3] * 3):
                values.append(values[-1] + function(self.layers[at](values[-back:][0])) / 4)
            return values[-1].square().mean()

    def scenario(model):
        optimizer, numbers = optim.SGD(model.parameters(), 0.1, momentum=0.5), []
        for rows in (8, 20, WIDTH // 2, 5):
            (loss := model(batch(rows, rows))).backward()
            optimizer.step()
            numbers.append(loss.item())
        return numbers

    assert_planned(assert_like_resident(scenario, network(Wandering)))
