"""Average pooling and resampling. Small windows that tile the image exactly become loops."""

import dataclasses
import functools
import itertools
import operator
from typing import Any

import torch
from torch import fx

from ..ir import Form, OpKind, View, views
from .base.builder import Builder
from .base.kinds import leading
from .base.library import any_dense_layout, describe
from .base.registry import pair, rule
from .base.terms import term, varying

aten = torch.ops.aten
_LARGEST_WINDOW = 9
_BY_SAMPLE = OpKind(Form.ALLOCATES, access=leading(1, least_rank=4))

# Channels-last is wrong there on CUDA with padding: pytorch/pytorch#188344.
describe("avg_pool.*_backward", OpKind(Form.ALLOCATES, graph_safe=True))
describe("avg_pool.*", dataclasses.replace(_BY_SAMPLE, graph_safe=True), accepts=any_dense_layout)
describe("(_adaptive_avg_pool|_?upsample_).*_backward", accepts=any_dense_layout)
describe("(_adaptive_avg_pool|_?upsample_).*", _BY_SAMPLE, accepts=any_dense_layout)


def _window(b: Builder, x: View, window: Any, step: Any = (), padding: Any = 0, *rest: Any) -> Any:
    if not b.can_fuse(x) or len(x.shape) != 4 or any(pair(padding)) or (*rest, None, None, None)[2]:
        return None
    height, width = pair(window)
    tiles = pair(step or window) == (height, width) and not (
        x.shape[2] % height or x.shape[3] % width
    )
    return (height, width) if tiles and height * width <= _LARGEST_WINDOW else None


def _cells(x: View, height: int, width: int) -> View:
    """(N, C, row, column, row in the window, column in the window)"""
    (n, c, h, w), (sn, sc, sh, sw) = x.shape, x.strides
    shape = (n, c, h // height, w // width, height, width)
    return views.restride(x, shape, (sn, sc, sh * height, sw * width, sh, sw))


@rule(aten.avg_pool2d.default)
def forward(b: Builder, node: fx.Node, x: View, *args: Any) -> View | None:
    if (window := _window(b, x, *args)) is None:
        return None
    cells = _cells(x, *window)
    taps = (
        views.restride(
            cells, cells.shape[:4], cells.strides[:4], i * x.strides[2] + j * x.strides[3]
        )
        for i, j in itertools.product(*map(range, window))
    )
    total = functools.reduce(operator.add, map(term, taps))
    return b.map(total * varying(1 / (window[0] * window[1])), x.dtype)


@rule(aten.avg_pool2d_backward.default)
def backward(b: Builder, node: fx.Node, g: View, x: View, *args: Any) -> View | None:
    if (window := _window(b, x, *args)) is None:
        return None
    out, share = b.like(x, g.dtype), varying(1 / (window[0] * window[1]))
    b.assign((_cells(out, *window), term(views.along(g, range(4), 6)) * share))
    return out
