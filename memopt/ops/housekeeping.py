"""Operators that no model calls: memopt adds them to keep its own books."""

from typing import Any

import torch

from .. import compat
from ..ir import Form, OpKind


def _count_up(*counters: torch.Tensor) -> None:
    compat.tensors.add_to_all(counters, 1)


def _copy_out(*gradients: torch.Tensor) -> Any:
    copies = compat.tensors.copy_all(gradients)
    return copies if len(copies) > 1 else copies[0]


def _zero(*, out: torch.Tensor) -> None:
    out.zero_()


COUNT_UP = OpKind(Form.ALLOCATES, _count_up, recomputable=False, graph_safe=True)
COPY_OUT = OpKind(Form.ALLOCATES, _copy_out)
ZEROS = OpKind(Form.FILLS, _zero, graph_safe=True)
OLD_VALUE = OpKind(Form.ALLOCATES, torch.clone, recomputable=False)  # of an input about to change
