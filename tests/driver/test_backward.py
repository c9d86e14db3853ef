"""Backward in pieces."""

import random

import pytest
import torch
from compare import Lambda
from driver.twins import (
    IMAGES,
    MLP,
    ROWS,
    TALL,
    ConvNet,
    Tower,
    batch,
    loss_of,
    step_peak,
)
from memory import peak_bytes
from torch import nn
from torch.utils.checkpoint import checkpoint

import memopt


class Forked(nn.Module):
    """Two deep towers that share nothing; the left one also returns a skipped-over feature."""

    def __init__(self):
        super().__init__()
        self.first = MLP()
        self.lower, self.upper, self.right = (
            nn.Sequential(*(MLP() for _ in range(4))) for _ in range(3)
        )

    def forward(self, x):
        skip = self.first(x)
        feature = self.lower(skip)
        return self.upper(feature) + skip, feature, self.right(x)


def test_independent_heads_backward_one_after_the_other(pair):
    def scenario(model):
        left, _, right = model(batch(model, ROWS))
        loss_of(left).backward()
        loss_of(right).backward()
        return left, right

    pair(Forked(), ROWS).check(scenario)


def test_partial_backward_leaves_nothing_behind(pair):
    def scenario(model):
        left, feature, _ = model(batch(model, ROWS))
        (slope,) = torch.autograd.grad(loss_of(left), feature, retain_graph=True)
        loss_of(feature).backward()
        return slope

    pair(Forked(), ROWS).check(scenario)


def test_hooks_of_unreached_parameters_stay_silent(pair):
    def scenario(model):
        fired = set()
        for name, parameter in model.named_parameters():
            parameter.register_post_accumulate_grad_hook(lambda _, name=name: fired.add(name))
        loss_of(model(batch(model, ROWS))[2]).backward()
        return sorted(fired)

    assert pair(Forked(), ROWS).check(scenario)


@pytest.mark.settings(dtype="float32", kernels="triton")
def test_unused_output_with_an_infinite_slope(pair):
    class WithRoot(MLP):
        def forward(self, x):
            y = super().forward(x)
            return y, (y * 0).sqrt()

    def scenario(model):
        y, _ = model(batch(model, ROWS))
        loss_of(y).backward()
        return y

    pair(WithRoot(), ROWS).check(scenario)


def test_forward_called_directly(pair):
    def scenario(model):
        y = model.forward(batch(model, IMAGES))
        loss_of(y).backward()
        return y

    pair(ConvNet(), IMAGES).check(scenario)


class Tapped(MLP):
    """Returns its loss, and features before it, beside it and in a row."""

    def forward(self, x):
        a = self.first(x).tanh()
        b = self.middle(self.norm(a)).view(5, 4, 4)
        c = self.last(b.flatten(1).sin() + a)
        return c.square().mean(), c, b, a, self.middle(a).cos()


def test_random_uses_of_returned_features(pair):
    twins = pair(Tapped(), ROWS)

    def scenario(model, seed):
        chance, seen = random.Random(seed), {}
        model.zero_grad()
        outputs = model(batch(model, ROWS))
        for index, output in enumerate(outputs):
            watch = chance.choice(["hook", "scaling hook", "retain_grad", *[None] * 4])
            if watch == "retain_grad":
                output.retain_grad()
            elif watch == "scaling hook":
                output.register_hook(lambda gradient: 3 * gradient)
            elif watch:
                output.register_hook(lambda gradient, i=index: seen.update({i: gradient.clone()}))
        for retain in [True] * chance.randrange(2) + [False]:
            loss = sum(map(loss_of, chance.sample(outputs, chance.randint(1, 2))))
            targets = [chance.choice(outputs), chance.choice(list(model.parameters()))]
            if (how := chance.randrange(4)) == 0:
                slopes = torch.autograd.grad(loss, targets, retain_graph=retain, allow_unused=True)
                seen[9 + retain] = slopes
            else:
                loss.backward(retain_graph=retain, inputs=targets if how == 1 else None)
        return sorted(seen.items()), [each.grad for each in outputs if each.retains_grad]

    for seed in range(40):
        twins.check(lambda model, seed=seed: scenario(model, seed))


@pytest.mark.parametrize("kind", ["head", "view"])
@pytest.mark.settings(dtype="float32", kernels="triton")
def test_two_heads_that_start_apart_share_a_returned_feature(pair, kind):
    def heads(trunk, first, second, x):
        h = trunk(x)
        other = first(h) if kind == "head" else h.view(-1)
        return second(h), other, h, other.sin()

    def scenario(model):
        logits, other, _, _ = model(batch(model, ROWS))
        (loss_of(logits) + loss_of(other)).backward()

    twins = pair(Lambda(heads, MLP(), MLP(), MLP()))
    twins.check(scenario)
    twins.check(scenario)


def test_gradients_of_returned_views_of_one_tensor(pair):
    class Split(MLP):
        def forward(self, x):
            mean, spread = self.first(x).chunk(2, 1)
            return self.last(torch.cat([mean.tanh(), spread.exp()], 1)), mean, spread

    def scenario(model):
        output, mean, spread = model(batch(model, ROWS))
        mean.retain_grad()
        spread.register_hook(lambda gradient: 2 * gradient)
        (loss_of(output) + loss_of(mean)).backward()
        return mean.grad

    pair(Split(), ROWS).check(scenario)


