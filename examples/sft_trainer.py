"""TRL's SFTTrainer on Python's own manual, first eagerly and then with memopt.

At TRL's default of 8 rows, most of this small model's memory is its weights, gradients and
optimizer state. With more --rows it is mostly activations.
"""

import argparse
import gc
import itertools
import tempfile
from pydoc_data.topics import topics

import datasets
import torch
import transformers
import trl
from torch import nn

import memopt

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIB = 2**20


def network(name: str = PRETRAINED) -> nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def train(model: nn.Module, steps: int, rows: int, words: int) -> list[float]:
    texts = itertools.cycle(" ".join(text.split()[:words]) for text in topics.values())
    data = datasets.Dataset.from_dict({"text": list(itertools.islice(texts, steps * rows))})
    with tempfile.TemporaryDirectory() as folder:
        arguments = trl.SFTConfig(
            folder,
            max_steps=steps,
            per_device_train_batch_size=rows,
            use_cpu=not torch.cuda.is_available(),
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = trl.SFTTrainer(model, arguments, train_dataset=data)
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def peak_of(model: nn.Module, **settings: int) -> int | None:
    """Train, print the losses, and return the whole job's peak. None if there is no such figure."""
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    try:
        print("Losses:", *(f"{loss:.4f}" for loss in train(model, **settings)))
    except torch.OutOfMemoryError:
        print("Out of memory")
        return None
    return torch.cuda.max_memory_allocated() if torch.cuda.is_available() else None


def savings(model: nn.Module) -> str:
    """As predicted for the backbone. TRL's own head, which works in chunks, runs as it is."""
    status = memopt.status(model)
    plan = max(status.plans, key=lambda plan: plan.eager_peak_bytes)
    ours, eager = plan.peak_bytes / MIB, plan.eager_peak_bytes / MIB
    return (
        f"{status.planned_calls} calls planned, {sum(status.eager_calls.values())} eager. "
        f"The backbone needs {ours:.0f} MiB where eager's needs {eager:.0f}: "
        f"{eager - ours:.0f} MiB saved"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=PRETRAINED, help="on the hub, or in a folder")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rows", type=int, default=8, help="in a batch")
    parser.add_argument("--words", type=int, default=800, help="at most, from each topic")
    settings = vars(parser.parse_args())
    name = settings.pop("model")
    eager = peak_of(network(name), **settings)
    ours = peak_of(model := memopt.optimize(network(name)), **settings)
    print(savings(model))
    if eager and ours:
        print(
            f"The whole job took {ours / MIB:.0f} MiB where eager's took {eager / MIB:.0f}: "
            f"{(eager - ours) / MIB:.0f} MiB saved"
        )
