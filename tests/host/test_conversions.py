"""Converting, moving, copying and loading a capped model."""

import copy
import io

import pytest
import torch
from compare import assert_planned
from driver.test_quantised import Adapted, four_bit, torchao
from host.capped import (
    CAP,
    DEVICE,
    WIDTH,
    assert_like_resident,
    capped,
    most_reserved,
    network,
    on_host,
    train,
)
from torch import nn, optim

import memopt
from memopt.driver.moving import weights_of
from memopt.host import blocks

# With an index, `to` copies a CPU tensor, as it would on its way to a card.
BACK = DEVICE if DEVICE.type == "cuda" else torch.device("cpu", 0)

CONVERSIONS = {
    "half": lambda model: model.half(),
    "double": lambda model: model.to(torch.float64),
    "there and back": lambda model: model.cpu().to(BACK),
    "from outside": lambda model: nn.Sequential(model, nn.Linear(2, 2)).bfloat16(),
    "a part": lambda model: model.layers.double(),
}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_a_conversion_keeps_weights_and_gradients_off_the_card(name):
    model, twin = network(), network()
    for weight in model.parameters():
        weight.grad = weight.detach().clone()
    capped(model)
    before = on_host(model)
    assert most_reserved(lambda: CONVERSIONS[name](model)) < CAP // 2
    assert on_host(model) == before and not any(blocks._idle.values())
    CONVERSIONS[name](twin)
    for ours, theirs in zip(model.parameters(), twin.parameters()):
        assert ours.dtype == ours.grad.dtype == theirs.dtype
        assert ours.cpu().equal(theirs.cpu()) and ours.grad.equal(ours)
        assert ours.device == DEVICE and blocks.on_host(ours.grad) == blocks.on_host(ours)


def test_a_model_that_fits_stays_until_a_conversion_makes_it_too_large():
    model = capped(network(depth=14).half().requires_grad_(False))
    assert not on_host(model.bfloat16())
    assert most_reserved(model.double) < CAP * 2 // 3 and len(on_host(model)) == 15


def test_training_goes_on_after_conversions_with_the_same_optimizer():
    def scenario(model):
        optimizer = optim.AdamW(model.parameters(), 1e-3, eps=1e-5)
        numbers = train(model, optimizer, [0])
        away = on_host(model)
        assert on_host(model.double().cpu().to(BACK).float()) == away
        return numbers + train(model, optimizer, [1])

    assert_planned(assert_like_resident(scenario, network(depth=8), CAP * 3 // 2))


@pytest.mark.parametrize("linear", [four_bit, lambda: torchao("Int8WeightOnlyConfig")])
def test_quantised_weights_are_moved_copied_and_restored(linear):
    model = capped(Adapted(linear(), WIDTH, depth=24))
    before = sum(map(blocks.on_host, weights_of(model)))
    for each in (model.cpu().to(DEVICE), copy.deepcopy(model)):
        assert sum(map(blocks.on_host, weights_of(each))) >= before > 0
    assert not any(map(blocks.on_host, weights_of(memopt.restore(model))))


def test_deep_copies_stay_off_the_card():
    model, copies = capped(network()), []
    makers = copy.deepcopy, optim.swa_utils.AveragedModel, lambda m: copy.deepcopy(m.state_dict())
    assert most_reserved(lambda: copies.extend(make(model) for make in makers)) < CAP // 8
    expected = network().to(DEVICE).state_dict()
    model.table.weight.data.zero_()
    for each in (copies[0].state_dict(), copies[1].module.state_dict(), copies[2]):
        torch.testing.assert_close(each, expected, rtol=0, atol=0)
    assert not on_host(memopt.restore(copies[0]))


@pytest.mark.parametrize("where", [None, DEVICE])
def test_a_checkpoint_is_not_loaded_onto_the_card(where):
    model, file, loaded = capped(network()), io.BytesIO(), {}
    torch.save(model.state_dict() | {"other": torch.ones(WIDTH, 100, device=DEVICE)}, file)
    file.seek(0)
    assert most_reserved(lambda: loaded.update(torch.load(file, where))) < CAP // 4
    assert not blocks.on_host(loaded.pop("other"))
    torch.testing.assert_close(loaded, dict(model.state_dict()), rtol=0, atol=0)
