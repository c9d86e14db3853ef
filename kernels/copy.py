"""dst = convert(src * scale + shift), between any two layouts, in one pass.

Each source element is read once and each destination element written once; nothing is saved for
backward. Either side may be *remote*: pinned host memory, or a peer GPU's. A link moves 60 times
fewer bytes than GPU memory and punishes small requests, so the kernel then walks the remote side
in address order, in aligned 16-byte vectors, and lets the local side scatter.
"""

import functools
import math
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import triton
import triton.language as tl

from .support import loading

Remote = Literal["dst", "src"] | None
Strides = tuple[int, ...]

_BLOCK_BYTES = 8192
# On an H100, 32 programs fill PCIe 5 (51 GB/s), and 128 still do while transposing bytes.
_LINK_PROGRAMS = 128
_LINK_ALIGNMENT = 128
_TILE = 4096
_WARPS = 4


def reference(
    dst: torch.Tensor,
    src: torch.Tensor,
    scale: torch.Tensor | None = None,
    shift: torch.Tensor | None = None,
) -> None:
    """The arithmetic runs in the dtype of `scale` and `shift`, and rounds after each step."""
    if scale is not None:
        src = src.to(scale.dtype) * scale
    if shift is not None:
        src = src.to(shift.dtype) + shift
    dst.copy_(src)


@triton.jit
def _convert(x, to: tl.constexpr):  # type: ignore[no-untyped-def]
    """Round as c10::convert does: to 16-bit floats through fp32, and to uint8 through int64."""
    if x.dtype != to:
        # bf16 goes by its bits, both ways, because the interpreter rounds it wrongly.
        if x.dtype == tl.bfloat16:
            x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
        if to == tl.bfloat16:
            x = x.to(tl.float32)
            bits = x.to(tl.uint32, bitcast=True)
            nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
            x = tl.where(x != x, 0x7FC0, nearest).to(tl.uint16).to(tl.bfloat16, bitcast=True)
        elif to == tl.float16:
            x = x.to(tl.float32).to(to)
        elif to == tl.int1:
            x = x != 0
        elif to == tl.uint8:
            x = x.to(tl.int64).to(to)
        elif to == tl.int8 or to == tl.int16:
            x = x.to(tl.int32).to(to)
        else:
            x = x.to(to)
    return x


@triton.jit
def _offsets(index, sizes, strides, FIRST: tl.constexpr):  # type: ignore[no-untyped-def]
    """Where `index`, counted over the dimensions from FIRST on, lies. None strides mean dense."""
    if strides is None:
        offsets = index
    else:
        offsets = index * 0
        for dim in tl.static_range(FIRST, len(sizes)):
            if dim == len(sizes) - 1:
                offsets += index * strides[dim]
            else:
                offsets += (index % sizes[dim]) * strides[dim]
                index = index // sizes[dim]
    return offsets


@triton.jit
def _move(dst, src, scale, shift, affine_offsets, mask):  # type: ignore[no-untyped-def]
    x = tl.load(src, mask=mask)
    if src.dtype.element_ty == tl.int1:
        x = x != 0  # a bool is loaded as a byte
    if scale is not None:
        x = _convert(x, scale.dtype.element_ty) * tl.load(scale + affine_offsets, mask=mask)
    if shift is not None:
        x = _convert(x, shift.dtype.element_ty) + tl.load(shift + affine_offsets, mask=mask)
    tl.store(dst, _convert(x, dst.dtype.element_ty), mask=mask)


@triton.jit
def _linear_kernel(  # type: ignore[no-untyped-def]
    dst,
    src,
    scale,
    shift,
    sizes,
    dst_strides,
    src_strides,
    affine_strides,
    count,
    skew,
    SKEWED: tl.constexpr,
    BLOCK: tl.constexpr,
    INDEX: tl.constexpr,
):
    """Walks the elements in order. Blocks begin `skew` elements early, to align the SKEWED side."""
    if SKEWED == "dst":
        dst = tl.multiple_of(dst - skew, 16)
    if SKEWED == "src":
        src = tl.multiple_of(src - skew, 16)
    block = tl.program_id(0).to(INDEX)
    while block * BLOCK - skew < count:
        aligned = block * BLOCK + tl.arange(0, BLOCK)
        index = aligned - skew
        to = dst + _offsets(aligned if SKEWED == "dst" else index, sizes, dst_strides, 0)
        at = src + _offsets(aligned if SKEWED == "src" else index, sizes, src_strides, 0)
        affine = _offsets(index, sizes, affine_strides, 0)
        # A mask of unknown alignment would rule out vectors, so only the end blocks have one.
        if (block * BLOCK >= skew) & (block * BLOCK + BLOCK - skew <= count):
            _move(to, at, scale, shift, affine, None)
        else:
            _move(to, at, scale, shift, affine, (index >= 0) & (index < count))
        block += tl.num_programs(0)


@triton.jit
def _tile_offsets(col, row, outer, sizes, strides):  # type: ignore[no-untyped-def]
    return _offsets(outer, sizes, strides, 2) + row * strides[1] + col * strides[0]


