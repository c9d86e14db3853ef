"""A prediction captures one of many like layers. It must come out as if it had captured all."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, noop_context_fn

import memopt
from memopt.capture.like_layers import Copier


class Layer(nn.Module):
    def __init__(self, hidden=96):
        super().__init__()
        self.up, self.down = nn.Linear(32, hidden), nn.Linear(hidden, 32)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Leaky(Layer):
    """It hands a second result on, behind its caller's back."""

    def forward(self, x):
        self.hidden = self.up(x).tanh()
        return x + self.down(self.hidden)


class Breaking(Layer):
    def forward(self, x):
        torch._dynamo.graph_break()
        return super().forward(x)


class Stack(nn.Sequential):
    def forward(self, x):
        return super().forward(x).sum() + sum(getattr(each, "hidden", x).sum() for each in self)


class Checkpointing(Layer):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Checkpointed(nn.Sequential):
    def __init__(self, **settings):
        super().__init__(*(Layer() for _ in range(7)))
        self.settings = settings

    def forward(self, x):
        for layer in self:
            x = checkpoint(layer, x, use_reentrant=False, **self.settings)
        return x.sum()


def mixed():
    return Stack(*(Layer(160 if number == 3 else 96) for number in range(8)))


def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 512}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, num_hidden_layers=6, use_cache=False)
    return transformers.LlamaForCausalLM(config)


@pytest.mark.parametrize(
    ("build", "copies"),
    [
        (mixed, True),
        (llama, True),
        (Checkpointed, True),
        (lambda: Checkpointed(context_fn=noop_context_fn), False),
        (lambda: Stack(*(Checkpointing() for _ in range(7))), True),
        (lambda: Stack(*(Leaky() for _ in range(7))), False),
        (lambda: Stack(*(Breaking() for _ in range(7))), False),
    ],
)
def test_copied_layers_change_nothing(build, copies, monkeypatch):
    model, copied, expanded = build(), [], Copier.expanded

    def predict():
        return memopt.profile(model, (64, 32), card="H100")

    def spy(*args):
        copied.append(result := expanded(*args))
        return result

    monkeypatch.setattr(Copier, "expanded", spy)
    monkeypatch.setattr("memopt.report.profiling._QUICK_CURVE", 0)
    quick = predict()
    monkeypatch.setattr("memopt.report.likeness._FEWEST", 100)
    whole = predict()
    assert len(copied) == copies
    assert quick.memopt.trace == whole.memopt.trace and quick.job == whole.job
    assert quick.decisions == whole.decisions and quick.modules == whole.modules
