"""A fused loop as a kernel, with its two bodies. `loop.py` says what one is."""

import functools
from dataclasses import dataclass

import torch

from . import loop_reference
from .launch import Launch
from .loop import Loop
from .loop_triton import Writer
from .product_triton import ProductWriter


@dataclass(frozen=True)
class FusedLoop:
    loop: Loop

    @functools.cached_property
    def reference_workspace(self) -> int:
        return loop_reference.workspace(self.loop)

    def reference(self, *tensors: torch.Tensor) -> None:
        loop_reference.run(self.loop, tensors)

    def launch(self) -> Launch:
        return (ProductWriter if self.loop.products else Writer)(self.loop).launch()
