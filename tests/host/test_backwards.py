"""Backward in less usual loops: after several calls, after freezing, and with hooks."""

import pytest
import torch
from host.capped import (
    CAP,
    DEVICE,
    WIDTH,
    Tied,
    assert_like_resident,
    batch,
    capped,
    most_reserved,
    network,
)
from links import stall

from memopt.driver.shares import Shares
from memopt.host import blocks, gradients


def norms(model):
    return [each.grad.norm().item() for each in model.parameters()]


def test_weights_that_are_frozen_between_forward_and_backward_keep_their_gradients():
    def scenario(model):
        model(batch(0)).backward()
        loss = model(batch(1))
        model.layers[:8].requires_grad_(False)
        loss.backward()
        return norms(model)

    assert_like_resident(scenario)


def test_a_backward_that_fails_leaves_nothing_for_the_next():
    def fail(_):
        raise FloatingPointError

    def scenario(model):
        model(batch(0)).backward()
        for layer in model.layers[-3:]:
            node = torch.autograd.graph.get_gradient_edge(layer.weight).node
            with node.register_prehook(fail), pytest.raises(FloatingPointError):
                model(batch(1)).backward()
        model.zero_grad()
        model(batch(2)).backward()
        return norms(model)

    assert_like_resident(scenario)


def test_a_hook_that_reads_another_weights_gradient(monkeypatch):
    stall(monkeypatch, "copies", DEVICE)
    make = gradients.Sender.__init__  # with room for a whole gradient, as in a large job
    monkeypatch.setattr(gradients.Sender, "__init__", lambda s, r, ahead: make(s, r, 3 * ahead))

    def scenario(model):
        seen = []
        for layer, later in zip(model.layers, model.layers[1:]):
            layer.bias.register_hook(lambda _, w=later.weight: seen.append(w.grad.norm().item()))
        for seed in range(2):
            model(batch(seed)).backward()
        assert {type(each.weight.grad) for each in model.layers[1:]} == {torch.Tensor}
        return seen

    assert_like_resident(scenario)


def test_gradients_that_the_user_has_made_are_added_to_in_place():
    def scenario(model):
        weights, numbers = [each.weight for each in model.layers[:3]], []
        flat, own = torch.zeros(2, WIDTH, WIDTH, device=DEVICE), torch.zeros_like(weights[0])
        weights[0].grad, weights[1].grad, weights[2].grad = own, *flat
        for seed in range(2):
            model(batch(seed)).backward()
            numbers += [each.norm().item() for each in (own, *flat)] + norms(model)
            flat.zero_()
        assert blocks.on_host(own) == blocks.on_host(weights[0])
        return numbers

    assert_like_resident(scenario)


class Encoder(Tied):
    def forward(self, ids):
        return self.stack(self.layers, self.table(ids)).mean(0)


@pytest.mark.filterwarnings("ignore::memopt.MemoptWarning")
@pytest.mark.skipif(DEVICE.type != "cpu", reason="an eager rerun needs more than the cap")
def test_batched_gradients_through_two_calls():
    found = []
    for model in (network(Encoder).to(DEVICE), capped(network(Encoder), 4 * CAP // 3)):
        both, seeds = model(batch(0)) * model(batch(1)), torch.eye(2, WIDTH, device=DEVICE)
        found += torch.autograd.grad(both, model.layers[3].weight, seeds, is_grads_batched=True)
    torch.testing.assert_close(*found)


class Regressor(Tied):
    def forward(self, ids):
        return self.stack(self.layers, self.table(ids)).square().mean()


on_the_stand_in = pytest.mark.skipif(DEVICE.type != "cpu", reason="its sizes suit the CPU's cap")


@on_the_stand_in
def test_many_calls_that_are_larger_than_their_plan_was_made_for():
    model = capped(network(Regressor, depth=2), 2 * CAP)
    for rows in (22, 24):
        model(batch(0, rows)).backward()
    losses = (model(batch(0, rows)) for rows in [*range(70, 84)] * 4)
    assert most_reserved(lambda: sum(losses).backward()) <= 2 * CAP


@on_the_stand_in
def test_a_large_calls_backward_while_a_later_call_waits():
    def job():
        for loss in [model(batch(0, 384)), model(batch(1, 32))]:
            loss.backward()

    model = capped(network(Regressor))
    assert most_reserved(job) <= Shares(CAP).usable


@on_the_stand_in
def test_one_weights_gradient_through_several_calls():
    def scenario(model):
        loss = torch.stack([model(batch(seed, WIDTH // 2)) for seed in range(3)]).prod()
        return [torch.autograd.grad(loss, model.layers[8].weight)[0].norm().item()]

    assert_like_resident(scenario)
