import copy
import itertools

import pytest
import torch
from compare import assert_matches_eager
from networks import BLOCKS, network

import memopt
from memopt import compat
from memopt.runtime import arena

POLICIES = ["packed", "module_type", "none"]


@pytest.mark.parametrize("kind", BLOCKS)
def test_module_type_is_right_on_every_shape_of_graph(device, kind):
    x = torch.randn(3, 3, 8, 8, device=device, dtype=torch.float64)
    model = network(kind, 1).to(device, torch.float64)
    for budget in ("min", 1 << 30):
        ours = assert_matches_eager(copy.deepcopy(model), x, sharing="module_type", budget=budget)
    assert any(len(buffer.tenants) > 1 for buffer in memopt.status(ours).plans[0].buffers)


@pytest.mark.parametrize("sharing", POLICIES)
def test_tensors_live_in_their_buffers(device, sharing, monkeypatch):
    arenas, written = [], []
    lease = arena.lease

    def recording_lease(*args):
        arenas.append(lease(*args))
        return arenas[-1]

    def recording_mm(a, b, *, out):
        written.append(out.data_ptr())
        return torch.mm(a, b, out=out)

    monkeypatch.setattr(compat.operators, "direct", lambda f: recording_mm if f is torch.mm else f)
    monkeypatch.setattr(arena, "lease", recording_lease)
    model = network("residual").to(device, torch.float64)
    memopt.optimize(model, (4, 3, 8, 8), sharing=sharing, budget=1 << 30)
    output = model(torch.randn(4, 3, 8, 8, device=device, dtype=torch.float64))
    output.sum().backward()

    (plan,) = memopt.status(model).plans
    if sharing == "none":
        assert written and not plan.buffers and not arenas
        return
    (memory,) = arenas
    offsets = {tensor: buffer.offset for buffer in plan.buffers for tensor in buffer.tenants}
    products = [step for step in plan.schedule.instructions if step.op.kind.run is torch.mm]
    expected = [offsets.get(tensor) for step in products for tensor in step.writes.values()]
    assert len(written) == len(expected) and expected.count(None) < len(expected) / 2
    for address, offset in zip(written, expected):
        assert offset is None or address == memory.data_ptr() + offset
    for tensor in (output, *(parameter.grad for parameter in model.parameters())):
        assert not 0 <= tensor.data_ptr() - memory.data_ptr() < memory.numel()


def keyed_plan(model):
    memopt.optimize(model, (4, 3, 16, 16), sharing="module_type", budget=1 << 30)
    return memopt.status(model).plans[0]


def test_keys_are_module_types_with_gradients_apart(device):
    for buffer in keyed_plan(network("residual").to(device)).buffers:
        kind, role = buffer.key.split(":")
        for tensor in buffer.tenants:
            if tensor.overwrites is None:
                assert tensor.role == role and kind in (tensor.origin.kind, "branch")


def test_branch_gradients_alternate_between_two_buffers(device):
    buffers = keyed_plan(network("inception", 5).to(device)).buffers
    branches = [buffer for buffer in buffers if buffer.key == "branch:gradient"]
    assert len(branches) >= 2
    firsts = [
        (t.start, n) for n, b in enumerate(branches[:2]) for t in b.tenants if not t.overwrites
    ]
    assert len(firsts) >= 4
    assert sum(a[1] != b[1] for a, b in itertools.pairwise(sorted(firsts))) >= len(firsts) / 2


def test_share_key_gives_a_module_its_own_buffers(device):
    model = network("residual").to(device)
    memopt.share_key(model[1].body[0][1], "preact")
    for buffer in keyed_plan(model).buffers:
        owners = {t.origin.path == "1.body.0.1" for t in buffer.tenants if t.overwrites is None}
        assert owners == {"preact" in buffer.key}
    assert any("BatchNorm2d[preact]" in b.key for b in memopt.status(model).plans[0].buffers)


@pytest.mark.parametrize("inplace", [True, False])
def test_inplace_can_be_switched_off(device, inplace):
    x = torch.randn(3, 3, 8, 8, device=device, dtype=torch.float64)
    ours = assert_matches_eager(network("residual", 1).to(x), x, inplace=inplace)
    tensors = memopt.status(ours).plans[0].schedule.lifetimes
    assert any(tensor.overwrites for tensor in tensors) == inplace
