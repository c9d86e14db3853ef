"""A repeated block is traced once, and the joint graph is the one that tracing each would give."""

import copy
import re
from collections import Counter

import pytest
import torch
from compare import assert_planned, observe
from torch import fx, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import memopt
from memopt.capture import joint
from memopt.capture.blocks import find, interpreter
from memopt.compat.operators import is_view
from memopt.compat.recording import expression
from memopt.compat.symbolic import NUMBERS
from memopt.driver import graph

DEPTH = 3


def listing(traced):
    """All that lowering reads, with numbers for names and storages, and formulas for sizes."""
    names, homes, lines = {}, {}, []

    def describe(value):
        if not isinstance(value, torch.Tensor):
            return value
        home = homes.setdefault(value.untyped_storage(), len(homes))
        return home, value.dtype, value.shape, value.stride(), value.storage_offset()

    for node in traced.module.graph.nodes:
        if node.target is torch.ops.aten.detach.default and node not in traced.outputs:
            names[node] = names[node.args[0]]  # those that keep dead values come in another order
            continue
        value = node.meta.get("val")
        names[node] = expression(value) if isinstance(value, NUMBERS) else f"%{len(lines)}"
        if node.op == "call_function" and not isinstance(value, NUMBERS):
            call = node.target, fx.map_arg((node.args, node.kwargs), names.get)
            tags = [node.meta.get(name) for name in ("partitioner_tag", "recompute")]
            source = traced.origins[node], node.meta.get("source_fn_stack")
            if is_view(node.target) or node.target is torch.ops.memopt.arrives.default:
                source = ()  # a flat trace gives these whichever it saw last
            elif re.search("autograd[._]function", str(source)):
                source = source[0], None  # only a flat trace names the functions inside
            lines.append(str((call, fx.node.map_aggregate(value, describe), tags, source)))
        elif node.op == "placeholder" and not isinstance(value, NUMBERS):
            lines.append(str(describe(value)))
    ends = (traced.outputs, dict(traced.gradients), dict(traced.tangents))
    return [*lines, str((fx.map_arg(ends, names.get), traced.results, traced.updates))]


@pytest.fixture
def shared(monkeypatch):
    """Checks each graph against its flat trace. Lists how often each template was copied."""
    uses, splice = [], interpreter.splice

    def counting(exported, stand_ins):
        uses.extend(Counter(each.template for each in stand_ins).values())
        return splice(exported, stand_ins)

    def both(*args):
        ours = joint.trace(*args)
        with monkeypatch.context() as patch:
            patch.setattr(interpreter, "repeated_blocks", lambda graph: {})
            pairs.append((listing(ours), listing(joint.trace(*args))))
        return ours

    pairs = []
    monkeypatch.setattr(interpreter, "splice", counting)
    monkeypatch.setattr(graph, "trace", both)
    yield uses
    assert pairs
    for ours, flat in pairs:
        assert ours == flat


class Layer(nn.Module):
    def __init__(self, body, index):
        super().__init__()
        self.body, self.index, self.linear = body, index, nn.Linear(6, 6)
        self.register_buffer("state", torch.ones(6))

    def forward(self, *inputs):
        return self.body(self, *inputs)


def plain(layer, x):
    return x + layer.linear(x).tanh() * layer.state


def chain(layers, x):
    for layer in layers:
        x = layer(x)
    return x


class Stack(nn.Module):
    def __init__(self, body, loop):
        super().__init__()
        self.layers, self.loop = nn.ModuleList(Layer(body, n) for n in range(DEPTH)), loop

    def forward(self, x):
        return self.loop(self.layers, x)


def assert_like_eager(model, device, run=lambda model, x: observe(model, [x])):
    model, x = model.to(device).double(), torch.randn(6, 6, device=device).double()
    ours = memopt.optimize(copy.deepcopy(model), kernels="torch")

    def outcome(model):
        torch.manual_seed(1)
        return run(model, x), torch.rand(4, device=device)

    torch.testing.assert_close(outcome(ours), outcome(model))
    assert_planned(ours)


def noisy(layer, x):
    torch.rand_like(x)  # dead, but it moves the generator on
    return F.dropout(plain(layer, x), 0.5) * torch.tensor(0.5, device=x.device)


def with_feature(layer, x):
    feature = layer.linear(x).sin()
    return x + feature.cos() * feature.sign(), feature


def with_side_branch(layer, x):
    return x.sin() * 2, layer.linear(x).cos()


def collecting(layers, x):
    features = []
    for layer in layers:
        x, feature = layer(x)
        features.append(feature)
    return x, *features


def detaching(layers, x):
    y, *features = collecting(layers, x)
    return y * sum(feature.detach() for feature in features)


def with_context(layers, x):
    context = x.cos()
    for layer in layers:
        x = layer(x, context)
    return x * context


def transposing(layers, x):
    for layer in layers:
        x = layer(x).t() if layer.index == 1 else layer(x)
    return x.sum()


