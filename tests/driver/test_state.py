"""Normalization, randomness and other state."""

import random
import warnings

import numpy as np
import pytest
import torch
from compare import Lambda
from driver.twins import (
    IMAGES,
    MLP,
    ROWS,
    ConvNet,
    assert_same,
    batch,
    loss_of,
    step,
)
from torch import nn
from torch.nn import functional as F


@pytest.mark.settings(dtype="float32", kernels="triton")
def test_batch_norm_statistics_update_exactly_once(pair):
    twins = pair(ConvNet(), IMAGES)

    def scenario(model):
        output = model(batch(model, IMAGES))
        after_forward = [buffer.clone() for buffer in model.buffers()]
        loss_of(output).backward()
        assert_same(list(model.buffers()), after_forward, "buffers", tolerance=0)
        return after_forward

    for count in (1, 2, 3):
        twins.check(scenario)
        assert twins.optimized.block.norm2.num_batches_tracked == count


@pytest.mark.parametrize(
    "options",
    [{"momentum": None}, {"affine": False}, {"track_running_stats": False}],
    ids=["cumulative", "no_affine", "no_statistics"],
)
@pytest.mark.may_fall_back
def test_batch_norm_options(pair, options):
    twins = pair(ConvNet(**options), IMAGES)
    for _ in range(3):
        twins.step(IMAGES)
    twins.check(lambda model: step(model.eval(), IMAGES))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_batch_norm_scale_zero_tiny_or_negative(pair, dtype):
    twins = pair(ConvNet(), IMAGES, dtype=dtype)
    twins.step(IMAGES)

    @torch.no_grad()
    def set_scales(model):
        scales = torch.tensor([0.0, 1e-12, -1e-6, -1.0, 0.5, 2.0])
        model.stem[1].weight.copy_(scales)
        model.stem[1].bias.fill_(0.5)
        model.block.norm2.weight.zero_()

    twins.change(set_scales)
    twins.step(IMAGES)
    assert twins.optimized.block.norm2.weight.grad.any()


@pytest.mark.settings(dtype="float32", kernels="triton")
def test_dropout_and_stochastic_depth_follow_the_rng_stream(pair):
    class Noisy(MLP):
        def forward(self, x):
            side = F.dropout(x, 0.2)
            h = F.dropout(self.first(x).tanh(), 0.5)
            for _ in range(2):
                keep = h.new_empty(len(h), 1).bernoulli_(0.7)
                h = h + F.dropout(self.middle(h).tanh(), 0.5) * keep / 0.7
            return self.last(h * torch.randn_like(h)) + side

    twins = pair(Noisy(), ROWS)

    def scenario(model):
        x = batch(model, ROWS)
        first = model(x)
        between = batch(model, ROWS)
        loss_of(first).backward()
        return first, between, step(model, x), batch(model, ROWS)

    first, _, second, _ = twins.check(scenario)
    assert not torch.equal(first, second)


def test_discarded_branch_still_draws_random_numbers(pair):
    class Auxiliary(MLP):
        def forward(self, x, with_auxiliary=False):
            h = self.first(x).tanh()
            auxiliary = self.middle(F.dropout(h, 0.5))
            output = self.last(F.dropout(h, 0.5))
            return (output, auxiliary) if with_auxiliary else output

    twins = pair(Auxiliary(), ROWS)
    twins.step(ROWS)


def test_a_discarded_tuple_still_draws_random_numbers(pair):
    def discarding(mlp, x):
        torch.rand_like(x).sort()
        return F.dropout(mlp(x))

    pair(Lambda(discarding, MLP())).step(ROWS)


def test_noise_drawn_in_a_custom_backward(pair):
    class Noisy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, gradient):
            return gradient + torch.randn(ROWS, dtype=gradient.dtype, device=gradient.device)

    def scenario(model):
        loss_of(model(batch(model, ROWS)) * batch(model, ROWS)).backward()

    pair(Lambda(lambda mlp, x: Noisy.apply(mlp(x)), MLP())).check(scenario)


@pytest.mark.may_run_eagerly
@pytest.mark.parametrize("change", ["momentum", "in place", "resize", "generator"])
def test_discovery_leaves_weights_buffers_and_generators_alone(pair, change):
    class Stateful(MLP):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(0))
            self.generator = torch.Generator().manual_seed(1)

        @torch.compiler.disable
        def update(self):
            if change == "momentum":  # as MoCo does
                self.last.weight.data = self.last.weight.data * 0.9
            elif change == "in place":
                self.last.weight.data.mul_(0.9)
            elif change == "resize":  # as quantization's observers do
                self.seen.resize_(4).fill_(1)
            return torch.rand(6, generator=self.generator) * (change == "generator")

        def forward(self, x):
            return super().forward(x + self.update().to(x))

    pair(Stateful(), ROWS).step(ROWS)


