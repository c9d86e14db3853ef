"""Families of language models, fine-tuned in full, with LoRA, and with LoRA on 4-bit weights."""

import copy

import pytest
import torch
from compare import assert_planned
from memory import peak_bytes

import memopt
from memopt.plan import search

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

SIZES = {"vocab_size": 2048, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "use_cache": False}
GATED = {"intermediate_size": 128, "num_key_value_heads": 1, "head_dim": 32}
FAMILIES = {
    "llama": GATED,
    "mistral": GATED | {"sliding_window": 48},
    "qwen3": GATED | {"tie_word_embeddings": True},
    "gemma2": GATED,  # it caps its logits
    "phi3": {"intermediate_size": 128},
    "gpt2": {},  # it has dropout
}


def tuned(family, method, device, folder):
    config = transformers.AutoConfig.for_model(family, **SIZES, **TOKENS, **FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config)
    if method == "qlora":
        pytest.importorskip("bitsandbytes")
        model.save_pretrained(folder)
        bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = model.from_pretrained(folder, quantization_config=bits, device_map=device.type)
        model = peft.prepare_model_for_kbit_training(model, family == "llama")  # checkpoints
    if method != "full":
        options = {"target_modules": "all-linear", "fan_in_fan_out": family == "gpt2"}
        model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **options))
    return model.to(device).train()


@pytest.mark.parametrize("method", ["full", "lora", "qlora"])
@pytest.mark.parametrize("family", FAMILIES)
def test_numbers_coverage_and_peak(device, tmp_path, monkeypatch, family, method):
    monkeypatch.setattr(search, "SLOWEST", 30)  # on a GPU, so small a model is all launches
    eager = tuned(family, method, device, tmp_path)
    ours = memopt.optimize(copy.deepcopy(eager), budget=0.35)
    ids = torch.randint(2, 2048, (8, 96), device=device)
    mask = torch.arange(96, device=device) < torch.randint(9, 96, (8, 1), device=device)

    def step(model):
        torch.manual_seed(0)
        model.zero_grad()
        loss = model(ids, attention_mask=mask.long(), labels=ids.masked_fill(~mask, -100)).loss
        loss.backward()
        return loss

    losses = [step(model) for model in (ours, eager)]
    torch.testing.assert_close(*losses, rtol=1e-4, atol=0)
    gradients = [
        torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
        for model in (ours, eager)
    ]
    assert torch.dist(*gradients) < 1e-3 * gradients[1].norm()
    assert_planned(ours)
    for model in (ours, eager):
        model.zero_grad()
    peaks = [peak_bytes(lambda model=model: step(model), device) for model in (ours, eager)]
    assert len(memopt.status(ours).plans) == 1
    assert peaks[0] <= 0.36 * peaks[1]
