"""Hooks and changes to a model after `optimize`.

Each takes an ordinary step first, so that anything cached has the chance to go stale.
"""

import pytest
from driver.twins import (
    IMAGES,
    MLP,
    ROWS,
    ConvNet,
    batch,
    grads,
    step,
)
from torch import nn

pytestmark = pytest.mark.settings(sharing="module_type")


@pytest.mark.may_fall_back
def test_forward_hooks_added_and_removed_later(pair):
    twins = pair(ConvNet(), IMAGES)
    twins.step(IMAGES)

    def scenario(model):
        seen = []
        with (
            model.stem[1].register_forward_hook(lambda m, args, out: seen.append(out)),
            model.head.register_forward_pre_hook(lambda m, args: (2 * args[0],)),
        ):
            hooked = step(model, IMAGES)
        return seen, hooked, grads(model), step(model, IMAGES)

    seen, *_ = twins.check(scenario)
    assert len(seen) == 1


@pytest.mark.may_fall_back
def test_grad_cam_hooks_added_later(pair):
    twins = pair(ConvNet().eval(), IMAGES)
    twins.step(IMAGES)

    def scenario(model):
        maps, slopes = [], []
        layer = model.block
        with (
            layer.register_forward_hook(lambda m, args, out: maps.append(out)),
            layer.register_full_backward_hook(lambda m, _, out: slopes.append(out[0])),
        ):
            model(batch(model, IMAGES))[:, 1].sum().backward()
        return maps, slopes

    maps, slopes = twins.check(scenario)
    assert len(maps) == len(slopes) == 1
    assert (maps[0] * slopes[0].mean((2, 3), keepdim=True)).any()


def test_head_replaced_later(pair, device):
    twins = pair(ConvNet(), IMAGES)
    twins.step(IMAGES)

    def new_head(model, classes):
        model.head = nn.Linear(6, classes).to(device, next(model.parameters()).dtype)

    twins.change(lambda model: new_head(model, 3))
    twins.step(IMAGES)
    twins.change(lambda model: new_head(model, 7))
    assert twins.step(IMAGES).shape == (4, 7)
    twins.change(lambda model: setattr(model, "head", nn.Identity()))
    assert twins.step(IMAGES).shape == (4, 6)


def test_a_class_given_another_forward_later(pair):
    class Patched(MLP):
        pass

    twins = pair(nn.Sequential(Patched()))
    twins.step(ROWS)
    Patched.forward = lambda self, x: 2 * MLP.forward(self, x)
    twins.step(ROWS)


def test_weights_swapped_tied_and_untied_later(pair):
    def flatten(model):
        flat = nn.utils.parameters_to_vector(model.parameters()).detach()
        nn.utils.vector_to_parameters(0.9 * flat, model.parameters())
        model[0].middle.weight.data = model[0].middle.weight.data.T

    def tie(model):
        model[1].middle.weight = model[0].middle.weight

    def untie(model):
        model[1].middle.weight = nn.Parameter(2 * model[0].middle.weight.detach())

    twins = pair(nn.Sequential(MLP(), MLP()))
    twins.step(ROWS)
    for edit in (flatten, tie, untie):
        twins.change(edit)
        twins.step(ROWS)


def test_the_example_goes_through_pre_hooks_if_it_must(pair):
    model = MLP()
    model.register_forward_pre_hook(lambda _, args: args[0].flatten(1))
    pair(model, (5, 2, 3)).step((5, 2, 3))