def overwriting(layers, x):
    for layer in layers:
        x = layer(x).relu_() if layer.index == 1 else layer(x)
    return x


def writing_after(layers, x):
    y = chain(layers, x)
    layers[0].state.data.mul_(2)
    return y


def partly_frozen(layers, x):
    with torch.no_grad():
        y = layers[0](x)
    return chain(layers[1:], x) * y


def with_frozen_part(layer, x):
    with torch.no_grad():
        scale = x.cos()
    return plain(layer, x) * scale


def with_autocast(layer, x):
    with torch.autocast(x.device.type, enabled=False):
        return plain(layer, x)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor):
        context.factor = factor
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.factor, None


CASES = {  # a layer's body, the loop over the layers, and the copies made of each template
    "plain": (plain, chain, [3]),
    "random": (noisy, chain, [3]),
    "features": (with_feature, collecting, [3]),
    "shared input": (lambda m, x, c: plain(m, x * c) + c.sin() * c, with_context, [3]),
    "shared weights": (plain, lambda layers, x: chain([layers[0]] * 3, x), [3]),
    "other strides": (plain, transposing, [2, 1]),
    "other constant": (lambda m, x: plain(m, x) * (2.0, 3.0, 2.0)[m.index], chain, [2]),
    "other zero": (lambda m, x: plain(m, x).copysign((0.0, -0.0, 0.0)[m.index]), chain, [2]),
    "other grad mode": (plain, partly_frozen, [2]),
    "writes inside": (lambda m, x: plain(m, x).mul_(2).relu_(), chain, [3]),
    "output written": (plain, overwriting, [2]),
    "input written later": (plain, writing_after, [2]),
    "writes a buffer": (lambda m, x: x.sin() * m.linear(x) + m.state.add_(1), chain, []),
    "writes data": (lambda m, x: x.sin() * m.linear(x) + m.state.data.mul_(2), chain, []),
    "writes its input": (lambda m, x: plain(m, x.mul_(2)), lambda ms, x: chain(ms, x + 1), []),
    "gives a view": (lambda m, x: plain(m, x).t(), chain, []),
    "gives its input": (lambda m, x: (plain(m, x), x.contiguous()), collecting, []),
    "gives an alias": (lambda m, x: (plain(m, x), x.detach()), collecting, []),
    "gives one twice": (lambda m, x: (y := plain(m, x), y.detach()), collecting, []),
    "grad mode inside": (with_frozen_part, chain, []),
    "autocast inside": (with_autocast, chain, []),
    "custom Function": (lambda m, x: Reverse.apply(plain(m, x)), chain, [3]),
    "other backward": (lambda m, x: Scale.apply(plain(m, x), (2, 3, 2)[m.index]), chain, [2]),
    "checkpoint": (lambda m, x: checkpoint(plain, m, x, use_reentrant=False), chain, [3]),
    "no gradient": (with_side_branch, detaching, []),
    "no gradient, nor needed": (with_feature, detaching, [3]),
}


@pytest.mark.parametrize("case", CASES)
def test_blocks_are_shared_only_where_that_changes_nothing(device, shared, monkeypatch, case):
    monkeypatch.setattr(find, "_FEWEST_NODES", 3)
    body, loop, uses = CASES[case]
    assert_like_eager(Stack(body, loop), device)
    assert shared == uses


def test_a_hook_on_a_feature_sees_what_its_block_sends_back(device, shared, monkeypatch):
    def run(model, x):
        y, *features = model(x)
        features[1].register_hook(lambda gradient: gradient * 3)
        return torch.autograd.grad(y.sum(), [features[0], *model.parameters()])

    monkeypatch.setattr(find, "_FEWEST_NODES", 3)
    assert_like_eager(Stack(with_feature, collecting), device, run)
    assert shared == [2]  # the first layer's input needs no gradient


def test_inference(device, shared, monkeypatch):
    monkeypatch.setattr(find, "_FEWEST_NODES", 3)
    for mode in (torch.no_grad(), torch.inference_mode()):
        assert_like_eager(Stack(noisy, chain), device, mode(lambda model, x: model(x)))
    assert shared == [3, 3]


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_transformers_share_their_layers(device, shared, kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=32, num_hidden_layers=2, **sizes)
    head = "MaskedLM" if kind == "bert" else "CausalLM"
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config).to(device).train()
    ids = torch.randint(3, 32, (2, 6), device=device)

    def run(model):
        torch.manual_seed(1)
        with torch.autocast(device.type, torch.bfloat16, enabled=kind == "llama"):
            loss = model(ids, attention_mask=(ids > 5).long(), labels=ids).loss
        loss.backward()
        return loss, [p.grad for p in model.parameters()], torch.rand(4, device=device)

    ours = memopt.optimize(copy.deepcopy(model), kernels="torch")
    tolerance = 1e-2 if kind == "llama" else 1e-5
    torch.testing.assert_close(run(ours), run(model), rtol=tolerance, atol=tolerance)
    assert_planned(ours)
    assert shared[0] == 2
