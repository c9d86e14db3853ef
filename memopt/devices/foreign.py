"""`borrow`: tensors over the memory of other libraries."""

import reprlib
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from .addresses import mark_read_only


def borrow(array: Any) -> torch.Tensor:
    """A tensor over `array`'s own memory, which it keeps alive. Raises where that needs a copy.

    Takes NumPy, CuPy and JAX arrays, and anything else with DLPack, the CUDA array interface or
    the buffer protocol. GPU memory is ready for the current stream. PyTorch has no read-only
    tensors: memopt refuses to write to a read-only array, but PyTorch's in-place ops do not.
    """
    if isinstance(array, torch.Tensor):
        return array.detach()
    if isinstance(array, np.ndarray):
        tensor, read_only = _from_numpy(array), not array.flags.writeable
    elif hasattr(array, "__dlpack__"):
        tensor, read_only = _from_dlpack(array), _immutable(array)
    elif hasattr(array, "__cuda_array_interface__"):
        tensor, read_only = _from_cuda_interface(array), _immutable(array)
    else:
        return borrow(_as_numpy(array))
    if read_only:
        mark_read_only(tensor)
    return tensor


def _refuse(cause: str) -> ValueError:
    return ValueError(f"Cannot borrow this array without a copy: {cause}.")


def _check_strides(shape: tuple[int, ...], strides: tuple[int, ...] | None, itemsize: int) -> None:
    for size, stride in zip(shape, strides or ()):
        if size > 1 and stride < 0:
            raise _refuse(f"its strides {strides} are negative, which tensors cannot express")
        if size > 1 and stride % itemsize:
            raise _refuse(f"its strides {strides} are not multiples of its {itemsize}-byte items")


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    """By name, which also covers the bfloat16 and float8 types that JAX adds to NumPy."""
    found = getattr(torch, dtype.name, None)
    if not isinstance(found, torch.dtype) or dtype.name.startswith(
        ("int2", "int4", "uint2", "uint4")
    ):
        raise TypeError(f"PyTorch has no dtype for an array of {dtype}.")
    return found


def _from_numpy(array: np.ndarray) -> torch.Tensor:
    dtype = torch_dtype(array.dtype)
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError("A tensor would lose a masked array's mask. Pass its .data or .filled().")
    if not array.dtype.isnative:
        raise _refuse("its byte order is not this machine's")
    _check_strides(array.shape, array.strides, array.itemsize)
    if not array.flags.aligned:
        raise _refuse(f"its address is not aligned for {array.dtype}")
    # Describe the memory afresh, since from_numpy warns of read-only arrays and rejects added
    # dtypes. Each of tensor, alias and description holds the next, and the last holds the array.
    added = array.dtype.isbuiltin == 2
    interface = {
        "version": 3,
        "data": (array.ctypes.data, False),
        "shape": array.shape,
        "strides": tuple(s if n > 1 else 0 for n, s in zip(array.shape, array.strides)),
        "typestr": f"=i{array.itemsize}" if added else array.dtype.str,
    }
    if array.flags.c_contiguous:
        interface["strides"] = None
    alias = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array.view()))
    return torch.from_numpy(alias).view(dtype)


def _from_dlpack(array: Any) -> torch.Tensor:
    if hasattr(array, "strides") and hasattr(array, "itemsize"):
        _check_strides(array.shape, array.strides, array.itemsize)
    try:
        return torch.from_dlpack(array, copy=False)
    except (BufferError, RuntimeError) as error:
        raise _refuse(str(error).rstrip(".")) from error


def _from_cuda_interface(array: Any) -> torch.Tensor:
    interface = array.__cuda_array_interface__
    itemsize = np.dtype(interface["typestr"]).itemsize
    _check_strides(interface["shape"], interface.get("strides"), itemsize)
    writable = {**interface, "data": (interface["data"][0], False)}  # or as_tensor refuses it
    tensor = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=writable, owner=array))
    if tensor.numel() and tensor.data_ptr() != interface["data"][0]:
        raise _refuse(f"it is not on PyTorch's default device, {tensor.device}")
    if interface.get("stream") is not None:
        producer = foreign_stream(interface["stream"], tensor.device)
        torch.cuda.current_stream(tensor.device).wait_stream(producer)
    return tensor


def _immutable(array: Any) -> bool:
    jax = sys.modules.get("jax")
    if jax is not None and isinstance(array, jax.Array):
        return True
    for name in ("__cuda_array_interface__", "__array_interface__"):
        if (interface := getattr(array, name, None)) is not None:
            return bool(interface["data"][1])
    try:
        array.__dlpack__()  # the first version of DLPack, which has no flag for it
    except BufferError:
        return True
    return False


def _as_numpy(array: Any) -> np.ndarray:
    if not isinstance(array, np.generic):  # a scalar lends out a copy of itself
        if hasattr(array, "__array_interface__"):
            return np.asarray(array)
        try:
            return np.asarray(memoryview(array))
        except TypeError:
            pass
    raise TypeError(
        f"Cannot borrow a {type(array).__name__} without a copy: it does not expose its memory. "
        "Pass a NumPy, CuPy or JAX array."
    )


def foreign_stream(stream: Any, device: torch.device) -> torch.cuda.Stream:
    """PyTorch's view of a stream given as a raw handle, or as any library's stream object."""
    if isinstance(stream, torch.cuda.Stream):
        return stream
    if hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    else:
        handle = getattr(stream, "ptr", stream)
    if isinstance(handle, bool) or not isinstance(handle, int) or handle < 0:
        raise TypeError(f"stream must be a CUDA stream or its handle, not {reprlib.repr(stream)}.")
    if handle in (0, 1):  # CUDA's two names for the legacy default stream
        return torch.cuda.default_stream(device)
    return torch.cuda.ExternalStream(handle, device)
