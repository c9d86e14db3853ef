"""Language models and their trainers under a cap."""

import copy

import pytest
import torch
from compare import assert_planned, step_names
from driver.test_quantised import Adapted, four_bit, torchao
from host.capped import (
    CAP,
    DEVICE,
    WIDTH,
    assert_like_resident,
    capped,
    on_host,
    read_files_elsewhere,
)

import memopt
from memopt.driver.moving import weights_of
from memopt.host import blocks

transformers = pytest.importorskip("transformers")


def llama(vocabulary=64, width=WIDTH):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 2 * WIDTH, "num_hidden_layers": 3}
    config = transformers.LlamaConfig(
        vocab_size=vocabulary, num_attention_heads=2, use_cache=False, **sizes
    )
    return transformers.LlamaForCausalLM(config)


def tokens(length):
    return torch.randint(64, (2, length), generator=torch.Generator().manual_seed(length))


def test_the_trainer_resumes_and_then_the_model_generates_and_is_saved(tmp_path, monkeypatch):
    read_files_elsewhere(monkeypatch)

    def trainer(model, folder):
        rows = [{"input_ids": row, "labels": row} for row in tokens(64).view(16, 8)]
        settings = {"max_steps": 2, "gradient_accumulation_steps": 2, "adam_epsilon": 1e-5}
        settings |= {"per_device_train_batch_size": 2, "report_to": "none", "save_steps": 1}
        arguments = transformers.TrainingArguments(str(folder), learning_rate=1e-3, **settings)
        return transformers.Trainer(model, arguments, train_dataset=rows)

    def scenario(model):
        folder = tmp_path / str(memopt.status(model).optimized)
        losses = [trainer(model, folder).train().training_loss]
        first = model.lm_head.weight[0, :4].tolist()
        losses += [trainer(model, folder).train(str(folder / "checkpoint-1")).training_loss]
        assert model.lm_head.weight[0, :4].tolist() == pytest.approx(first, rel=1e-4)
        made = model.eval().generate(tokens(4).to(DEVICE), max_new_tokens=2, do_sample=False)
        return [*losses, *made.flatten().tolist()]

    ours = assert_like_resident(scenario, llama())
    assert on_host(ours) and memopt.status(ours).planned_calls == 8
    ours.save_pretrained(tmp_path / "model")
    loaded = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "model").to(DEVICE)
    torch.testing.assert_close(loaded.state_dict(), ours.state_dict(), rtol=0, atol=0)


def test_unread_logits_wait_on_the_host_and_outlive_the_step():
    eager, ids = llama(24 * WIDTH, WIDTH // 2).to(DEVICE), tokens(WIDTH * 3 // 4).to(DEVICE)
    ours, logits = capped(copy.deepcopy(eager), 4 * CAP), []
    for model in (eager, ours):
        (output := model(ids, labels=ids)).loss.backward()
        torch.optim.SGD(model.parameters(), 1.0).step()
        logits.append(output.logits.detach().cpu())
    torch.testing.assert_close(*logits, rtol=1e-3, atol=1e-3)
    ops = (each.op for each in memopt.status(ours).plans[-1].schedule.instructions)
    assert any(op.name == "kept" and op.writes[0].device != DEVICE for op in ops)
    assert_planned(ours)


@pytest.mark.parametrize("linear", [four_bit, lambda: torchao("Int8WeightOnlyConfig")])
def test_quantised_weights_stream(linear):
    def build():
        return Adapted(linear(), WIDTH, depth=10)

    x, results = torch.randn(1, 4, WIDTH, device=DEVICE), []
    for model in (
        build().to(DEVICE),
        ours := capped(build(), CAP * 2 // 3 if linear is not four_bit else CAP),
    ):
        (loss := model(x)).backward()
        results.append([loss, model.norms[0].weight.grad])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    assert any(map(blocks.on_host, weights_of(ours))) and "fetch" in step_names(ours)
    assert_planned(ours)
