"""Pack a mask into one bit an element, and unpack it.

Eight bools are read or written as one int64, and one multiplication moves all eight.
"""

from dataclasses import dataclass

import torch

from .launch import Launch, define
from .tiling import ceil_div

_TILE = 1024
_GATHER = 0x0102040810204080  # takes the low bit of byte k to bit 56 + k
_SPREAD = 0x0002040810204081  # takes bit k to bit 8 k; an eighth bit would carry into another
_LOW_BITS = 0x0101010101010101

_OPENING = f"""def kernel(source, target, count):
    at = tl.program_id(0).to(tl.int64) * {_TILE} + tl.arange(0, {_TILE})
    x = tl.load(source + at, at < count).to(tl.int64)
"""
_PACK = f"""{_OPENING}
    tl.store(target + at, (x * {_GATHER} >> 56).to(tl.uint8), at < count)
"""
_UNPACK = f"""{_OPENING}
    tl.store(target + at, ((x & 127) * {_SPREAD} & {_LOW_BITS}) | (x >> 7 << 56), at < count)
"""


@dataclass(frozen=True)
class PackBits:
    """Takes the mask as `count` int64s, then as many bytes."""

    count: int

    @property
    def reference_workspace(self) -> int:
        return 8 * self.count

    def reference(self, *tensors: torch.Tensor) -> None:
        words, bits = tensors
        bits.copy_((words * _GATHER).bitwise_right_shift_(56))

    def launch(self) -> Launch:
        programs = ceil_div(self.count, _TILE)
        return Launch(define(_PACK), (torch.int64, torch.uint8), (self.count,), programs)


@dataclass(frozen=True)
class UnpackBits:
    """Takes `count` bytes, then the mask as that many int64s."""

    count: int

    @property
    def reference_workspace(self) -> int:
        return self.count

    def reference(self, *tensors: torch.Tensor) -> None:
        bits, words = tensors
        words.copy_(bits).bitwise_and_(127).mul_(_SPREAD).bitwise_and_(_LOW_BITS)
        words.view(torch.uint8)[7::8] = bits >> 7

    def launch(self) -> Launch:
        programs = ceil_div(self.count, _TILE)
        return Launch(define(_UNPACK), (torch.uint8, torch.int64), (self.count,), programs)
