"""Loops over tiles: what they compute, how often, and how precisely."""

import copy
import dataclasses

import pytest
import torch
from compare import Lambda, assert_matches_eager, assert_planned, observe
from planning import in_the_last_form, plan_of
from torch import nn
from torch.nn import functional as F

import memopt
from memopt.ir import Form
from memopt.plan.verify import InvalidPlan, verify

CLASSES = 264


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.01, 0.01)


def entropy(head, x, y):
    return F.cross_entropy(head(x).float() if x.itemsize < 4 else head(x), y)


def picked(head, x, y):
    return head(x).log_softmax(-1).gather(-1, y[:, None]).mean()


def classifier(device, loss=entropy, dtype=torch.float32, trained=True):
    head = nn.Linear(8, CLASSES, bias=False).requires_grad_(trained)
    return Lambda(loss, head).to(device, dtype)


def batch(device, rows, dtype=torch.float32):
    y = torch.randint(CLASSES, (rows,), device=device)
    return torch.randn(rows, 8, device=device, dtype=dtype), y


def products_of_a_trip(model):
    steps = plan_of(model).schedule.instructions
    return sum(step.op.kind.uses_cublas for step in steps if step.trips > 1)


@pytest.mark.parametrize(
    ("loss", "dtype", "trained", "products"),
    [
        (entropy, torch.float32, True, 3),
        (entropy, torch.bfloat16, True, 3),
        (entropy, torch.bfloat16, False, 2),
        (picked, torch.float32, True, 3),
        (entropy, torch.float16, True, 4),
        (lambda head, x, y: F.cross_entropy(Clipped.apply(head(x)), y), torch.float32, True, 4),
        (lambda head, x, y: picked(head, x, y).square(), torch.float32, True, 4),
    ],
)
def test_a_head_takes_no_more_products_than_it_must(device, loss, dtype, trained, products):
    with in_the_last_form(parts=3):
        model, inputs = classifier(device, loss, dtype, trained), batch(device, 25, dtype)
        ours = assert_matches_eager(model, *inputs, budget="min")
    assert products_of_a_trip(ours) == products


def test_a_loss_scale_keeps_small_float16_gradients(device):
    def faint(head, x, y):
        return entropy(head, x, y) * 1e-6

    eager = classifier(device, faint, torch.float16)
    ours, inputs = memopt.optimize(copy.deepcopy(eager)), batch(device, 25, torch.float16)
    with in_the_last_form(parts=3):
        for model in (ours, eager):
            (model(*inputs) * 2**20).backward()
    got, expected = (model.parts[0].weight.grad.float() for model in (ours, eager))
    assert products_of_a_trip(ours)
    assert torch.dist(got, expected) < 0.01 * expected.norm()


def test_sums_over_many_tiles_are_as_precise_as_eagers(device):
    eager = classifier(device, dtype=torch.bfloat16)
    x, y = batch(device, 2048, torch.bfloat16)
    inputs = x.abs(), y % 4  # so that the tiles' sums have one sign, and the total outgrows them
    ours = memopt.optimize(copy.deepcopy(eager))
    with in_the_last_form(parts=256):
        got, theirs = observe(ours, inputs), observe(eager, inputs)
    truth, name = observe(eager.double(), inputs, torch.float64), "gradient of parts.0.weight"
    error, noise = (torch.dist(each[name].double(), truth[name]) for each in (got, theirs))
    assert error < 1.5 * noise
    steps = plan_of(ours).schedule.instructions
    assert len(steps) < 40 < max(step.trips for step in steps)


@pytest.mark.parametrize("loss", [entropy, lambda *args: picked(*args).square()])
def test_a_new_length_changes_only_the_trips(device, kernels, loss):
    eager = classifier(device, loss)
    ours, plans = memopt.optimize(copy.deepcopy(eager), kernels=kernels), []
    with in_the_last_form(parts=3):
        for rows in (25, 26, 24, 17, 9, 3, 27):
            inputs = batch(device, rows)
            torch.testing.assert_close(observe(ours, inputs), observe(eager, inputs))
            plans.append(plan_of(ours))
    assert_planned(ours)
    assert products_of_a_trip(ours)
    assert len({plan.schedule for plan in plans[1:]}) == 1


def test_the_verifier_sees_what_a_second_trip_would_miss(device):
    with in_the_last_form(parts=3):
        plan = plan_of(assert_matches_eager(classifier(device), *batch(device, 32)))

    def verify_with(form, change):
        steps = [change(s) if s.op.form is form else s for s in plan.schedule.instructions]
        schedule = dataclasses.replace(plan.schedule, instructions=tuple(steps))
        verify(dataclasses.replace(plan, schedule=schedule))

    def holding_nothing(end):
        return dataclasses.replace(end, op=dataclasses.replace(end.op, reads=()), reads={})

    def too_often(repeat):
        return dataclasses.replace(repeat, op=dataclasses.replace(repeat.op, args=(5, 5.0)))

    with pytest.raises(InvalidPlan, match="does not last"):
        verify_with(Form.ENDS, holding_nothing)
    with pytest.raises(InvalidPlan, match="past the end"):
        verify_with(Form.REPEATS, too_often)
