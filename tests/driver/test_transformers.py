"""Hugging Face's models, and the wrappers that accelerate puts around `forward`."""

import pytest
import torch
from compare import assert_planned
from driver.twins import MLP, ROWS, batch, loss_of, step

import memopt

transformers = pytest.importorskip("transformers")

SMALL = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def language_model(kind):
    wide = {} if kind == "gpt2" else {"intermediate_size": 32}
    config = transformers.AutoConfig.for_model(
        kind, **SMALL, **wide, bos_token_id=1, eos_token_id=2
    )
    head = "MaskedLM" if kind == "bert" else "CausalLM"
    return getattr(transformers, f"AutoModelFor{head}").from_config(config).train()


def tokens(device, *lengths):
    ids = torch.randint(3, 32, (len(lengths), 6), device=device)
    mask = (torch.arange(6) < torch.tensor(lengths)[:, None]).long().to(device)
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


@pytest.mark.parametrize("kind", ["gpt2", "bert", "llama"])
def test_training_with_masks_and_hidden_states(pair, device, kind):
    def scenario(model, *lengths):
        model.zero_grad()
        output = model(**tokens(device, *lengths), output_hidden_states=True)
        (output.loss + loss_of(output.hidden_states[0])).backward()
        return type(output), output.loss, output.logits, output.hidden_states

    twins = pair(language_model(kind), kernels="auto")
    for lengths in ((6, 3), (2, 5)):
        twins.check(lambda model, lengths=lengths: scenario(model, *lengths), tolerance=1e-4)


@pytest.mark.may_fall_back
def test_generate_plans_its_prompt_and_not_every_token(pair, device):
    def scenario(model):
        lengths = {"min_new_tokens": 8, "max_new_tokens": 8}
        options = {"do_sample": True, "output_logits": True, "return_dict_in_generate": True}
        prompt = tokens(device, 6, 6)["input_ids"]
        output = model.generate(prompt, **lengths, **options, pad_token_id=0)
        return output.sequences, output.logits

    twins = pair(language_model("gpt2").eval(), kernels="auto")
    for _ in range(2):  # each has its own cache
        twins.check(scenario)
    status = memopt.status(twins.optimized)
    assert (status.planned_calls, len(status.plans), status.planned_share) == (2, 1, 1)
    ((reason, count),) = status.eager_calls.items()
    assert "cache" in reason and count == 14


@pytest.mark.parametrize("order", ["optimize first", "prepare first"])
def test_accelerate_wraps_forward_for_mixed_precision(device, order):
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)  # it is a singleton
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=device.type == "cpu")
    try:
        eager, model = accelerator.prepare(MLP()), MLP()
        model.load_state_dict(eager.state_dict())
        if order == "optimize first":
            model = accelerator.prepare(memopt.optimize(model))
        else:
            model = memopt.optimize(accelerator.prepare(model))
        x = batch(model, ROWS)
        torch.testing.assert_close(step(model, x), step(eager, x), rtol=0.03, atol=0.03)
        accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        accelerator.unwrap_model(eager, keep_fp32_wrapper=False)
        assert_planned(model)
        planned = memopt.status(model).planned_calls
        torch.testing.assert_close(step(model, x), step(eager, x))
        assert memopt.status(model).planned_calls == planned + 1
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
