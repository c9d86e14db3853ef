"""Reading tensor files without running their code."""

import pickle
import re
import warnings
from pathlib import Path
from typing import Any

import torch

from memopt.resnet.extras import require


def read_tensors(path: Path) -> dict[str, Any]:
    """The dict in a `torch.save` or safetensors file, told apart by content."""
    with path.open("rb") as file:
        head = file.read(64)
    if head.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, not the weights: run `git lfs pull`.")
    if path.suffix == ".t7":
        raise ValueError(f"{path} is a Torch7 file: convert it to a PyTorch state dict first.")
    safetensors = head[8:9] == b"{"
    if safetensors:
        require(f"Reading {path}", "safetensors")
    try:
        content = _read_safetensors(path) if safetensors else _read_pickle(path)
    except MemoryError:
        raise
    except Exception as error:  # a damaged file surfaces as any of a dozen types
        refused = re.search(r"GLOBAL ([\w.]+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and refused:
            raise ValueError(
                f"{path} holds a pickled {refused[1]}, which is unsafe to load: "
                "save the model's state_dict() instead."
            ) from error
        raise ValueError(f"{path} is truncated, damaged or not a PyTorch file.") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}, not a state dict.")
    return content


def _read_safetensors(path: Path) -> object:
    from safetensors.torch import load_file

    return load_file(path)


def _read_pickle(path: Path) -> object:
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        return torch.load(file, map_location="cpu", weights_only=True)
