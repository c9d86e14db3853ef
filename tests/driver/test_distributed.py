"""Two gloo processes, on the CPU or sharing one GPU; and `nn.DataParallel`."""

import json
import re

import pytest
import torch
from driver import launch, ranks
from driver.twins import MLP, ROWS, assert_same, batch, grads, step
from torch import nn


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    device = request.config.getoption("--device", None)
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    folder = tmp_path_factory.mktemp("ranks")
    finished = launch.torchrun(ranks.__file__, device, folder)
    written = [json.loads(file.read_text()) for file in folder.glob("*.json")]
    assert len(written) == 2, finished.stderr[-3000:]
    return written, finished.stderr[-3000:]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.gpu] * (name == "sync_batch_norm"))
        for name in ranks.SCENARIOS
    ],
)
def test_two_ranks(outcomes, name):
    written, log = outcomes
    for rank in written:
        if (failure := rank.get(name, log)) is not None:
            pytest.fail(failure, pytrace=False)


@pytest.mark.gpu
def test_one_rank_with_nccl(tmp_path):
    names = [name for name in ranks.SCENARIOS if re.search("shard|gathered|fsdp", name)]
    finished = launch.torchrun(ranks.__file__, "cuda", tmp_path, *names, ranks=1)
    assert finished.returncode == 0, finished.stderr[-3000:]
    written = json.loads((tmp_path / "0.json").read_text())
    assert written == dict.fromkeys(names)


def test_a_replica_uses_its_own_weights(pair):
    twins = pair(MLP(), ROWS)

    def scenario(model):
        copies = {module: module._replicate_for_data_parallel() for module in model.modules()}
        for module, replica in copies.items():  # as `replicate` does, with other values
            replica._modules.update({k: copies[child] for k, child in module._modules.items()})
            for name, parameter in module.named_parameters(recurse=False):
                setattr(replica, name, 2 * parameter)
        output = copies[model](batch(model, ROWS))
        output.square().sum().backward()
        return output

    twins.check(scenario)
    twins.check(scenario)


@pytest.mark.gpu
def test_data_parallel_with_two_replicas(pair):
    twins = pair(MLP().cuda(), ROWS)
    eager, ours = (nn.DataParallel(m.cuda(), [0, 0]) for m in (twins.eager, twins.optimized))
    for _ in range(2):
        x = batch(eager, (8, 6))
        assert_same(step(ours, x), step(eager, x))
        assert_same(grads(ours), grads(eager))
