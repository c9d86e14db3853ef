"""Tensors that belong to the caller."""

import pytest
import torch
from compare import Lambda
from driver.twins import (
    IMAGES,
    MLP,
    ROWS,
    ConvNet,
    assert_same,
    batch,
    loss_of,
    step,
)
from torch import nn

import memopt


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_input_output_and_grad_output_are_never_mutated(pair, dtype):
    class Sandwich(MLP):
        """Begins and ends with operations that are tempting to run in place."""

        def __init__(self):
            super().__init__()
            self.post = nn.LayerNorm(6)

        def forward(self, x):
            return (x + self.post(super().forward(x.relu()))).sigmoid()

    twins = pair(Sandwich(), ROWS, dtype=dtype)

    def scenario(model):
        leaf, grad_output = batch(model, ROWS).requires_grad_(), batch(model, ROWS)
        x = leaf * 2
        before = [x.clone(), grad_output.clone()]
        output = model(x)
        before.append(output.clone())
        output.backward(grad_output)
        with torch.no_grad():
            prediction = model(x)
        assert_same([x, grad_output, output], before, tolerance=0)
        return output, prediction, leaf.grad

    twins.check(scenario)


@pytest.mark.settings(dtype="float32", kernels="triton")
def test_input_buffer_refilled_before_backward(pair):
    class Normalizing(ConvNet):
        """Eager autograd keeps the normalized copy and has no use for x itself."""

        def forward(self, x):
            return super().forward((x - 0.5) / 0.25)

    twins = pair(Normalizing(), IMAGES)

    def scenario(model):
        staging = batch(model, IMAGES)
        loss = loss_of(model(staging))
        staging.copy_(batch(model, IMAGES))
        loss.backward()
        return loss

    twins.check(scenario)


def test_weight_update_before_backward_is_still_an_error(pair):
    twins = pair(MLP(), ROWS)

    def scenario(model):
        stale = loss_of(model(batch(model, ROWS)))
        step(model, ROWS)
        torch.optim.SGD(model.parameters(), lr=0.01).step()
        with pytest.raises(RuntimeError, match=r"in-?place"):
            stale.backward()
        return step(model, ROWS)

    twins.check(scenario)


def test_input_requires_grad(pair):
    twins = pair(ConvNet(), IMAGES)
    twins.step(IMAGES)

    def saliency(model):
        x = batch(model, IMAGES).requires_grad_()
        return step(model, x), x.grad

    twins.check(saliency)
    twins.change(lambda model: model.eval().requires_grad_(False))
    _, gradient = twins.check(saliency)
    assert gradient.any()


OUTPUTS = {
    "plain": lambda mlp, x: mlp(x),
    "view": lambda mlp, x: mlp(x).T,
    "slice": lambda mlp, x: mlp(x)[:, 2:],
    "input": lambda mlp, x: x.add_(mlp(x.clone())),
}


@pytest.mark.parametrize("kind", OUTPUTS)
def test_output_changed_in_place_before_backward(pair, kind):
    def scenario(model):
        x = batch(model, ROWS)
        output = model(x)
        loss_of(output.mul_(2).relu_()).backward()
        return x, output

    pair(Lambda(OUTPUTS[kind], MLP())).check(scenario)


def test_a_feature_that_eager_does_not_save_may_be_changed(pair):
    class Features(MLP):
        def forward(self, x):
            h = self.first(x)
            return self.last(self.middle((h + 1).tanh()).tanh()), h

    def scenario(model):
        output, feature = model(batch(model, ROWS))
        (loss_of(output) + loss_of(feature.mul_(3))).backward()

    for budget in ("min", None):
        pair(Features(), budget=budget).check(scenario)


def test_changing_an_output_that_backward_needs_is_never_silent(pair):
    def scenario(model):
        output, alias = model(batch(model, ROWS))
        alias.mul_(2)
        with pytest.raises(RuntimeError, match="inplace"):
            output.sum().backward()

    def with_alias(mlp, x):
        output = mlp(x).sigmoid()
        return output, output.detach()

    pair(Lambda(with_alias, MLP())).check(scenario)


