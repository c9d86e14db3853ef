"""Kinds of models."""

import dataclasses

import pytest
import torch
from driver.twins import (
    MLP,
    ROWS,
    batch,
    loss_of,
    step,
)
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import memopt


@pytest.mark.settings(dtype="float32", kernels="triton")
def test_tied_weights_with_token_inputs_and_keyword_mask(pair, device):
    class LanguageModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(11, 8)
            self.layer = nn.TransformerEncoderLayer(8, 2, 16, 0.1, batch_first=True)
            self.head = nn.Linear(8, 11, bias=False)
            self.head.weight = self.embed.weight

        def forward(self, tokens, *, padding=None):
            h = self.layer(self.embed(tokens), src_key_padding_mask=padding)
            return self.head(h)

    def padding(*lengths):
        return (torch.arange(5) >= torch.tensor(lengths)[:, None]).to(device)

    twins = pair(
        LanguageModel(),
        example_inputs=(torch.randint(11, (2, 5), device=device),),
        example_kwargs={"padding": padding(5, 3)},
    )

    def scenario(model, **kwargs):
        logits = model(torch.randint(11, (2, 5), device=device), **kwargs)
        loss_of(logits).backward()
        return logits

    twins.check(lambda model: scenario(model, padding=padding(2, 4)))
    twins.check(scenario)
    assert twins.optimized.head.weight is twins.optimized.embed.weight


def test_dict_and_dataclass_outputs(pair):
    @dataclasses.dataclass
    class Result:
        logits: torch.Tensor
        extras: dict

    class Structured(MLP):
        def forward(self, x):
            h = self.first(x).tanh()
            logits = self.last(h)
            extras = {"hidden": [h, h.detach()], "label": logits.argmax(1)}
            return Result(logits, {**extras, "same": logits, "rows": len(x), "no": None})

    twins = pair(Structured(), ROWS)

    def scenario(model):
        result = model(batch(model, ROWS))
        assert isinstance(result, Result)
        assert result.extras["same"] is result.logits
        (loss_of(result.logits) + loss_of(result.extras["hidden"][0])).backward()
        return vars(result)

    twins.check(lambda model: [scenario(model), scenario(model)])


def test_unused_outputs_leave_grads_none(pair):
    # A zero gradient is no substitute: weight decay and momentum act on it.
    class TwoHeads(MLP):
        def forward(self, x):
            h = self.first(x).tanh()
            return self.last(h), self.middle(h)

    twins = pair(TwoHeads(), ROWS)

    def scenario(model, task):
        model.zero_grad()
        outputs = model(batch(model, ROWS))
        loss_of(outputs[task]).backward()
        return outputs

    twins.check(lambda model: scenario(model, 0))
    assert twins.optimized.middle.weight.grad is None
    twins.check(lambda model: scenario(model, 1))
    assert twins.optimized.last.weight.grad is None


def test_gradient_with_respect_to_a_returned_feature(pair):
    class WithFeatures(MLP):
        def forward(self, x):
            features = self.first(x).tanh()
            return self.last(features), features

    twins = pair(WithFeatures(), ROWS)

    def scenario(model):
        logits, features = model(batch(model, ROWS))
        return torch.autograd.grad(loss_of(logits), features)

    twins.check(scenario)


@pytest.mark.may_fall_back
def test_data_dependent_control_flow(pair):
    class Router(MLP):
        def forward(self, x):
            h = self.first(x).tanh()
            if x.mean() > 0:
                h = self.middle(h).tanh()
            return self.last(h[x[:, 0] > 0])

    twins = pair(Router(), ROWS)

    def scenario(model, shift, rows):
        x = batch(model, ROWS) + shift
        x[:, 0] = -1.0
        x[:rows, 0] = 1.0
        return step(model, x)

    assert len(twins.check(lambda model: scenario(model, 3, rows=2))) == 2
    assert twins.optimized.middle.weight.grad.any()
    assert len(twins.check(lambda model: scenario(model, -3, rows=4))) == 4
    assert twins.optimized.middle.weight.grad is None


@pytest.mark.may_fall_back
def test_custom_autograd_function(pair):
    class RoundAndReverse(torch.autograd.Function):
        """Its backward is deliberately not the derivative of its forward."""

        @staticmethod
        def forward(ctx, x, strength):
            ctx.save_for_backward(x)
            ctx.strength = strength
            return (4 * x).round() / 4

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            return -ctx.strength * grad * (x.abs() < 1), None

    class Adversarial(MLP):
        strength = 0.5

        def forward(self, x):
            return self.last(RoundAndReverse.apply(self.first(x), self.strength))

    twins = pair(Adversarial(), ROWS)
    twins.step(ROWS)
    twins.change(lambda model: setattr(model, "strength", 2.0))
    twins.step(ROWS)
    assert twins.optimized.first.weight.grad.any()


