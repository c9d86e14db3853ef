"""Replay stretches of a plan as CUDA graphs, where the host could not issue them fast enough.

They are captured for one arena address, one set of addresses of the model's tensors, and one set
of library flags. A call with any other simply runs the code, and is captured for if it comes again.
"""

import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import compat
from ..collector import collector_paused
from ..cuda_driver import CudaGraph
from ..errors import MemoptWarning, first_line
from . import arena
from .cublas import start_cublas

_MOST_CAPTURES = 6  # after that the addresses evidently keep changing
_MOST_SIGHTINGS = 64

Replays = Sequence[Callable[[], None]]


class CudaGraphs:
    def __init__(
        self, device: torch.device, resident: Sequence[int], pool_bytes: int, uses_cublas: bool
    ) -> None:
        """`resident` are the positions, among the inputs, of the tensors that stretches touch."""
        self.device, self.resident, self.pool_bytes = device, resident, pool_bytes
        self.uses_cublas = uses_cublas
        self.pools: dict[int, _Pool] = {}  # by stream
        self.stretches: list[Callable[..., None]] = []
        self.captured: dict[Any, Replays] = {}
        self.seen: set[Any] = set()

    def find(
        self, given: Sequence[torch.Tensor], memory: torch.Tensor, capture: bool
    ) -> Replays | None:
        """`capture` is for forward: its thread has cuDNN's plans ready for backward's calls too."""
        if self.device.type != "cuda" or torch.cuda.is_current_stream_capturing():
            return None
        addresses = tuple([given[position].data_ptr() for position in self.resident])
        stream = compat.cuda.raw_stream(self.device.index)
        key = (
            memory.data_ptr(),
            stream,
            addresses,
            compat.cuda.cudnn_flags(),
            compat.cuda.cublas_flags(),
        )
        replays = self.captured.get(key)
        if replays is None and capture and len(self.captured) < _MOST_CAPTURES:
            if key in self.seen:
                replays = self.captured[key] = self._capture(given, memory, stream)
            elif len(self.seen) < _MOST_SIGHTINGS:
                self.seen.add(key)
        return replays or None

    def _capture(self, given: Sequence[torch.Tensor], memory: torch.Tensor, stream: int) -> Replays:
        work = [functools.partial(stretch, given, memory) for stretch in self.stretches]
        torch.cuda.current_stream().synchronize()  # replays under way may use cuBLAS's workspace
        try:
            with (
                collector_paused(),  # a finalizer's work on this stream would be captured too
                arena.private_stream(self.device),
                compat.cuda.device_waits_postponed(),
            ):
                if torch.cuda.get_allocator_backend() != "native":  # graphs then own their memory
                    return [CudaGraph(stretch, stream) for stretch in work]
                if self.uses_cublas:
                    with compat.cuda.allocating_from(self.device.index, _lasting_pool(self.device)):
                        start_cublas(self.device)
                pool = _pools.get((self.device, stream)) or _Pool(self.device)
                replays = pool.record(work, self.pool_bytes, stream)
                _pools[self.device, stream] = self.pools[stream] = pool
                return replays
        except RuntimeError as error:
            message = "memopt could not capture CUDA graphs, and launches each kernel itself"
            warnings.warn(f"{message}: {first_line(error)}", MemoptWarning, stacklevel=1)
            return ()


@functools.cache
def _lasting_pool(device: torch.device) -> Any:
    """For cuBLAS's workspaces, whose addresses are built into graphs.

    Anyone may tell PyTorch to free those. The memory then returns to this pool, which is never
    released and serves nothing else.
    """
    return torch.cuda.graph_pool_handle()


class _Pool:
    """Where the graphs that replay on one stream keep their temporaries, which outlive no replay.

    The allocator takes that memory for free once it is captured, though nothing else can use it.
    So between captures a tensor stands in it, and `memory_allocated` tells the truth.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.handle = device, torch.cuda.graph_pool_handle()
        self.occupant: torch.Tensor | None = None

    def record(self, stretches: Sequence[Callable[[], None]], nbytes: int, stream: int) -> Replays:
        index = self.device.index
        torch.cuda.current_stream().synchronize()
        nbytes = max(nbytes, 0 if self.occupant is None else len(self.occupant))
        with compat.cuda.allocating_from(index, self.handle):
            weakref.finalize(self, compat.cuda.release_pool, index, self.handle).atexit = False
            self.occupant = None
            self._block(nbytes)  # for the temporaries to carve up
            try:
                return [CudaGraph(stretch, stream) for stretch in stretches]
            finally:
                self.occupant = self._block(nbytes)

    def _block(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)


_pools = weakref.WeakValueDictionary[tuple[torch.device, int], _Pool]()
