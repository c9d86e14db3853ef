"""A matrix product that is summed over tiles of its inner dimension, in full precision."""

import dataclasses
import functools

import torch

from ..ir import Measured, Op, View
from .base.kinds import cpu_stands_in
from .matmul import MM, widens


def _is_direct(left: torch.Tensor | View, total: torch.Tensor | View) -> bool:
    """Whether the library can write to the total itself."""
    return left.dtype == total.dtype or (left.device.type == "cuda" and widens(left))


def _product(left: torch.Tensor, right: torch.Tensor, *, out: torch.Tensor, adds: bool) -> None:
    if not _is_direct(left, out):
        (out.add_ if adds else out.copy_)(left @ right)
        return
    wider = () if left.dtype == out.dtype else (out.dtype,)
    if adds:
        torch.addmm(out, left, right, *wider, out=out)
    else:
        torch.mm(left, right, *wider, out=out)


def _workspace(op: Op, measured: Measured) -> int:
    left, _, total = op.operands
    direct = cpu_stands_in.get() or _is_direct(left, total)
    rounded = 0 if direct else total.numel * left.dtype.itemsize + total.nbytes
    return MM.workspace(op, measured) + rounded


_STARTS, _ADDS = (
    dataclasses.replace(MM, run=functools.partial(_product, adds=adds), workspace=_workspace)
    for adds in (False, True)
)


def sums_in_place(op: Op) -> bool:
    return op.kind.run is torch.mm


def into_total(product: Op, adds: bool) -> Op:
    """The product, as one whose result may be wider than its operands, and may be added to."""
    return dataclasses.replace(product, kind=_ADDS if adds else _STARTS)
