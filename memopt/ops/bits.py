"""Pack a mask into one bit an element, and unpack it."""

import torch

from ..ir import Storage, View, hint
from ..kernels.bits import PackBits, UnpackBits
from .base.builder import Builder
from .base.kinds import kernel_kind

_SMALLEST = 1 << 16  # elements; fewer are not worth two launches
_PACK = kernel_kind(lambda words, bits: PackBits(bits.numel))
_UNPACK = kernel_kind(lambda bits, words: UnpackBits(bits.numel))


def worth_packing(elements: int) -> bool:
    return hint(elements) >= _SMALLEST and not elements % 8


def pack(b: Builder, mask: Storage) -> View:
    words = mask.flat(torch.int64)
    return b.call(_PACK, [words], b.new(words.shape, torch.uint8), name="pack_bits")


def unpack(b: Builder, bits: View) -> Storage:
    return b.call(_UNPACK, [bits], b.new(bits.shape, torch.int64), name="unpack_bits").storage
