"""The few calls of CUDA's driver that memopt makes itself."""

import contextlib
import ctypes
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from ctypes import byref, c_size_t, c_ulonglong, c_void_p
from typing import Any

import torch

_NON_BLOCKING = 1
_FOR_ALL_CARDS = 3  # host memory that is portable, and mapped
_ON_ANY_STREAM = 1
_RELAXED = 2  # a capture that restricts no thread's calls, bar those that wait for it


class DriverError(RuntimeError):
    pass


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")


def _call(name: str, *args: Any) -> None:
    if status := getattr(_library(), name)(*args):
        raise DriverError(f"{name} failed with CUDA driver error {status}")


@contextlib.contextmanager
def _in_context(device: torch.device) -> Iterator[None]:
    with torch.cuda.device(device):
        torch.cuda.current_stream().query()  # makes the device's context current
        yield


def new_stream(device: torch.device) -> torch.cuda.Stream:
    """One that nothing else knows. Others draw on PyTorch's pool of streams too."""
    handle = c_void_p()
    with _in_context(device):
        _call("cuStreamCreate", byref(handle), _NON_BLOCKING)
    return torch.cuda.ExternalStream(handle.value or 0, device)


def pin(address: int, nbytes: int, device: torch.device) -> int:
    """Returns the address at which the card finds this host memory."""
    mapped = c_void_p()
    with _in_context(device):
        _call("cuMemHostRegister_v2", c_void_p(address), c_size_t(nbytes), _FOR_ALL_CARDS)
        _call("cuMemHostGetDevicePointer_v2", byref(mapped), c_void_p(address), 0)
    return mapped.value or 0


def unpin(address: int, device: torch.device) -> None:
    torch.cuda.synchronize(device)
    with _in_context(device):
        _call("cuMemHostUnregister", c_void_p(address))


def allocate_unpinned(nbytes: int, device: torch.device) -> int:
    """Managed memory, which the driver pages between the host and the card."""
    address = c_void_p()
    with _in_context(device):
        _call("cuMemAllocManaged", byref(address), c_size_t(nbytes), _ON_ANY_STREAM)
    return address.value or 0


def free(address: int, device: torch.device) -> None:
    with _in_context(device):
        _call("cuMemFree_v2", c_void_p(address))


class CudaGraph:
    """What `work` queues on the current stream, to be launched on `target` by calling this.

    PyTorch's own class would put the random generator into a capturing state, in which other
    threads cannot draw from it, and would free cuBLAS's workspace under other graphs when it dies.
    """

    def __init__(self, work: Callable[[], None], target: int) -> None:
        stream, graph = c_void_p(torch.cuda.current_stream().cuda_stream), c_void_p()
        self._target, self._handle = c_void_p(target), c_void_p()
        _call("cuStreamBeginCapture_v2", stream, _RELAXED)
        try:
            try:
                work()
            finally:
                _call("cuStreamEndCapture", stream, byref(graph))
            _call("cuGraphInstantiateWithFlags", byref(self._handle), graph, c_ulonglong(0))
        finally:
            with contextlib.suppress(DriverError):  # a failed capture leaves none
                _call("cuGraphDestroy", graph)
        weakref.finalize(self, _library().cuGraphExecDestroy, self._handle).atexit = False

    def __call__(self) -> None:
        _call("cuGraphLaunch", self._handle, self._target)