@pytest.mark.parametrize("training", [True, False])
def test_a_returned_clone_has_its_own_memory(pair, training):
    def with_copies(mlp, x):
        h = mlp(x)
        return h, h.clone().detach(), h.clone().flatten()

    def scenario(model):
        with torch.set_grad_enabled(training):
            h, *copies = model(batch(model, ROWS))
            h.mul_(2)
        return copies

    pair(Lambda(with_copies, MLP())).check(scenario)


def test_outputs_that_alias_stay_aliases(pair):
    def aliases(mlp, x):
        y = mlp(x)
        return y, y[1:], y.T, y.detach(), x, x[0], x.detach(), mlp.last.bias

    def scenario(model):
        x = batch(model, ROWS).requires_grad_()
        outputs = model(x)
        sum(loss_of(each) for each in outputs).backward()
        with torch.no_grad():
            outputs[1].zero_()
            x.add_(1)
        return outputs, x.grad

    pair(Lambda(aliases, MLP())).check(scenario)


def test_views_of_a_detached_slice(pair):
    def corners(conv, x):
        y = conv(x)
        rows = y[:, :, :2].detach()
        return y.sum(), rows[0, 0], rows[0, 1]

    twins = pair(Lambda(corners, torch.nn.Conv2d(3, 4, 3)))
    twins.check(lambda model: model(batch(model, IMAGES)))


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.settings(dtype="float32", kernels="triton")
def test_model_changes_its_input_in_place(pair, requires_grad):
    def scenario(model):
        leaf = batch(model, (7, 6)).requires_grad_(requires_grad)
        whole = leaf * 1
        (loss_of(model(whole[2:])) + loss_of(whole)).backward()
        return whole, leaf.grad

    pair(nn.Sequential(nn.ReLU(inplace=True), MLP())).check(scenario)


@pytest.mark.may_fall_back
def test_inputs_that_are_one_tensor_or_overlap(pair):
    def scenario(model):
        x = batch(model, (6, 6))
        apart = model(x[:5].clone(), x[1:].clone())
        overlapping, same = model(x[:5], x[1:]), model(*[x[:5]] * 2)
        loss_of(apart + overlapping + same).backward()
        return x, apart, overlapping, same

    pair(Lambda(lambda mlp, a, b: mlp(a.mul_(2) + b), MLP())).check(scenario)


SHARING_RESULTS = {
    "slices of a detached slice": lambda x, y: (y[:, :, :2].detach()[0], y[:, :, 1:].detach()[0]),
    "a slice and a detached one": lambda x, y: (y[1:], y.detach()[:, 1:]),
    "reshaped and detached": lambda x, y: (y.flatten(1), y.detach().flatten()[3:]),
    "a detached slice of the input": lambda x, y: (x.detach()[1:, 1], y),
    "the bits of another": lambda x, y: (y, y.detach().view(torch.uint8)),
    "the bits of the input": lambda x, y: (x.view(torch.uint8), y),
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.may_run_eagerly] * ("bits" in name))
        for name in SHARING_RESULTS
    ],
)
def test_results_share_memory_as_in_eager(pair, name):
    def scenario(model):
        x = batch(model, IMAGES)
        results = model(x)
        results[0].detach().zero_()
        return results, x

    results = SHARING_RESULTS[name]
    pair(Lambda(lambda conv, x: results(x, conv(x)), torch.nn.Conv2d(3, 4, 3))).check(scenario)


def test_a_detached_view_of_a_changed_input_stays_a_view_of_it(pair):
    def scenario(model):
        x = batch(model, ROWS)
        row, _ = model(x)
        row.zero_()
        return x

    pair(Lambda(lambda mlp, x: (x.mul_(2).detach()[1], mlp(x + 1)), MLP())).check(scenario)


@pytest.mark.may_fall_back
@pytest.mark.parametrize("offset", [None, 0, 7])
@pytest.mark.parametrize("returned", [False, True])
def test_as_strided_of_batches_cut_from_one_tensor(pair, offset, returned):
    def forward(mlp, x):
        window = x.as_strided((3, 6), (6, 1), offset)
        return (mlp(x), window) if returned else mlp(window)

    twins = pair(Lambda(forward, MLP()))
    data = batch(twins.eager, (20, 6))
    for start in (0, 8, 0):
        twins.check(lambda model, start=start: model(data[start : start + 5]))
    status = memopt.status(twins.optimized)
    assert (status.planned_calls, sum(status.eager_calls.values())) == (
        (3, 0) if offset is None else (2, 1)
    )
