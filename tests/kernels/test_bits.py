import pytest
import torch

from memopt.kernels import launch
from memopt.kernels.bits import PackBits, UnpackBits


@pytest.mark.parametrize("body", ["triton", "torch"])
def test_every_byte_makes_the_round_trip(device, body):
    def run(kernel, *tensors):
        launch.run(kernel.launch(), *tensors) if body == "triton" else kernel.reference(*tensors)

    numbers = torch.arange(1283, device=device) % 256
    mask = (numbers[:, None] >> torch.arange(8, device=device) & 1).bool().flatten()
    bits, again = torch.full_like(numbers, 7, dtype=torch.uint8), ~mask
    run(PackBits(len(bits)), mask.view(torch.int64), bits)
    assert bits.tolist() == numbers.tolist()
    run(UnpackBits(len(bits)), bits, again.view(torch.int64))
    assert torch.equal(again.view(torch.uint8), mask.view(torch.uint8))
