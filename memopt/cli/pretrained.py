"""A Hugging Face model built from its config alone, with no weights, and a batch for it."""

import inspect
import os
from typing import Any

import torch
from torch import nn

from ..errors import BadInput, MissingPackage, first_line

# For a config that names no class, in turn.
_TASKS = ("CausalLM", "Seq2SeqLM", "MaskedLM", "ImageClassification", "ImageTextToText")
_ROWS, _LENGTH, _IMAGES, _SIDE = 4, 2048, 32, 224
_ADVICE = (
    "Give a name on the Hub, such as hf:Qwen/Qwen3-8B, or a folder with a config.json, of a model "
    "that transformers knows."
)


def build(name: str, dtype: torch.dtype | None) -> nn.Module:
    """On the meta device. Without a dtype it has the config's, or else bfloat16."""
    try:
        import transformers
    except ImportError as error:
        raise MissingPackage(f"hf:{name} needs transformers: pip install transformers") from error
    config = _config(transformers, name)
    for each in (config, config.get_text_config()):
        each.use_cache = False  # as trainers set it
    kinds = (getattr(transformers, each, None) for each in config.architectures or ())
    kind = next(filter(None, kinds), None) or _class_for(transformers, config)
    dtype = dtype or config.dtype or torch.bfloat16
    try:
        with torch.device("meta"):
            return kind._from_config(config, dtype=dtype).train()
    except Exception as error:  # a config may hold anything
        raise BadInput(f"Cannot build hf:{name} from its config: {first_line(error)}") from error


def _config(transformers: Any, name: str) -> Any:
    path = os.path.expanduser(name)
    if os.path.isdir(path) and not os.path.isfile(os.path.join(path, "config.json")):
        raise BadInput(f"The folder {name} has no config.json. Give one that save_pretrained made.")
    if name.startswith((".", "/", "~")) and not os.path.exists(path):
        raise BadInput(f"There is no folder {name}. {_ADVICE}")
    try:
        return transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
    except Exception as error:  # of the network, the file system or the config itself
        cause = first_line(error).partition(". ")[0].rstrip(".")
        raise BadInput(f"Cannot read a config for hf:{name}: {cause}. {_ADVICE}") from error


def _class_for(transformers: Any, config: Any) -> Any:
    for task in (*(f"AutoModelFor{each}" for each in _TASKS), "AutoModel"):
        if type(config) in (known := getattr(transformers, task)._model_mapping):
            found = known[type(config)]
            return found[0] if isinstance(found, tuple) else found
    raise BadInput(f"transformers has no model for a {type(config).__name__}.")


def batch_for(model: Any, shape: tuple[int, ...] | None, trains: bool) -> dict[str, torch.Tensor]:
    """As a trainer's collator makes it, with nothing padded. One number is a length or a side."""
    name, config = model.main_input_name, model.config
    takes = inspect.signature(model.forward).parameters
    classifies = type(model).__name__.endswith(("SequenceClassification", "ImageClassification"))
    if name == "input_ids":
        longest = getattr(config.get_text_config(), "max_position_embeddings", None) or _LENGTH
        shape = shape or (_ROWS, min(_LENGTH, longest))
        shape = (1, *shape) if len(shape) == 1 else shape
        if len(shape) != 2:
            raise BadInput("A language model takes --input-size ROWS,LENGTH, as in 4,2048.")
        batch = {name: _integers(shape), "attention_mask": _integers(shape)}
    else:
        if name == "pixel_values" and len(shape or ()) < 2:
            side = shape[0] if shape else getattr(config, "image_size", _SIDE)
            sides = side if isinstance(side, list | tuple) else (side, side)
            shape = (_IMAGES, getattr(config, "num_channels", 3), *sides)
        if shape is None:
            raise BadInput(f"Give --input-size, the shape of this model's {name}.")
        batch = {name: torch.empty(shape, dtype=model.dtype, device="meta")}
    if "labels" in takes and (trains or config.is_encoder_decoder):
        if classifies:
            batch["labels"] = _integers(shape[:1])
        elif name == "input_ids":
            batch["labels"] = _integers(shape)
        elif config.is_encoder_decoder:
            batch["labels"] = _integers((shape[0], getattr(config, "max_target_positions", 128)))
    return {key: each for key, each in batch.items() if key in takes}


def _integers(shape: tuple[int, ...]) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.long, device="meta")


def with_lora(model: Any, rank: int) -> nn.Module:
    """With an adapter on every linear layer but the head, in the model's own dtype."""
    try:
        import peft
    except ImportError as error:
        raise MissingPackage("--lora needs peft: pip install peft") from error
    config = peft.LoraConfig(r=rank, target_modules="all-linear")
    first = next(model.parameters(), torch.empty(0))
    try:
        with first.device:
            adapted = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
    except ValueError as error:
        raise BadInput(f"--lora finds no linear layer to adapt: {first_line(error)}") from error
    for adapter in (each for each in adapted.parameters() if each.requires_grad):
        adapter.data = adapter.data.to(first.dtype)  # peft leaves those on the meta device as made
    return adapted