@pytest.mark.parametrize("of", ["input", "output", "across a break"])
def test_a_custom_function_that_returns_a_view_keeps_its_backward(pair, of):
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.view_as(x)

        @staticmethod
        def backward(ctx, gradient):
            return -0.3 * gradient

    class Adversarial(MLP):
        def forward(self, x):
            h = super().forward(x)
            reverse = Reverse.apply(x if of == "input" else h)
            if of == "across a break":
                torch._dynamo.graph_break()
                return h.sin(), reverse.cos()
            return h, reverse.flatten()

    def scenario(model):
        x = batch(model, ROWS).requires_grad_()
        sum(map(loss_of, model(x))).backward()
        return x.grad

    pair(Adversarial()).check(scenario)


@pytest.mark.parametrize("reentrant", [False, True], ids=["non_reentrant", "reentrant"])
@pytest.mark.may_fall_back
def test_own_checkpoint_inside_the_model(pair, reentrant):
    class Checkpointed(MLP):
        def inner(self, h):
            return F.dropout(self.middle(self.norm(h)).tanh(), 0.5)

        def forward(self, x):
            h = self.first(x)
            for _ in range(2):
                h = h + checkpoint(self.inner, h, use_reentrant=reentrant)
            return self.last(h)

    twins = pair(Checkpointed(), ROWS)
    twins.step(ROWS)
    twins.step(ROWS)


@pytest.mark.may_run_eagerly
def test_lstm_with_state_carried_between_steps(pair):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.project = nn.Linear(6, 8)
            self.lstm = nn.LSTM(8, 8, num_layers=2, batch_first=True)
            self.head = nn.Linear(8, 3)

        def forward(self, x, state=None):
            h, state = self.lstm(self.project(x).tanh(), state)
            return self.head(h), state

    twins = pair(Tagger(), (2, 5, 6), dtype=torch.float32)

    def scenario(model):
        state, outputs = None, []
        for length in (5, 5, 3):
            output, state = model(batch(model, (2, length, 6)), state)
            loss_of(output).backward()
            state = tuple(part.detach() for part in state)
            outputs.append((output, state))
        return outputs

    twins.check(scenario)


REPARAMETRIZED = {
    "weight_norm": nn.utils.parametrizations.weight_norm,
    "spectral_norm": nn.utils.parametrizations.spectral_norm,
    "spectral_norm_by_hook": nn.utils.spectral_norm,
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
}


@pytest.mark.parametrize("kind", REPARAMETRIZED)
@pytest.mark.settings(dtype="float32", kernels="triton")
def test_reparametrized_weights(pair, kind):
    twins = pair(MLP(), ROWS)
    twins.change(lambda model: REPARAMETRIZED[kind](model.middle))

    def two_forwards(model):  # as a discriminator has; spectral norm's vectors move in each
        loss_of(model(batch(model, ROWS)) - model(batch(model, ROWS))).backward()

    twins.check(two_forwards)
    twins.check(two_forwards)


@pytest.mark.may_run_eagerly
@pytest.mark.parametrize(
    "options", [{"sparse": True}, {"max_norm": 1.0}, {"padding_idx": 1, "scale_grad_by_freq": True}]
)
def test_embedding_options(pair, device, options):
    twins = pair(nn.Sequential(nn.Embedding(9, 6, **options), MLP()))
    twins.check(lambda model: step(model, torch.randint(9, (12,), device=device)))
    assert twins.optimized[0].weight.grad.is_sparse == ("sparse" in options)
    status = memopt.status(twins.optimized)
    assert status.planned_calls or "sparse" in str(status.eager_calls)


def test_python_state_and_buffers_changed_in_forward(pair):
    class Queue(MLP):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(6))
            self.register_buffer("queue", torch.randn(8, 6))

        def forward(self, x):
            y = super().forward(x - self.mean)
            scores = y @ self.queue.clone().T
            self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
            self.queue[:5] = y.detach()
            self.penalty = y.abs().mean()
            return scores

    def scenario(model):
        (loss_of(model(batch(model, ROWS))) + model.penalty).backward()

    twins = pair(Queue(), ROWS)
    twins.check(scenario)
    twins.check(scenario)


@pytest.mark.may_fall_back
def test_gradients_taken_inside_forward(pair):
    class Forces(MLP):
        def forward(self, x):
            x = x.requires_grad_()
            return torch.autograd.grad(super().forward(x).sum(), x, create_graph=True)[0]

    twins = pair(Forces(), ROWS)
    twins.step(ROWS)


@pytest.mark.may_run_eagerly
def test_tensor_hooks_and_retain_grad_inside_forward(pair):
    class Watching(MLP):
        def forward(self, x):
            h = self.first(x).tanh()
            h.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
            self.kept = self.middle(h)
            self.kept.retain_grad()
            return self.last(self.kept)

    pair(Watching(), ROWS).check(lambda model: (step(model, ROWS), model.kept.grad))
