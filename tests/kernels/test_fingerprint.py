import pytest
import torch

from memopt.kernels import fingerprint, launch


def by_kernel(tensors):
    device = tensors[0].device
    table = fingerprint.table([tensor.data_ptr() for tensor in tensors]).to(device)
    blocks = fingerprint.blocks([tensor.nbytes for tensor in tensors]).to(device)
    launch.run(fingerprint.launch(len(tensors), len(blocks)), table, blocks)
    return table[: len(tensors)].tolist()


def by_reference(tensors):
    return [fingerprint.reference(tensor).item() for tensor in tensors]


def last_bit(x):
    x.view(-1).view(torch.uint8)[-x.itemsize] ^= 1


CHANGES = [
    last_bit,
    lambda x: x.neg_(),
    lambda x: x[:, 1].neg_(),
    lambda x: x.mul_(2),
    lambda x: x.copy_(x.flip(0)),
    lambda x: x.copy_(x.roll(2, 1)),
    lambda x: x.zero_(),
]


@pytest.mark.parametrize("take", [by_kernel, by_reference])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_a_change_shows_in_that_tensors_fingerprint_alone(device, take, dtype):
    shapes = [(2, 4), (64, 64), (3, 8192), (129, 130)]
    tensors = [torch.randn(shape, device=device).to(dtype) for shape in shapes]
    before = take(tensors)
    assert take([tensor.clone() for tensor in tensors]) == before
    for change in CHANGES:
        for at, tensor in enumerate(tensors):
            change(changed := tensor.clone())
            after = take([*tensors[:at], changed, *tensors[at + 1 :]])
            assert [a != b for a, b in zip(after, before)] == [n == at for n in range(4)]


def test_only_a_views_own_elements_count(device):
    whole = torch.randn(40, 50, device=device)
    views = [whole[:, :7], whole[3, 1:4].expand(9, 3), whole[:5].T]
    before = by_reference(views)
    whole[5:, 7:] = 0
    assert by_reference(views) == before
    whole[3, 2] += 1
    assert all(a != b for a, b in zip(by_reference(views), before))
