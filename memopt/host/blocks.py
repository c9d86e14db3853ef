"""Tensors in pinned host memory of just their size. PyTorch would round up to a power of two."""

import contextlib
import ctypes
import functools
import mmap
import threading
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch

from .. import compat, cuda_driver, host_memory, streams
from ..errors import MemoptWarning, TooLittleHostMemory

_lock = threading.RLock()


class _Block(NamedTuple):
    address: int
    nbytes: int
    release: Callable[[], object]


_idle: dict[Hashable, list[_Block]] = defaultdict(list)
_jobs = weakref.WeakSet[object]()
_in_use = weakref.WeakSet[torch.UntypedStorage]()


def check_room(nbytes: int) -> None:
    if nbytes > (available := host_memory.available()):
        raise TooLittleHostMemory(nbytes, available)


def _new_block(nbytes: int, device: torch.device) -> _Block:
    check_room(nbytes)
    pages = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # huge pages are far quicker to pin
        pages.madvise(mmap.MADV_HUGEPAGE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    if device.type != "cuda":
        return _Block(address, nbytes, pages.close)
    try:
        mapped = cuda_driver.pin(address, nbytes, device)
    except cuda_driver.DriverError:
        _warn_of_refusal()
        mapped = cuda_driver.allocate_unpinned(nbytes, device)
        return _Block(mapped, nbytes, functools.partial(cuda_driver.free, mapped, device))

    def release() -> None:
        cuda_driver.unpin(address, device)
        pages.close()

    return _Block(mapped, nbytes, release)


@functools.cache
def _warn_of_refusal() -> None:
    message = "The system refuses to pin more host memory, so memopt's copies will be slower"
    warnings.warn(message, MemoptWarning, stacklevel=2)


def storage(nbytes: int, device: torch.device) -> torch.UntypedStorage:
    """Pinning is slow, so the block of a storage that has died serves the next of its size."""
    key = device, nbytes
    with _lock:
        block = _idle[key].pop() if _idle[key] else _new_block(max(1, nbytes), device)
        return _storage_in(block, nbytes, device, key)


def lend(nbytes: int, device: torch.device) -> torch.Tensor:
    """Bytes for one step's use. Their sizes may change, so any block that is large enough serves.

    Copies may still be queued when they are given back, so each stream has blocks of its own.
    """
    key = device, streams.current(device)
    with _lock:
        idle = _idle[key]
        by_size = sorted(idle, key=lambda each: each.nbytes)
        block = next((each for each in by_size if each.nbytes >= nbytes), None)
        if taken := block or (by_size[-1] if by_size else None):
            idle.remove(taken)
        if block is None:
            if taken:
                taken.release()
            block = _new_block(max(1, nbytes), device)
        return compat.memory.flat(_storage_in(block, nbytes, device, key))


def _storage_in(
    block: _Block, nbytes: int, device: torch.device, key: Hashable
) -> torch.UntypedStorage:
    made = compat.memory.storage_at(block.address, device, nbytes)
    _in_use.add(made)
    weakref.finalize(made, _give_back, key, block).atexit = False
    return made


def _give_back(key: Hashable, block: _Block) -> None:
    _idle[key].append(block)
    _release_if_unwanted()


def keep_idle_for(job: object) -> None:
    """Blocks are kept for reuse only while some such object lives."""
    _jobs.add(job)
    weakref.finalize(job, _release_if_unwanted).atexit = False


def _release_if_unwanted() -> None:
    if not any(True for _ in _jobs):
        release_idle()


def release_idle() -> None:
    with _lock:
        for blocks in list(_idle.values()):
            while blocks:
                blocks.pop().release()


def holds(memory: torch.UntypedStorage) -> bool:
    return memory in _in_use


def on_host(tensor: torch.Tensor) -> bool:
    return compat.tensors.has_storage(tensor) and tensor.untyped_storage() in _in_use


def empty_like(tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    """With a storage of its own, as safetensors wants."""
    strides = torch.empty_like(tensor, device="meta").stride()
    memory = storage(tensor.numel() * tensor.itemsize, device or tensor.device)
    empty = torch.empty(0, dtype=tensor.dtype, device=memory.device)
    return empty.set_(memory, 0, tensor.shape, strides)
