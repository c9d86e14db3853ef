"""Reading tensor files without running their code."""

import pickle
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from ..errors import BadInput
from .extras import require
from .salvage import Foreign, UnsafeObject, salvage_stream, salvage_zip

_ZIP = b"PK\3\4"
_STREAM_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
_ADVICE = "save the model's state_dict() with torch.save instead"


def read_tensors(path: Path) -> dict[str, Any]:
    """The dict in a `torch.save` or safetensors file, told apart by content."""
    with path.open("rb") as file:
        head = file.read(512)
    if problem := _other_format(path, head):
        raise BadInput(f"{path} is {problem}.")
    if _is_safetensors(head):
        require(f"Reading {path}", "safetensors")
    try:
        content = _read(path, head)
    except MemoryError:
        raise
    except UnsafeObject as error:
        raise unsafe(path, str(error)) from error
    except Exception as error:  # a damaged file surfaces as any of a dozen types
        raise BadInput(f"{path} is truncated or damaged.") from error
    if isinstance(content, Foreign) and not content:
        raise unsafe(path, content.origin)
    if not isinstance(content, dict):
        raise BadInput(f"{path} holds a {type(content).__name__}, not a state dict.")
    return content


def unsafe(path: Path, origin: str) -> BadInput:
    return BadInput(f"{path} holds a pickled {origin}, which is unsafe to load: {_ADVICE}.")


def _is_safetensors(head: bytes) -> bool:
    return head[4:9] == b"\0\0\0\0{"  # eight bytes give the length of a JSON header


def _other_format(path: Path, head: bytes) -> str | None:
    """What the file is, if it is nothing that `read_tensors` reads."""
    if head.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not the weights: run `git lfs pull`"
    if path.suffix == ".t7":
        return "a Torch7 file: convert it to a PyTorch state dict first"
    if head.startswith(_ZIP):
        return _other_archive(path)
    if len(head) < 16 or _is_safetensors(head) or _STREAM_MAGIC in head[:32]:
        return None
    if head[257:262] == b"ustar":
        return f"a tar archive, as the first PyTorch releases wrote: {_ADVICE}"
    if head.startswith(b"\x80"):
        return f"a plain pickle (protocol {head[1]}), which is unsafe to load: {_ADVICE}"
    return "not a PyTorch file or a safetensors file"


def _other_archive(path: Path) -> str | None:
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.partition("/")[2] for name in archive.namelist()}
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return None
    if "constants.pkl" in names:
        return f"a TorchScript archive, which holds code: {_ADVICE}"
    if "archive_format" in names:
        return f"a torch.export archive, which holds code: {_ADVICE}"
    return None if "data.pkl" in names else "a zip archive, but not one that torch.save wrote"


def _read(path: Path, head: bytes) -> object:
    if _is_safetensors(head):
        from safetensors.torch import load_file

        return load_file(path)
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            file.seek(0)
        return salvage_zip(zipfile.ZipFile(file)) if head.startswith(_ZIP) else salvage_stream(file)
