"""Hooks on tensors see the gradient that they see in eager, wherever they were made."""

import copy

import pytest
import torch
from compare import Lambda
from driver.twins import MLP, ROWS, assert_same, batch, grads, loss_of, step

pytestmark = pytest.mark.settings(sharing="none")


def on_the_output(first, second, x):
    y = second(first(x))
    y.register_hook(lambda g: g * -0.5)
    return y


def on_what_crosses_a_break(first, second, x):
    h = first(x)
    h.register_hook(lambda g: g * 0.5)
    y = second(h)
    return y + h if y.sum() < 1e9 else y


def removed(first, second, x):
    h = first(x)
    handle = h.register_hook(lambda g: g * 0.5)
    y = second(h)
    handle.remove()
    return y


def after_its_use(first, second, x):
    h = first(x)
    y = second(h)
    h.register_hook(lambda g: g.clamp(-0.1, 0.1))
    return y * h


def before_a_change_in_place(first, second, x):
    h = first(x)
    h.register_hook(lambda g: g + 1)
    return second(h.relu_())


def on_one_of_two_views(first, second, x):
    a, b = first(x).chunk(2, 1)
    y = second(torch.cat([a.tanh(), b], 1))
    a.register_hook(lambda g: g * 3)
    return y[:, :3] * a + b


FORWARDS = [
    *(on_the_output, on_what_crosses_a_break, removed, after_its_use),
    *(before_a_change_in_place, on_one_of_two_views),
]


@pytest.mark.may_fall_back
@pytest.mark.parametrize("forward", FORWARDS)
def test_a_hook_made_in_forward(pair, forward):
    def scenario(model):
        output = model(batch(model, ROWS))
        output.register_hook(lambda g: g + 1)  # runs after forward's own
        loss_of(output).backward()

    pair(Lambda(forward, MLP(), MLP()), ROWS).check(scenario)


def test_a_hook_reads_python_values_when_it_runs(pair):
    class Reversal(MLP):
        strength = 1.0

        def forward(self, x):
            h = self.first(x).tanh()
            h.register_hook(lambda g: g * -self.strength)
            return self.last(h)

    def scenario(model):
        loss = loss_of(model(batch(model, ROWS)))
        model.strength = 0.25
        loss.backward()

    pair(Reversal(), ROWS).check(scenario)


@pytest.mark.parametrize("forward", [on_the_output, on_what_crosses_a_break])
def test_as_a_backend_of_torch_compile(device, forward):
    eager = Lambda(forward, MLP(), MLP()).to(device)
    ours, x = copy.deepcopy(eager), batch(eager, ROWS)
    step(eager, x)
    step(torch.compile(ours, backend="memopt"), x)
    assert_same(grads(ours), grads(eager))


def view_of_the_input(mlp, x):
    rows = x.view(ROWS)
    return mlp(rows), rows


def view_of_a_weight(mlp, x):
    matrix = mlp.first.weight.T
    return x.view(ROWS) @ matrix, matrix


def view_of_a_used_view(mlp, x):
    hidden = mlp(x.view(ROWS))
    rows = hidden[1:]
    return rows[0], rows, hidden


def before_a_break(mlp, x):
    a, b = mlp(x.view(ROWS)).chunk(2, 1)
    y = a.exp() * b
    torch._dynamo.graph_break()
    return y * 2, a, b


@pytest.mark.parametrize(
    "forward", [view_of_the_input, view_of_a_weight, view_of_a_used_view, before_a_break]
)
def test_a_hook_on_a_returned_view(pair, forward):
    def scenario(model):
        x, seen = batch(model, 30).requires_grad_(), []
        output, view, *_ = model(x)
        view.register_hook(lambda g: seen.append(g) or g * 2)
        (loss_of(output) + view.sum()).backward()
        return seen, x.grad

    pair(Lambda(forward, MLP())).check(scenario)
