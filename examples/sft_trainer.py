"""TRL's SFTTrainer at its default settings, on Python's own manual. Pass --eager to compare."""

import argparse
import tempfile
from pydoc_data.topics import topics

import datasets
import torch
import transformers
import trl
from torch import nn

import memopt

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"


def network(name: str = PRETRAINED) -> nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def train(model: nn.Module, steps: int, words: int) -> list[float]:
    texts = [" ".join(text.split()[:words]) for text in topics.values()]
    with tempfile.TemporaryDirectory() as folder:
        arguments = trl.SFTConfig(
            folder,
            max_steps=steps,
            use_cpu=not torch.cuda.is_available(),
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        data = datasets.Dataset.from_dict({"text": texts})
        trainer = trl.SFTTrainer(model, arguments, train_dataset=data)
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def savings(model: nn.Module) -> str:
    """As predicted for the backbone. TRL's own head, which works in chunks, runs as it is."""
    status = memopt.status(model)
    plan = max(status.plans, key=lambda plan: plan.eager_peak_bytes)
    ours, eager = plan.peak_bytes / 2**20, plan.eager_peak_bytes / 2**20
    return (
        f"{status.planned_calls} calls planned, {sum(status.eager_calls.values())} eager. "
        f"The backbone needs {ours:.0f} MiB where eager's needs {eager:.0f}: "
        f"{eager - ours:.0f} MiB saved"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--eager", action="store_true")
    parser.add_argument("--model", default=PRETRAINED, help="on the hub, or in a folder")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--words", type=int, default=500, help="to take from each topic")
    options = parser.parse_args()
    model = network(options.model)
    if not options.eager:
        memopt.optimize(model)
    print(train(model, options.steps, options.words))
    if not options.eager:
        print(savings(model))
    if torch.cuda.is_available():
        print(f"The whole job's peak: {torch.cuda.max_memory_allocated() / 2**20:.0f} MiB")