def test_changing_one_of_two_returned_views_is_never_silent(pair):
    def pooled(mlp, head, x):
        hidden = mlp(x)
        first = hidden[0]
        return hidden, first, head(first + 1)

    def scenario(model):
        hidden, first, logits = model(batch(model, ROWS))
        return torch.autograd.grad(loss_of(logits) + loss_of(hidden), [first, hidden])

    twins = pair(Lambda(pooled, MLP(), MLP()))
    twins.check(scenario)
    hidden, first, _ = twins.optimized(batch(twins.eager, ROWS))
    hidden.mul_(2)
    assert first.equal(hidden[0])
    with pytest.raises(RuntimeError, match="Clone it"):
        first.sum().backward()


def step_in_hooks(model, **options):
    def update(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    optimizers = {p: torch.optim.SGD([p], lr=0.05, **options) for p in model.parameters()}
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(update)


@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
def test_optimizer_steps_inside_backward(pair, fused):
    """A fused optimizer leaves versions as they are, so a stale read would raise nothing."""

    class Siblings(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = MLP()
            self.left, self.right = (nn.Sequential(nn.Linear(6, 160), nn.Tanh()) for _ in range(2))
            self.wide = nn.ModuleList(nn.Linear(160, 160) for _ in range(3))

        def forward(self, x):
            feature = self.stem(x)
            h = self.left(x)
            middle = self.wide[0](h).tanh()
            h = self.wide[1](middle * self.right(feature)).tanh() + h
            return self.wide[2](h).square().mean(), middle, feature

    twins = pair(Siblings(), (512, 6), kernels="auto")
    twins.change(lambda model: step_in_hooks(model, fused=fused))
    for _ in range(3):
        twins.check(lambda model: model(batch(model, (512, 6)))[0].backward())


def test_stepping_inside_backward_lowers_the_peak(optimize, device):
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.Tanh()) for _ in range(12)))
    model = optimize(Lambda(lambda net, x: net(x).sum(), layers).to(device), kernels="auto")
    x = batch(model, (8, 512))
    usual = step_peak(model, x)
    model.zero_grad()
    step_in_hooks(model)
    assert step_peak(model, x) < usual / 3


@pytest.mark.may_run_eagerly
@pytest.mark.parametrize("outer", ["reentrant", "non_reentrant", "save_on_cpu"])
def test_under_an_outer_checkpoint_or_save_on_cpu(pair, device, outer):
    def scenario(model):
        x = batch(model, TALL).requires_grad_()
        if outer == "save_on_cpu":
            with torch.autograd.graph.save_on_cpu():
                loss = model(x)
        else:
            loss = checkpoint(model, x, use_reentrant=outer == "reentrant")
        loss.backward()
        return x.grad

    twins = pair(Tower(depth=2), kernels="auto")
    twins.check(scenario)
    twins.check(scenario)
    ours, eager = (
        peak_bytes(lambda m=m: scenario(m), device) for m in (twins.optimized, twins.eager)
    )
    assert ours <= eager
    assert bool(memopt.status(twins.optimized).eager_calls) == (outer != "reentrant")


@pytest.mark.may_fall_back
def test_jacobians_and_hessians(pair):
    def scenario(model):
        x, functional = batch(model, (2, 6)), torch.autograd.functional
        return (
            functional.jacobian(model, x),
            functional.jacobian(model, x, vectorize=True),
            functional.hvp(lambda x: loss_of(model(x)), x, x),
        )

    pair(MLP()).check(scenario)


class AddAuxiliaryLoss(torch.autograd.Function):
    """As mixtures of experts add their balancing loss."""

    @staticmethod
    def forward(ctx, x, loss):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.new_ones(())


FLAT = {
    "sign": lambda y: y.sign(),
    "floor division": lambda y: y.div(2, rounding_mode="floor"),
    "zeroth power": lambda y: y**0,
    "fill": lambda y: y.clone().fill_(2),
    "copy": lambda y: y.clone().copy_(y.detach() * 2),
    "fill of a view": lambda y: y.clone()[:].zero_(),
    "draw": lambda y: y.sigmoid().bernoulli(),
}


@pytest.mark.parametrize("kind", ["auxiliary", "feature", *FLAT])
def test_gradients_that_read_no_tangent_belong_to_their_head(pair, kind):
    def heads(a, b, x):
        if kind in FLAT:
            return FLAT[kind](a(x)), b(x)
        first = AddAuxiliaryLoss.apply(a(x), b(x).square().mean())
        return first, first.sin().sum() if kind == "feature" else b(x).sin()

    twins = pair(Lambda(heads, MLP(), MLP()))
    for used in ([0], [1], [1], [0, 1]):

        def scenario(model, used=used):
            model.zero_grad()
            outputs = model(batch(model, ROWS))
            sum(loss_of(outputs[head]) for head in used).backward()

        twins.check(scenario)
