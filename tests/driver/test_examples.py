"""Each example follows eager's losses, in less memory."""

import copy
import runpy

import pytest
import torch
from compare import assert_planned
from driver import launch
from memory import peak_bytes

import memopt


def example(name):
    return runpy.run_path(str(launch.ROOT / "examples" / f"{name}.py"))


def assert_follows_eager(train, eager, device, *, budget, steps, rows, tolerance):
    model = memopt.optimize(copy.deepcopy(eager), budget=budget)
    losses, peaks = [], []
    for each in (model, eager):
        torch.manual_seed(1)
        losses.append(train(each, steps, rows))
    assert losses[0] == pytest.approx(losses[1], rel=tolerance)
    assert losses[1][0] != pytest.approx(losses[1][-1], rel=tolerance)
    for each in (model, eager):
        each.zero_grad()
        peaks.append(peak_bytes(lambda each=each: train(each, 1, rows), device))
    # The data and the optimizer come on top of both, so it is the saving that is compared.
    step = memopt.status(model).plans[-1].eager_peak_bytes
    assert peaks[1] - peaks[0] >= (0.97 - budget) * step
    assert step >= 0.75 * peaks[1] or peaks[0] <= budget * peaks[1]  # `step` has no workspaces
    assert_planned(model)


def test_grad_scaler(device):
    script, rows = example("grad_scaler"), 1 << (16 if device.type == "cuda" else 10)
    options = {"budget": 0.5, "steps": 8, "rows": rows, "tolerance": 5e-3}
    assert_follows_eager(script["train"], script["network"]().to(device), device, **options)


def test_lightning(device):
    pytest.importorskip("lightning")
    script, rows = example("lightning_trainer"), 512 if device.type == "cuda" else 16
    options = {"budget": 0.6, "steps": 4, "rows": rows, "tolerance": 1e-3}
    assert_follows_eager(script["train"], script["network"](), device, **options)


@pytest.mark.parametrize(
    "weights",
    [
        pytest.param("random", marks=pytest.mark.gpu),
        pytest.param("hub", marks=pytest.mark.pretrained),
    ],
)
def test_lora(device, weights, tmp_path):
    pytest.importorskip("peft")
    import transformers

    script, rows = example("lora_trainer"), 1
    name = script["PRETRAINED"]
    if weights == "random":
        sizes = {"n_embd": 64, "n_layer": 2, "n_head": 2, "vocab_size": 512}
        config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
        transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
        name, rows = tmp_path, 256
    options = {"budget": 0.6, "steps": 2, "rows": rows, "tolerance": 1e-4}
    assert_follows_eager(script["train"], script["network"](name).to(device), device, **options)


@pytest.mark.pretrained
def test_sft(device, tmp_path):
    """With the real tokenizer and text, but a small model: a CPU is slow in bfloat16."""
    pytest.importorskip("trl")
    import transformers

    script = example("sft_trainer")
    sizes = {"hidden_size": 16, "intermediate_size": 512, "num_hidden_layers": 1, "head_dim": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.AutoConfig.from_pretrained(script["PRETRAINED"], **sizes, **heads)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(script["PRETRAINED"]).save_pretrained(tmp_path)
    eager, model = script["network"](tmp_path), memopt.optimize(script["network"](tmp_path))
    losses = [script["train"](each, steps=2, rows=8, words=8) for each in (model, eager)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    assert_planned(model)
    assert script["savings"](model).startswith("2 calls planned, 0 eager")
