"""Attention over spans against PyTorch's, given the square mask or told only that it is causal.

pytest bench/test_attention.py -s
"""

import functools

import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.test_kernels import seconds
from memopt.kernels import attention, launch
from memopt.ops.spans import span_tables

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
BATCH, HEADS, LENGTH = 8, (32, 8), 1500
TILES = [(64, 32, 4), (64, 64, 4), (128, 32, 4), (128, 64, 4), (128, 64, 8), (128, 128, 8)]


def random(heads, width):
    values = torch.randn(BATCH, LENGTH, heads, width, device="cuda", dtype=torch.bfloat16)
    return values.transpose(1, 2)


def show(name, function):
    print(f"{name:40}{seconds(function).card * 1e3:8.3f} ms")


@pytest.mark.parametrize("width", [64, 128])
def test_rows_padded_on_the_right(width, monkeypatch):
    steps = torch.arange(LENGTH, device="cuda").expand(BATCH, -1)
    shown = steps < torch.linspace(300, LENGTH, BATCH, device="cuda")[:, None]
    mask = shown[:, None, None] & (steps[0] <= steps[0, :, None])
    query, key, value, slope = (random(heads, width) for heads in (*HEADS, *HEADS[::-1]))
    operands = [each.detach().requires_grad_() for each in (query, key, value)]

    def step(backend, square):
        with sdpa_kernel(backend):
            if square:
                repeated = (
                    each.repeat_interleave(HEADS[0] // HEADS[1], 1) for each in operands[1:]
                )
                out = F.scaled_dot_product_attention(operands[0], *repeated, mask)
            else:
                out = F.scaled_dot_product_attention(*operands, is_causal=True, enable_gqa=True)
        return out, *torch.autograd.grad(out, operands, slope)

    print(f"\nwidth {width}; PyTorch's times are of forward and backward together")
    for backend, square in [
        (SDPBackend.CUDNN_ATTENTION, True),
        (SDPBackend.EFFICIENT_ATTENTION, True),
        (SDPBackend.CUDNN_ATTENTION, False),
        (SDPBackend.FLASH_ATTENTION, False),
    ]:
        show(f"{backend.name}, {'mask' if square else 'causal'}", lambda: step(backend, square))  # noqa: B023

    expected = step(SDPBackend.EFFICIENT_ATTENTION, True)
    tables = span_tables(shown, "le", [steps], [steps], False)
    out, *gradients = (torch.empty_like(each) for each in (query, query, key, value))
    log_sums = query.new_empty(query.shape[:3], dtype=torch.float32)
    dots = (expected[0].detach().float() * slope).sum(3).contiguous()
    for body, chosen, given, rest in [
        (attention.Attention, attention._FORWARD_TILES, (query, key, value), (out, log_sums)),
        (
            attention.AttentionBackward,
            attention._BACKWARD_TILES,
            (query, key, value, slope),
            (log_sums, dots, *gradients),
        ),
    ]:
        strides = tuple(stride for each in given for stride in each.stride()[:3])
        sizes = BATCH, HEADS, (LENGTH, LENGTH), (width, width), strides
        kernel, usual = body(*sizes, width**-0.5, True, query.dtype), chosen[width]
        for tiles in dict.fromkeys([usual, *(attention._Tiles(*each) for each in TILES)]):
            monkeypatch.setitem(chosen, width, tiles)
            if launch.compile_for(kernel.launch(), 90).metadata.shared < 200_000:
                run = functools.partial(launch.run, kernel.launch(), *given, *tables, *rest)
                show(f"{body.__name__} {tuple(tiles)}{' *' * (tiles == usual)}", run)
    for ours, theirs in zip((out, *gradients), expected):
        assert (ours - theirs).float().norm() < 0.01 * theirs.float().norm()
