"""What other tools that keep weights on the host have got wrong."""

import copy
import weakref

import pytest
import torch
from compare import assert_planned
from host.capped import (
    CAP,
    DEVICE,
    VOCABULARY,
    WIDTH,
    Tied,
    assert_like_resident,
    batch,
    capped,
    network,
    on_host,
    train,
)
from links import stall
from torch import nn, optim

import memopt
from memopt.host import blocks


def test_no_more_is_pinned_than_is_needed_and_the_model_is_never_there_twice(monkeypatch):
    model, new_block = network(depth=8), blocks._new_block
    nbytes = sum(each.nbytes for each in model.parameters())
    originals = weakref.WeakSet(each.untyped_storage() for each in model.parameters())
    pinned, totals = {}, []

    def counted(size, device):
        block = new_block(size, device)
        pinned[block.address] = size
        totals.append(sum(pinned.values()) + sum(each.nbytes() for each in originals))
        return block._replace(release=lambda: (pinned.pop(block.address), block.release()))

    blocks.release_idle()
    monkeypatch.setattr(blocks, "_new_block", counted)
    capped(model)
    assert max(totals) <= nbytes + model.table.weight.nbytes
    train(model, optim.AdamW(model.parameters()), range(3))
    assert max(totals) <= 1.1 * 4 * nbytes
    assert sum(pinned.values()) <= 1.1 * sum(memopt.status(model).placement.host)


def test_tied_weights_stay_tied_and_a_head_that_is_untied_is_kept(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    model = network()
    model.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
    model.head.weight = model.table.weight
    for each in (capped(model).double().float(), copy.deepcopy(model)):
        assert each.head.weight is each.table.weight and blocks.on_host(each.head.weight)
    model.head.weight = nn.Parameter(2 * model.table.weight.detach())
    model(batch(0))
    assert blocks.on_host(model.head.weight)
    safetensors.save_model(model, tmp_path / "file")
    saved = safetensors.load_file(tmp_path / "file")
    assert saved["head.weight"].equal(2 * saved["table.weight"])
    assert saved["table.weight"].equal(network().table.weight)


def test_clipping_by_value_and_a_moving_average():
    def scenario(model):
        optimizer, numbers = optim.SGD(model.parameters(), 0.5), []
        average = optim.swa_utils.AveragedModel(model)
        for seed in range(2):
            model(batch(seed)).backward()
            nn.utils.clip_grad_value_(model.parameters(), 1e-3)
            numbers.append(nn.utils.clip_grad_norm_(model.parameters(), 1, 1).item())
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            average.update_parameters(model)
        return [*numbers, (average.module.table.weight - model.table.weight).norm().item()]

    assert_planned(assert_like_resident(scenario, network(depth=8), tolerance=1e-3))


class Sparse(Tied):
    def forward(self, ids):
        rows = nn.functional.embedding(ids, self.table.weight, sparse=True)
        return self.stack(self.layers, rows).square().mean()


def test_a_long_batch_parks_what_cannot_be_recomputed(monkeypatch):
    class Noisy(Tied):
        @staticmethod
        def stack(layers, x):
            for layer in layers:
                x = x + (layer(x) + torch.randn_like(x)).tanh() / 4
            return x

    def scenario(model):
        torch.manual_seed(1)
        (loss := model(batch(0, WIDTH))).backward()
        optim.SGD(model.parameters(), 0.1).step()
        return [loss.item()]

    stall(monkeypatch, "copies", DEVICE)
    ours = assert_like_resident(scenario, network(Noisy, depth=24), 7 * CAP // 4)
    assert memopt.status(ours).placement.host.activations > CAP // 4


def test_sparse_gradients():
    def scenario(model):
        both = optim.SparseAdam([model.table.weight]), optim.SGD(model.layers.parameters(), 0.1)
        for seed in range(4):
            (loss := model(batch(seed))).backward()
            for each in both if seed % 2 else ():
                each.step()
                each.zero_grad()
        return [loss.item()]

    assert on_host(assert_like_resident(scenario, network(Sparse, depth=8), tolerance=1e-3))


@pytest.mark.gpu
@pytest.mark.parametrize("stalled", ["copies", "computation"])
def test_layers_so_large_that_a_copy_outlasts_the_work_beside_it(stalled, monkeypatch):
    width = 7168  # 196 MiB a layer

    def scenario(model):
        optimizer, numbers = optim.SGD(model.parameters(), 1.0, 0.5), []
        x = torch.ones(16, width, device=DEVICE)
        for _ in range(2):
            for scale in (1, -2):
                (loss := model(scale * x).square().mean()).backward()
            numbers += [loss.item(), nn.utils.clip_grad_norm_(model.parameters(), 0.1).item()]
            optimizer.step()
            optimizer.zero_grad()
        return numbers

    stall(monkeypatch, stalled, DEVICE)
    start = nn.Sequential(*(nn.Linear(width, width, device=DEVICE) for _ in range(3))).cpu()
    assert len(on_host(assert_like_resident(scenario, start, 4 * CAP))) >= 2
