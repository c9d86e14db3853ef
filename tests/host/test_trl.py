"""TRL's trainers under a cap. They call the backbone, and compute the head themselves."""

import pytest
import torch
from compare import assert_planned
from driver.test_trl import trainer_for, transformers
from host.capped import CAP, WIDTH, assert_like_resident, on_host, read_files_elsewhere

import memopt


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_training_and_resuming(kind, tmp_path, monkeypatch):
    """The head is tied under one trainer. Under the other it is on the host, and in no plan."""
    monkeypatch.setattr("trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE", WIDTH)
    read_files_elsewhere(monkeypatch)
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=2 * WIDTH,
        num_hidden_layers=2,
        tie_word_embeddings=kind == "SFT",
        **sizes,
    )
    start = transformers.LlamaForCausalLM(config)
    settings = {"optim": "adamw_torch", "learning_rate": 1e-3, "adam_epsilon": 1e-5}
    settings |= {"save_strategy": "steps", "save_steps": 1}
    settings |= {"precompute_ref_log_probs": True} if kind == "DPO" else {}

    def scenario(model):
        folder = tmp_path / str(memopt.status(model).optimized)
        trainer = trainer_for(kind, model, folder, **settings)
        runs = trainer.train(), trainer.train(str(folder / "checkpoint-1"))
        return [each.training_loss for each in runs]

    ours = assert_like_resident(scenario, start, CAP * 4 // 3)
    assert_planned(ours)
    assert len(on_host(ours)) > 8
