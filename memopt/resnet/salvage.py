"""The tensors of a `torch.save` file that `weights_only` refuses.

Training scripts save their arguments, NumPy scalars and much else beside the weights, and some use
a newer pickle protocol. Nothing that such a file names is imported or called here: tensors are
rebuilt from their bytes, and every other object becomes an inert `Foreign`.
"""

import pickle
import re
import sys
import zipfile
from collections import OrderedDict
from typing import IO, Any

import torch
from torch import Tensor

_STORAGE = re.compile("(Double|Float|Half|BFloat16|Long|Int|Short|Char|Byte|Bool)Storage")
# Harmless here too, but no training script saves these, and the file's owner should know.
_ALARMING_MODULES = ("os", "posix", "nt", "sys", "subprocess")
_ALARMING_NAMES = ("eval", "exec")


class UnsafeObject(Exception):
    """The message is the object's qualified name."""


class Foreign(dict[Any, Any]):
    """Stands for a pickled object. It keeps the items of a mapping, and drops all else."""

    origin = "object"
    __hash__ = object.__hash__  # type: ignore[assignment]

    def _ignore(self, *args: object, **kwargs: object) -> None:
        pass

    __init__ = __setstate__ = append = extend = add = _ignore

    def __call__(self, *args: object) -> "Foreign":
        return Foreign()


class _Unpickler(pickle._Unpickler):  # the C one sizes its memo by a number in the file
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")
        self.storages: dict[str, Tensor] = {}  # to be filled once the pickle is read

    def find_class(self, module: str, name: str) -> Any:
        if module in _ALARMING_MODULES or name in _ALARMING_NAMES:
            raise UnsafeObject(f"{module}.{name}")
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch" | "torch.cuda", _ if _STORAGE.fullmatch(name):
                return getattr(torch, name).dtype
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *args: _tensor(*args)  # a file may set attributes on what it gets
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda data, *_: data
        return type("Foreign", (Foreign,), {"origin": f"{module}.{name}"})

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] == "module":  # the old format keeps a module's source beside its class
            return pid[1]
        _, dtype, key, _, count, *view = pid
        if not isinstance(dtype, torch.dtype) or any(view):
            raise UnsafeObject(getattr(dtype, "origin", "view of a storage"))
        if key not in self.storages:
            self.storages[key] = torch.empty(count, dtype=dtype, device="cpu")
        return self.storages[key]


def _tensor(storage: Tensor, offset: int, shape: Any, strides: Any, *rest: Any) -> Any:
    lazily_negated = any(rest[2:])
    return Foreign() if lazily_negated else Tensor.as_strided(storage, shape, strides, offset)


def _fill(storage: Tensor, file: Any) -> None:
    if storage.nbytes and file.readinto(storage.view(torch.uint8).numpy()) != storage.nbytes:
        raise EOFError


def salvage_zip(archive: zipfile.ZipFile) -> object:
    folder = archive.namelist()[0].partition("/")[0]
    order = f"{folder}/byteorder"
    if order in archive.namelist() and archive.read(order) != sys.byteorder.encode():
        raise UnsafeObject("tensor of another byte order")
    with archive.open(f"{folder}/data.pkl") as file:
        unpickler = _Unpickler(file)
        content = unpickler.load()
    for key, storage in unpickler.storages.items():
        with archive.open(f"{folder}/data/{key}") as file:
            _fill(storage, file)
    return content


def salvage_stream(file: IO[bytes]) -> object:
    """Before PyTorch 1.6: three headers, the content, the storages' keys, then their bytes."""
    for _ in range(3):
        _Unpickler(file).load()
    unpickler = _Unpickler(file)
    content = unpickler.load()
    for key in _Unpickler(file).load():
        file.read(8)  # its length
        _fill(unpickler.storages.pop(key), file)
    if unpickler.storages:
        raise EOFError
    return content
