"""A tensor changes between forward and backward, in a way that leaves no version behind."""

import contextlib

import pytest
import torch
from driver.twins import assert_same, batch, grads, loss_of
from torch import nn

from memopt.runtime.backward import Backward
from memopt.streams import Fence

ROWS = (512, 160)  # weights of 160 x 160 are too large to be copied


def deep():
    return nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(160, 160), nn.GELU())))


def fused_step(model, x):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.Adam(model.parameters(), 0.05, fused=True).step()
    model.zero_grad()


def assign(model, x):
    for layer in model[::2]:
        layer.weight.data = layer.weight.data * 2


CHANGES = {
    "scaled": lambda model, x: [p.data.mul_(2) for p in model.parameters()],
    "negated": lambda model, x: [layer.weight.data.neg_() for layer in model[::2]],
    "assigned": assign,
    "fused optimizer": fused_step,
}


def assert_refused(model, loss, **options):
    with pytest.raises(RuntimeError, match="memopt recomputes"):
        loss.backward(**options)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("autocast", [False, True], ids=["plain", "autocast"])
@pytest.mark.parametrize("change", CHANGES)
def test_changed_weights_deliver_no_gradient(pair, device, change, autocast):
    twins = pair(deep(), dtype=torch.float32)

    def forward(model):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            return loss_of(model(x).float())

    x = batch(twins.eager, ROWS)
    loss = forward(twins.optimized)
    CHANGES[change](twins.optimized, x)
    assert_refused(twins.optimized, loss)
    CHANGES[change](twins.eager, x)
    twins.check(lambda model: forward(model).backward(), tolerance=5e-2 if autocast else None)


@pytest.mark.may_fall_back
@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("option", ["retain_graph", "create_graph"])
def test_other_kinds_of_backward(optimize, device, option):
    model = optimize(deep().to(device))
    loss = loss_of(model(batch(model, ROWS)))
    CHANGES["scaled"](model, None)
    assert_refused(model, loss, **{option: True})


def test_while_the_device_is_behind_backward_works_ahead_and_gives_nothing_out(pair, monkeypatch):
    twins, made, at_waits = pair(deep(), dtype=torch.float32), [], []
    collect, wait = Backward._collect, Fence.wait
    monkeypatch.setattr(Backward, "_collect", lambda *args: made.append(collect(*args)))
    monkeypatch.setattr(Fence, "wait", lambda fence: (at_waits.append(len(made)), wait(fence)))
    monkeypatch.setattr(Fence, "passed", lambda fence: False)
    model, x = twins.optimized, batch(twins.eager, ROWS)

    def made_before_waiting(calls):
        loss = sum(loss_of(model(x)) for _ in range(calls))
        made.clear(), at_waits.clear()
        loss.backward()
        return sorted(set(at_waits))

    twins.check(lambda each: loss_of(each(x)).backward())
    model.zero_grad()
    assert made_before_waiting(1) == [7]  # of 8 gradients
    (stage,) = made_before_waiting(1)  # these are added to the last, and so must not pile up
    model.zero_grad()
    assert stage < 7 and made_before_waiting(2) == [7, 8 + stage]
    model.zero_grad()
    loss = loss_of(model(x))
    CHANGES["scaled"](model, x)
    assert_refused(model, loss)


def test_a_batch_that_is_refilled_behind_autograds_back(optimize, device):
    model = optimize(deep().to(device))
    x = batch(model, ROWS)
    loss = loss_of(model(x))
    x.data.normal_()
    assert_refused(model, loss)


@pytest.mark.parametrize("versioned", [False, True])
def test_a_hook_changes_weights_that_later_stages_recompute_from(pair, device, versioned):
    twins = pair(deep(), dtype=torch.float32)
    x, model = batch(twins.eager, ROWS), twins.optimized

    def backward(model):
        with torch.autocast(device.type, torch.bfloat16):
            loss = loss_of(model(x).float())
        loss.backward()

    def change(_):
        (model[0].weight.detach() if versioned else model[0].weight.data).mul_(2)

    backward(twins.eager)
    model[6].weight.register_post_accumulate_grad_hook(change)
    with pytest.raises(RuntimeError, match="memopt recomputes"):
        backward(model)
    delivered = {name: grad for name, grad in grads(model).items() if grad is not None}
    assert "6.weight" in delivered and "0.weight" not in delivered
    assert_same(delivered, {name: grads(twins.eager)[name] for name in delivered}, tolerance=5e-2)


def test_what_nothing_is_recomputed_from_may_change(pair):
    """Backward itself then reads the new weights, as eager's does."""

    def scenario(model):
        loss = loss_of(model(batch(model, ROWS).requires_grad_()))
        model.weight.data.mul_(2)
        loss.backward()

    pair(nn.Linear(160, 160)).check(scenario)


def test_a_large_frozen_table_is_not_recomputed_from(pair, device):
    table = nn.Embedding(1 << 17, 160).requires_grad_(False)
    tokens = torch.randint(1 << 17, ROWS[:1], device=device)

    def scenario(model):
        model.zero_grad()
        loss = loss_of(model(tokens))
        model[0].weight.data.neg_()
        loss.backward()

    pair(nn.Sequential(table, *deep()), dtype=torch.float32).check(scenario)


ASSIGNMENTS = {
    "other values": lambda data: data * 2,
    "another layout": lambda data: data.T.contiguous().T,
    "another shape": lambda data: data[:1],
}


@pytest.mark.parametrize("assignment", ASSIGNMENTS)
def test_data_is_assigned_to_a_weight_of_which_eager_saved_a_view(optimize, device, assignment):
    model = optimize(nn.Linear(160, 160).to(device))
    loss = loss_of(model(batch(model, ROWS).requires_grad_()))
    model.weight.data = ASSIGNMENTS[assignment](model.weight.data)
    assert_refused(model, loss)


def test_weights_may_move_if_their_values_stay(pair):
    def scenario(model):
        loss = loss_of(model(batch(model, ROWS)))
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()
        loss.backward()

    pair(deep()).check(scenario)


@pytest.mark.parametrize("through_data", [True, False])
def test_a_weight_clipped_in_forward_gets_a_new_version_only_as_in_eager(pair, through_data):
    class Clipped(nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                (self.weight.data if through_data else self.weight).clamp_(-1, 1)
            return super().forward(x)

    def scenario(model):
        penalty = model.weight.square().sum()
        loss = penalty + loss_of(model(batch(model, ROWS)))
        with (
            contextlib.nullcontext()
            if through_data
            else pytest.raises(RuntimeError, match="inplace")
        ):
            loss.backward()
        if not through_data:
            model.zero_grad()

    pair(Clipped(160, 160)).check(scenario)


@pytest.mark.parametrize("through_data", [True, False])
def test_a_frozen_weight_that_a_later_graph_updates_is_recomputed_from_as_it_was(
    pair, through_data
):
    class Centred(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = deep()
            self.centre = nn.Parameter(torch.randn(ROWS), requires_grad=False)

        def forward(self, x):
            for layer in self.layers:
                x = layer(x - self.centre)
            torch._dynamo.graph_break()
            with torch.no_grad():
                (self.centre.data if through_data else self.centre).lerp_(x, 0.5)
            return x.square()

    twins = pair(Centred())
    for _ in range(2):
        twins.step(ROWS)
