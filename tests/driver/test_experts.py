"""Mixtures of experts."""

import copy

import pytest
import torch
from driver.lengths import check_lengths, planned_ops, tokens

import memopt
from memopt.capture.grouped import grouped_mm

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")

WIDTH, INNER, CHOSEN = 32, 128, 2
SMALL = {
    "vocab_size": 32,
    "hidden_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": CHOSEN,
    "use_cache": False,
}


def twins(kind, device, dtype, **changes):
    if kind == "mixtral":
        sizes = {"num_local_experts": 4, "intermediate_size": INNER}
    else:
        sizes = {"num_experts": 4, "moe_intermediate_size": INNER}
    config = transformers.AutoConfig.for_model(kind, **SMALL | sizes | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(device).train()
    return model, copy.deepcopy(model)


def products(model):
    return [each for each in planned_ops(model) if each.op.name == "grouped_mm"]


def test_float32_experts_at_changing_lengths(optimize, device):
    eager, model = twins("mixtral", device, torch.float32)
    check_lengths(eager, optimize(model), tokens(device), (124, 100, 72), 0.6)
    assert any(each.recomputed for each in products(model))


def test_bfloat16_experts_at_changing_lengths(optimize, device):
    eager, model = twins("qwen3_moe", device, torch.bfloat16)
    check_lengths(eager, optimize(model), tokens(device), (124, 100, 72), 0.75, tolerance=3e-2)
    again = {each.op.name for each in planned_ops(model) if each.recomputed}
    assert "grouped_mm" in again and not again & {"topk", "sort"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_products_are_priced_and_frozen_experts_get_no_gradient(device, dtype):
    _, model = twins("mixtral", device, dtype, num_hidden_layers=1)
    model.model.layers[0].mlp.experts.down_proj.requires_grad_(False)
    memopt.optimize(model, example_kwargs=tokens(device)(32))
    ops = [each.op for each in products(model) if not each.recomputed]
    down = 2 * (4 * 32 * CHOSEN) * WIDTH * INNER
    # Gate and up are one product, twice as wide, and it alone has a gradient for its weights.
    assert sorted(op.kind.flops(op) for op in ops) == [down] * 2 + [2 * down] * 3


@pytest.mark.parametrize("transposed", [False, True])
def test_the_grouped_product_with_an_idle_expert_and_spare_rows(device, transposed):
    options = {"dtype": torch.float64, "device": device}
    x, weights = torch.randn(7, 3, **options), torch.randn(3, 3, 3, **options)
    weights = weights.mT if transposed else weights
    ends = torch.tensor([2, 2, 6], dtype=torch.int32, device=device)
    expected = torch.cat([x[:2] @ weights[0], x[2:6] @ weights[2], 0 * x[6:]])
    torch.testing.assert_close(grouped_mm(x, weights, ends), expected)
    inputs = x.requires_grad_(), weights.requires_grad_(), ends
    assert torch.autograd.gradcheck(grouped_mm, inputs)
    assert torch.autograd.gradgradcheck(grouped_mm, inputs)