@triton.jit
def _tile_kernel(  # type: ignore[no-untyped-def]
    dst,
    src,
    scale,
    shift,
    sizes,
    dst_strides,
    src_strides,
    affine_strides,
    COLS: tl.constexpr,
    ROWS: tl.constexpr,
    INDEX: tl.constexpr,
):
    """Transposes: dimension 0 is dst's fastest and 1 is src's, so both sides are coalesced."""
    tile = tl.program_id(0).to(INDEX)
    across = (sizes[0] + COLS - 1) // COLS
    down = (sizes[1] + ROWS - 1) // ROWS
    col = (tile % across * COLS + tl.arange(0, COLS))[None, :]
    row = (tile // across % down * ROWS + tl.arange(0, ROWS))[:, None]
    outer = tile // across // down
    _move(
        dst + _tile_offsets(col, row, outer, sizes, dst_strides),
        src + _tile_offsets(col, row, outer, sizes, src_strides),
        scale,
        shift,
        _tile_offsets(col, row, outer, sizes, affine_strides),
        (col < sizes[0]) & (row < sizes[1]),
    )


@dataclass
class Launch:
    """A kernel with everything but its four pointers."""

    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    # By device and pointer types. Calling these directly saves Triton's argument inspection.
    compiled: dict[tuple[Any, ...], Any] = field(default_factory=dict)


def _merge(shape: Strides, operands: list[Strides], lead: int) -> list[list[int]]:
    """Rows of [size, stride of each operand], fastest first for `lead`, with runs merged."""
    dims = [list(dim) for dim in zip(shape, *operands) if dim[0] != 1]
    dims.sort(key=lambda dim: dim[1 + lead] or math.inf)
    merged = dims[:1] or [[1] * (1 + len(operands))]
    for dim in dims[1:]:
        last = merged[-1]
        if all(outer == inner * last[0] for outer, inner in zip(dim[1:], last[1:])):
            last[0] *= dim[0]
        else:
            merged.append(dim)
    return merged


def _unless_dense(sizes: Strides, strides: Strides) -> Strides | None:
    dense = all(stride == math.prod(sizes[:dim]) for dim, stride in enumerate(strides))
    return None if dense else strides


@functools.lru_cache(maxsize=1024)
def _plan(
    shape: Strides,
    operands: tuple[Strides, Strides, Strides],
    itemsizes: tuple[int, int],
    remote: Remote,
    skew: int,
) -> Launch:
    lead = int(remote == "src")
    dims = _merge(shape, list(operands), lead)
    count = math.prod(shape)
    reach = max(sum(dim[0] * dim[side] for dim in dims) for side in (1, 2))
    # The margin covers the blocks that programs step to beyond the end.
    index = tl.int32 if max(count, reach) < 2**30 else tl.int64
    options = {"num_warps": _WARPS, "enable_fp_fusion": False}  # round as the reference does

    src_fastest = min(range(len(dims)), key=lambda dim: dims[dim][2] or math.inf)
    if remote is None and src_fastest != 0 and dims[0][2] != 0:
        dims.insert(1, dims.pop(src_fastest))
        sizes, *strides = zip(*dims)
        tile = _TILE if max(itemsizes) < 8 else _TILE // 2
        rows = min(triton.next_power_of_2(sizes[1]), 64)
        cols = min(triton.next_power_of_2(sizes[0]), tile // rows)
        rows = min(triton.next_power_of_2(sizes[1]), tile // cols)
        tiles = triton.cdiv(sizes[0], cols) * triton.cdiv(sizes[1], rows) * math.prod(sizes[2:])
        return Launch(_tile_kernel, tiles, (sizes, *strides, cols, rows, index), options)

    sizes, dst_strides, src_strides, affine_strides = zip(*dims)
    sides = _unless_dense(sizes, dst_strides), _unless_dense(sizes, src_strides)
    if sides[lead] is not None:
        skew = 0
    if remote is None:
        block = min(_BLOCK_BYTES // max(itemsizes), 4096 if sides == (None, None) else 1024)
        programs = triton.cdiv(count, block)
    else:
        block = min(_BLOCK_BYTES // itemsizes[lead], 4096)
        programs = min(triton.cdiv(count + skew, block), _LINK_PROGRAMS)
    arguments = sizes, *sides, affine_strides, count, skew, remote if skew else "", block, index
    return Launch(_linear_kernel, programs, arguments, options)


def plan(
    dst: torch.Tensor, src: torch.Tensor, affine: torch.Tensor | None, remote: Remote
) -> Launch:
    skew = 0
    if remote is not None:
        far = dst if remote == "dst" else src
        skew = far.data_ptr() % _LINK_ALIGNMENT // far.itemsize
    affine_strides = (0,) * dst.dim() if affine is None else affine.stride()
    operands = dst.stride(), src.stride(), affine_strides
    return _plan(dst.shape, operands, (dst.itemsize, src.itemsize), remote, skew)


def copy(
    dst: torch.Tensor,
    src: torch.Tensor,
    scale: torch.Tensor | None = None,
    shift: torch.Tensor | None = None,
    remote: Remote = None,
) -> None:
    """Overwrite `dst`, on the current stream of the current device, which holds the local side.

    All four have one shape, and are not empty; `scale` and `shift` have equal strides and dtypes.
    """
    affine = shift if scale is None else scale
    launch = plan(dst, src, affine, remote)
    device = (src if remote == "dst" else dst).get_device()
    key: tuple[Any, ...] = device, dst.dtype, src.dtype, dst.data_ptr() % 16, src.data_ptr() % 16
    if affine is not None:
        key += affine.dtype, *[x if x is None else x.data_ptr() % 16 for x in (scale, shift)]
    if (run := launch.compiled.get(key)) is not None:
        stream = triton.runtime.driver.active.get_current_stream(device)
        run(dst, src, scale, shift, *launch.arguments, stream=stream)
        return
    grid = launch.programs, 1, 1
    with loading:
        kernel = launch.kernel[grid](dst, src, scale, shift, *launch.arguments, **launch.options)
    if kernel is not None:  # None from the interpreter
        launch.compiled[key] = kernel[grid]