def test_weights_changed_in_forward(pair):
    def clipping(mlp, x):
        mlp.first.weight.data.clamp_(-0.2, 0.2)
        with torch.no_grad():
            mlp.last.weight.mul_(0.9)
        return mlp(x)

    twins = pair(Lambda(clipping, MLP()))
    twins.step(ROWS)
    twins.step(ROWS)


def test_python_and_numpy_generators_are_drawn_from_at_every_call(pair):
    def scenario(model):
        random.seed(1)
        np.random.seed(1)
        return [step(model, ROWS) for _ in range(3)], random.random(), np.random.rand()

    def jittered(mlp, x):
        return mlp(x) * random.random() + np.random.uniform()

    pair(Lambda(jittered, MLP())).check(scenario)


def test_dropping_everything_draws_nothing(pair):
    pair(torch.nn.Sequential(MLP(), torch.nn.Dropout(1.0))).step(ROWS)


BEFORE_DROPOUT = {
    "nothing": nn.Identity,
    "group norm": lambda: nn.GroupNorm(2, 4),
    "instance norm": lambda: nn.InstanceNorm2d(4, affine=True),
    "batch norm of sequences": lambda: nn.Sequential(nn.Flatten(2), nn.BatchNorm1d(4)),
    "reflection": lambda: nn.ReflectionPad2d(1),
    "roll": lambda: Lambda(lambda x: x.roll(1, 2)),
    "shuffle": lambda: nn.ChannelShuffle(2),
}
DROPOUTS = {
    "plain": nn.Dropout,
    "in place": lambda: nn.Dropout(inplace=True),
    "alpha": nn.AlphaDropout,
    "bernoulli_": lambda: Lambda(lambda x: torch.empty_like(x).bernoulli_(0.5) * x),
    "bernoulli": lambda: Lambda(lambda x: x * torch.bernoulli(x.detach(), 0.5)),
    "rrelu": nn.RReLU,
}


@pytest.mark.parametrize(
    ("layer", "dropout"),
    [*((name, "plain") for name in BEFORE_DROPOUT), *(("nothing", name) for name in DROPOUTS)][1:],
)
def test_random_numbers_fall_on_eagers_elements_in_channels_last(pair, layer, dropout):
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3, bias=False), BEFORE_DROPOUT[layer](), DROPOUTS[dropout]()
    )
    twins = pair(model.to(memory_format=torch.channels_last))
    x = batch(twins.eager, IMAGES).contiguous(memory_format=torch.channels_last)
    twins.check(lambda model: step(model, x))


@pytest.fixture
def miopen(device):
    """Stand-ins for the kernels that batch norm calls on AMD's cards."""
    aten, key = torch.ops.aten, device.type.upper()

    def backward(x, g, weight, *rest):
        *statistics, eps = rest
        return aten.native_batch_norm_backward(g, x, weight, *statistics, True, eps, [True] * 3)

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # on a GPU it replaces kernels that raise
            library.impl("miopen_batch_norm", lambda *args: aten.native_batch_norm(*args), key)
            library.impl("miopen_batch_norm_backward", backward, key)
        yield


def test_amds_batch_norm_updates_its_statistics_once(pair, miopen):
    class Norm(nn.BatchNorm2d):
        def forward(self, x):
            rest = self.weight, self.bias, self.running_mean, self.running_var, True, 0.1, 1e-5
            return torch.miopen_batch_norm(x, *rest)[0]

    blocks = [(nn.Conv2d(3, 3, 3, padding=1, bias=False), Norm(3), nn.Tanh()) for _ in range(4)]
    pair(nn.Sequential(*(layer for block in blocks for layer in block))).step((16, 3, 16, 16))


@pytest.mark.may_run_eagerly
def test_an_operator_that_updates_statistics_without_saying_so(pair):
    def forward(mlp, norm, x):
        mean, _ = torch.batch_norm_update_stats(x, norm.running_mean, norm.running_var, 0.1)
        return mlp(x - mean) * norm.running_mean

    pair(Lambda(forward, MLP(), nn.BatchNorm1d(6, affine=False)), ROWS).step(ROWS)


def test_a_custom_operator_runs_once_even_if_nothing_reads_it(pair):
    calls = []

    @torch.library.custom_op("memopt_tests::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        return x + 1

    def forward(mlp, x):
        counted(x)
        return mlp(counted(x))

    counted.register_fake(torch.empty_like)
    pair(Lambda(forward, MLP())).step(ROWS)
    assert len(calls) == 4


@pytest.mark.parametrize(("p", "training"), [(0.0, True), (0.5, False)])
def test_a_dropout_that_drops_nothing_returns_its_input(pair, p, training):
    def forward(mlp, x):
        h = mlp(x)
        return nn.functional.dropout(h, p, training).relu_() + h

    pair(Lambda(forward, MLP())).step(ROWS)
