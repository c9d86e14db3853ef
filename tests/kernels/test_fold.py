"""Folding cells of pixels into channels, as a network's first convolution needs."""

import copy

import pytest
import torch
from compare import assert_matches_eager
from planning import plan_of
from torch import nn

import memopt
from memopt.kernels import launch
from memopt.kernels.fold import Fold
from memopt.ops import stem


def both_bodies(image, cell, padding, size, dtype):
    depth = -(-image.shape[1] * cell[0] * cell[1] // 8) * 8
    like = torch.full((len(image), *size, depth), 7.0, dtype=dtype, device=image.device)
    got, expected = (like.clone().permute(0, 3, 1, 2) for _ in range(2))
    shapes = tuple(image.shape), image.stride(), tuple(got.shape)
    kernel = Fold(*shapes, cell, padding, (image.dtype, dtype))
    launch.run(kernel.launch(), image, got)
    kernel.reference(image, expected)
    return got, expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("channels", "cell", "padding", "size"),
    [(3, (2, 2), (3, 3), (10, 11)), (1, (3, 2), (0, 1), (4, 9)), (5, (4, 4), (2, 0), (3, 3))],
)
def test_it_matches_its_reference(device, dtype, channels, cell, padding, size):
    whole = torch.full((3, 15, 19, channels + 1), 5.0, device=device)
    image = whole[:, 1:-1, 2:-2, :-1].permute(0, 3, 1, 2).normal_()
    image[1, 0, 2, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    got, expected = both_bodies(image, cell, padding, size, dtype)
    torch.testing.assert_close(got, expected, atol=0, rtol=0, equal_nan=True)
    assert expected.isnan().sum() == 1


def test_inference_folds_the_image_as_it_casts_it(device, monkeypatch):
    monkeypatch.setattr(stem, "applies", lambda *_: True)
    eager, x = nn.Conv2d(3, 8, 7, 2, 3).to(device), torch.randn(2, 3, 21, 18, device=device)
    assert_matches_eager(copy.deepcopy(eager).half(), x.half(), kernels="triton")
    ours = memopt.optimize(copy.deepcopy(eager), kernels="triton")
    with torch.no_grad(), torch.autocast(device.type, torch.float16):
        torch.testing.assert_close(ours(x), eager(x), atol=3e-3, rtol=3e-3)
    program = plan_of(ours).schedule.program
    (image,) = (view.storage for view in program.inputs if view.storage not in program.parameters)
    assert [op.name for op in program.ops if image in op.reads] == ["fold"]


@pytest.mark.gpu
def test_beyond_two_to_the_31_elements(device):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of free GPU memory")
    sample = torch.randn(1, 4, 512, 512, device=device, dtype=torch.bfloat16)
    image = sample.repeat(2100, 1, 1, 1)
    out = torch.empty(2100, 256, 256, 16, device=device, dtype=image.dtype).permute(0, 3, 1, 2)
    shapes = tuple(image.shape), image.stride(), tuple(out.shape)
    launch.run(Fold(*shapes, (2, 2), (1, 1), (image.dtype,) * 2).launch(), image, out)
    assert out[-1:].equal(both_bodies(sample, (2, 2), (1, 1), (256, 256), image.dtype)[1])
