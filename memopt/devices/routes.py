"""Chooses how a copy travels, from its shapes, dtypes and devices alone.

The choice is cached, because `Tensor.copy_` itself costs the host only 5 µs. The figures here are
from an H100 on PCIe 5 with 16 host cores.
"""

import enum
import functools
import math
from typing import NamedTuple

import torch

from ..kernels.support import triton_runs_on
from .addresses import layout

KERNEL_DTYPES = (
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
)

# Below these sizes, launching from Python costs more than it saves.
MIN_LOCAL_ELEMENTS = 1 << 23
MIN_DIRECT_BYTES = 1 << 20
MIN_STAGED_BYTES = 2 << 20
# They are this much larger where PyTorch leaves all the work to the driver and the GPU.
DRIVER_FACTOR = 4
# One thread fills staging at 10 GB/s, the driver its own at 15, and four threads at 28.
MIN_STAGING_THREADS = 4
# Shorter stretches of host memory waste the link, and the host gathers them faster.
MIN_RUN_BYTES = 128
# PyTorch has vectorised kernels for these, which already run at the memory's speed.
_TORCH_CASTS = ((torch.float32, torch.float16), (torch.float32, torch.bfloat16))


class Way(enum.Enum):
    TORCH = enum.auto()  # Tensor.copy_, and so the DMA engine if nothing is converted
    LOCAL = enum.auto()  # a kernel within one GPU
    PEER = enum.auto()  # a kernel on the source's GPU, which writes to another
    DIRECT = enum.auto()  # a kernel that addresses pinned memory
    STAGED = enum.auto()


class Side(NamedTuple):
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class Route(NamedTuple):
    way: Way
    way_if_pinned: Way
    wire: torch.dtype  # of staged data


_Fields = tuple[tuple[int, ...], torch.dtype, torch.device]


@functools.lru_cache(maxsize=1024)
def choose(
    shape: tuple[int, ...],
    dst_fields: _Fields,
    src_fields: _Fields,
    affine: bool,
    non_blocking: bool,
    threads: int,
) -> Route:
    dst, src = Side(*dst_fields), Side(*src_fields)
    kinds = {dst.device.type, src.device.type}
    gpu = src if src.device.type == "cuda" else dst
    if (
        kinds not in ({"cuda"}, {"cuda", "cpu"})
        or dst.dtype not in KERNEL_DTYPES
        or src.dtype not in KERNEL_DTYPES
        or not triton_runs_on(gpu.device)
    ):
        return Route(Way.TORCH, Way.TORCH, src.dtype)
    if "cpu" in kinds:
        return _over_host_link(shape, dst, src, affine, non_blocking, threads)
    way = _between_gpus(shape, dst, src, affine)
    return Route(way, way, src.dtype)


def same_order(shape: tuple[int, ...], a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """Whether both strides lay the elements out alike and without gaps, as a memcpy needs."""
    return all(x == y or size == 1 for size, x, y in zip(shape, a, b)) and layout(shape, a).dense


def _between_gpus(shape: tuple[int, ...], dst: Side, src: Side, affine: bool) -> Way:
    local = dst.device == src.device
    if not affine:
        quick = dst.dtype == src.dtype or (local and (src.dtype, dst.dtype) in _TORCH_CASTS)
        if math.prod(shape) < MIN_LOCAL_ELEMENTS:
            return Way.TORCH
        if quick and same_order(shape, dst.strides, src.strides):
            return Way.TORCH
    if local:
        return Way.LOCAL
    return Way.PEER if torch.cuda.can_device_access_peer(src.device, dst.device) else Way.TORCH


def _over_host_link(
    shape: tuple[int, ...], dst: Side, src: Side, affine: bool, non_blocking: bool, threads: int
) -> Route:
    upload = src.device.type == "cpu"
    gpu, host = (dst, src) if upload else (src, dst)
    memory = layout(shape, host.strides)
    streamable = memory.dense or memory.run * host.dtype.itemsize >= MIN_RUN_BYTES
    if affine:
        return Route(Way.STAGED, Way.DIRECT if streamable else Way.STAGED, host.dtype)

    count = math.prod(shape)
    gpu_bytes, host_bytes = count * gpu.dtype.itemsize, count * host.dtype.itemsize
    wire = gpu.dtype if gpu_bytes < host_bytes else host.dtype
    if gpu.dtype == host.dtype and same_order(shape, gpu.strides, host.strides):
        # The DMA engine moves 55 GB/s, and a kernel 51.
        worthwhile = host_bytes >= MIN_STAGED_BYTES * DRIVER_FACTOR
        stage = worthwhile and threads >= MIN_STAGING_THREADS
        return Route(Way.STAGED if stage else Way.TORCH, Way.TORCH, wire)

    # Tensor.copy_ converts on the host unless non_blocking, and always gathers there.
    order = [dim for dim in memory.order if shape[dim] > 1]
    contiguous = memory.dense and order == sorted(order)
    if contiguous and (non_blocking or gpu.dtype == host.dtype):
        # It is then DMA and a pass over GPU memory, which a kernel about matches,
        # except that an upload which narrows measured 8 to 15% slower.
        stage = host_bytes >= MIN_STAGED_BYTES * DRIVER_FACTOR
        stage &= threads >= MIN_STAGING_THREADS or host_bytes < gpu_bytes
        direct = host_bytes >= MIN_DIRECT_BYTES * DRIVER_FACTOR
        direct &= not upload or host_bytes <= gpu_bytes
        return Route(Way.STAGED if stage else Way.TORCH, Way.DIRECT if direct else Way.TORCH, wire)

    # A mere gather is quick, and staging gains on it only once its buffers take turns.
    converts = gpu.dtype != host.dtype and not non_blocking
    least = MIN_STAGED_BYTES * (1 if converts else DRIVER_FACTOR)
    staged = Way.STAGED if gpu_bytes >= least else Way.TORCH
    # If the host waits anyway, converting there pays where it saves three quarters of the traffic.
    if not streamable or (host_bytes >= 4 * gpu_bytes and not non_blocking):
        return Route(staged, staged, wire)
    direct = max(gpu_bytes, host_bytes) >= MIN_DIRECT_BYTES
    return Route(staged, Way.DIRECT if direct else Way.TORCH, wire)
