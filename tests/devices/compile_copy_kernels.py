"""Compiles the copy kernels for the compute capabilities given, without a GPU."""

import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from memopt.kernels import copy as kernels


def ptx(dst, src, affine=None, remote=None):
    launch = kernels.plan(dst, src, affine, remote)
    arguments = dst, src, affine, affine, *launch.arguments
    compiled = launch.kernel.warmup(*arguments, grid=(1,), **launch.options)
    assert compiled.asm["cubin"]
    return compiled.asm["ptx"]


def vectors(code, access):
    return re.search(rf"{access}\.global\.(v4\.b32|v2\.b64)", code)


def main(capability):
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,  # Triton keeps its kernels by device
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)

    pixels = torch.empty(2, 31, 33, 3, dtype=torch.uint8).permute(0, 3, 1, 2)
    images = torch.empty(pixels.shape, dtype=torch.bfloat16)
    affine = torch.empty(3, 1, 1).expand(pixels.shape)
    assert vectors(ptx(images, pixels, affine, "src"), "ld")

    misaligned = torch.empty(10_004, dtype=torch.float16)[3:]
    assert vectors(ptx(torch.empty(10_001, dtype=torch.bool), misaligned, remote="src"), "ld")
    assert vectors(ptx(misaligned, torch.empty(10_001, dtype=torch.int64), remote="dst"), "st")

    code = ptx(torch.empty(128, 256, dtype=torch.int16), torch.empty(256, 128).bfloat16().t())
    assert vectors(code, "ld") and vectors(code, "st") and f".target sm_{capability}" in code

    far_apart = torch.empty(2**31, dtype=torch.bool).as_strided((2, 64), (2**30, 1))
    assert vectors(ptx(torch.empty(2, 64, dtype=torch.float64), far_apart), "st")


if __name__ == "__main__":
    for each in sys.argv[1:]:
        main(int(each))
