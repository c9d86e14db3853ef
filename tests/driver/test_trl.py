"""TRL's trainers, which replace `forward` with one that calls the backbone."""

import copy

import pytest
import torch
from compare import assert_planned
from driver.twins import assert_same

import memopt

trl, datasets, tokenizers, transformers = map(
    pytest.importorskip, ("trl", "datasets", "tokenizers", "transformers")
)

WORDS = ["<pad>", "<end>", *"abcdef"]
DATA = {
    "SFT": {"text": ["a b c d e", "f e d", "c a f e b", "b e d"]},
    "DPO": {"prompt": ["a ", "b "] * 2, "chosen": ["c d e"] * 4, "rejected": ["f a", "e e"] * 2},
    "GRPO": {"prompt": ["a b c", "f e d"]},
}


def tokenizer():
    model = tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>")
    words = tokenizers.Tokenizer(model)
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>"
    )


def reward(completion_ids, **_):
    return [float(sum(ids)) for ids in completion_ids]


def trainer_for(kind, model, folder, **changes):
    settings, others = {"optim": "sgd", "learning_rate": 0.1, "save_strategy": "no"} | changes, {}
    if kind == "GRPO":
        settings |= {"num_generations": 4, "max_completion_length": 3}
        others = {"reward_funcs": reward}
    if kind == "DPO" and "precompute_ref_log_probs" not in settings:
        others = {"ref_model": memopt.restore(copy.deepcopy(model))}
    arguments = getattr(trl, f"{kind}Config")(
        folder,
        max_steps=2,
        per_device_train_batch_size=4,
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
        **settings,
    )
    data = datasets.Dataset.from_dict(DATA[kind])
    return getattr(trl, f"{kind}Trainer")(
        model, args=arguments, train_dataset=data, processing_class=tokenizer(), **others
    )


@pytest.mark.filterwarnings("error:(?!.*decoding):memopt.MemoptWarning")
@pytest.mark.filterwarnings("ignore:.*decoding:memopt.MemoptWarning")
@pytest.mark.parametrize(
    ("kind", "first"), [("SFT", "trainer"), ("DPO", "optimize"), ("GRPO", "optimize")]
)
def test_training_follows_eager_with_every_step_planned(device, tmp_path, kind, first):
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(WORDS), num_hidden_layers=1, **sizes)
    eager = transformers.LlamaForCausalLM(config).to(device)
    model, start = copy.deepcopy(eager), eager.model.norm.weight.detach().clone()
    expected = trainer_for(kind, eager, tmp_path).train().training_loss

    trainer = trainer_for(kind, memopt.optimize(model) if first == "optimize" else model, tmp_path)
    if first == "trainer":
        memopt.optimize(trainer.model)
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-4, abs=1e-6)
    assert_same(model.state_dict(), eager.state_dict())
    assert not torch.equal(model.model.norm.weight, start)
    status = memopt.status(model)
    assert status.planned_share > 0.9
    if kind == "GRPO":  # each step also generates: its prompt is planned
        assert status.planned_calls == 4 and all("decoding" in each for each in status.eager_calls)
    else:
        assert_planned(model)
        assert status.planned_calls == 2
