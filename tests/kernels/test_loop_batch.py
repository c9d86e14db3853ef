import pytest
import torch

from memopt.kernels import launch
from memopt.kernels.fused_loop import FusedLoop
from memopt.kernels.loop import Loop, Operand, Store, Value
from memopt.kernels.loop_batch import MOST_LOOPS, LoopBatch, family, padded


def cast(source, target):
    operands = tuple(Operand(each.dtype, each.stride()) for each in (source, target))
    values = Value("load", (), 0), Value("cast", (0,), target.dtype)
    *rows, cols = source.shape
    return FusedLoop(Loop((), tuple(rows), (cols,), operands, values, (Store(1, 1),)))


def batch_of(pairs):
    loops = tuple(cast(*pair) for pair in pairs)
    (_,) = {family(loop.launch()) for loop in loops} - {None}
    return LoopBatch(loops), [tensor for pair in padded(pairs) for tensor in pair]


def vector(n, device):
    return torch.randn(2 * n**3 + 4, device=device)[1:]


def strided_matrix(n, device):
    return torch.randn(8 * n + 3, 67, device=device)[:, 1:40:3]


@pytest.mark.parametrize("make", [vector, strided_matrix])
@pytest.mark.parametrize("count", [3, MOST_LOOPS])
@pytest.mark.parametrize("body", ["triton", "reference"])
def test_each_loop_gets_its_own_tensors(device, monkeypatch, make, count, body):
    monkeypatch.setattr("memopt.kernels.loop_batch._PROGRAMS", 2 * count // 3)
    sources = [make((11 * n + 13) % 17, device) for n in range(count)]
    for each in sources:
        each[0], each[1], each[-1] = float("nan"), float("inf"), -float("inf")
    rooms = [torch.full((each.numel() + 1,), 7, device=device).bfloat16() for each in sources]
    pairs = [(each, room[:-1].view(each.shape)) for each, room in zip(sources, rooms)]
    kernel, tensors = batch_of(pairs)
    launch.run(kernel.launch(), *tensors) if body == "triton" else kernel.reference(*tensors)
    for (source, target), room in zip(pairs, rooms):
        torch.testing.assert_close(target, source.bfloat16(), rtol=0, atol=0, equal_nan=True)
        assert room[-1] == 7


@pytest.mark.gpu
def test_beyond_two_billion_elements(device):
    source = torch.zeros((1 << 31) + 4104, dtype=torch.float16, device=device)
    source[-3:] = 5
    flags = [torch.ones(len(source), dtype=torch.bool, device=device) for _ in range(2)]
    kernel, tensors = batch_of([(source, each) for each in flags])
    launch.run(kernel.launch(), *tensors)
    assert all(each[-3:].all() and not each[:-3].any() for each in flags)
