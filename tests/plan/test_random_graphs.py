"""On random graphs, every plan verifies and gives eager's results; and the verifier can fail."""

import copy
import dataclasses

import pytest
import torch
from compare import Lambda, assert_matches_eager
from driver.twins import Tower
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from networks import network
from torch import nn
from torch.nn import functional as F

import memopt
from memopt.plan.verify import InvalidPlan, verify

# Each keeps the shape (3, 4, 4, 4), so that any result can feed any other.
OPERATIONS = [
    lambda m, a, b: m[0](a),
    lambda m, a, b: m[1](a),
    lambda m, a, b: m[2](a),
    lambda m, a, b: m[3](a),
    lambda m, a, b: m[4](a),
    lambda m, a, b: m[5](a),
    lambda m, a, b: m[6](torch.cat([a, b], 1)),
    lambda m, a, b: a + b,
    lambda m, a, b: a * b.sigmoid(),
    lambda m, a, b: (a - b).relu_(),
    lambda m, a, b: F.gelu(a),
    lambda m, a, b: F.dropout(a, 0.25),
    lambda m, a, b: a.transpose(1, 3),
    lambda m, a, b: a.permute(0, 2, 3, 1).reshape(3, 8, 8).transpose(1, 2).reshape(a.shape),
    lambda m, a, b: a * b.mean((2, 3), keepdim=True).tanh(),
    lambda m, a, b: a - b.sum(0) / 3,
    lambda m, a, b: a.softmax(-1) @ b,
    lambda m, a, b: F.avg_pool2d(a, 3, 1, 1),
    lambda m, a, b: torch.cat([a[:, 1:], b[:, :1]], 1),
    lambda m, a, b: a + b[:, 2, None].detach(),
    lambda m, a, b: a.clone().index_fill_(1, torch.tensor([1], device=a.device), 0.5),
]
NODES = st.tuples(st.integers(0, len(OPERATIONS) - 1), st.integers(1, 3), st.integers(1, 6))


def build(nodes, returned):
    def function(*modules_and_x):
        *modules, x = modules_and_x
        values = [x.tanh()]
        for operation, first, second in nodes:
            a, b = (values[-min(back, len(values))] for back in (first, second))
            values.append(OPERATIONS[operation](modules, a, b))
        return tuple(values[-min(back, len(values))] * 1 for back in returned[:1]) + tuple(
            values[-min(back, len(values))] for back in returned[1:]
        )

    modules = [
        nn.Conv2d(4, 4, 3, padding=1),
        nn.Conv2d(4, 4, 1),
        nn.BatchNorm2d(4),
        nn.LayerNorm(4),
    ]
    modules += [nn.Linear(4, 4), nn.GroupNorm(2, 4), nn.Conv2d(8, 4, 1)]
    return Lambda(function, *modules)


@pytest.mark.parametrize("sharing", ["packed", "module_type", "none"])
@settings(max_examples=15, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    nodes=st.lists(NODES, min_size=4, max_size=14),
    returned=st.lists(st.integers(1, 6), min_size=1, max_size=3),
    budget=st.sampled_from([None, "min", 1 << 30]),
)
def test_results_equal_eagers(device, sharing, nodes, returned, budget):
    torch.manual_seed(0)
    model = build(nodes, returned).to(device, torch.float64)
    x = torch.randn(3, 4, 4, 4, device=device, dtype=torch.float64)
    ours = assert_matches_eager(model, x, sharing=sharing, budget=budget)
    for plan in memopt.status(ours).plans:
        verify(plan)


@pytest.fixture(scope="module")
def plan():
    model = memopt.optimize(network("residual"), (4, 3, 8, 8), budget=0.9)
    return memopt.status(model).plans[0]


def with_steps(plan, steps):
    return dataclasses.replace(
        plan, schedule=dataclasses.replace(plan.schedule, instructions=tuple(steps))
    )


def test_the_verifier_sees_overlapping_buffers(plan):
    verify(plan)
    stacked = tuple(dataclasses.replace(buffer, offset=0) for buffer in plan.buffers)
    with pytest.raises(InvalidPlan, match=r"overwrit|same place"):
        verify(dataclasses.replace(plan, buffers=stacked))


def test_the_verifier_sees_an_arena_that_is_too_small(plan):
    with pytest.raises(InvalidPlan, match="does not fit"):
        verify(dataclasses.replace(plan, arena_bytes=plan.arena_bytes - 64))


def test_the_verifier_sees_an_output_in_the_arena(plan):
    (output,) = (tensor for tensor in plan.schedule.lifetimes if tensor.role == "output")
    extra = dataclasses.replace(
        plan.buffers[0], offset=plan.arena_bytes, nbytes=4096, tenants=(output,)
    )
    larger = dataclasses.replace(
        plan, buffers=(*plan.buffers, extra), arena_bytes=plan.arena_bytes + 4096
    )
    with pytest.raises(InvalidPlan, match="goes to the caller"):
        verify(larger)


def test_the_verifier_sees_a_missing_step(plan):
    steps = list(plan.schedule.instructions)
    steps[0] = dataclasses.replace(steps[0], writes={})
    with pytest.raises(InvalidPlan, match="not there"):
        verify(with_steps(plan, steps))


def test_the_verifier_sees_statistics_updated_twice(plan):
    program = copy.copy(plan.schedule.program)
    update = next(op for op in program.ops if op.effect)
    fewer = dataclasses.replace(program, ops=tuple(op for op in program.ops if op is not update))
    with pytest.raises(InvalidPlan, match="repeated"):
        verify(
            dataclasses.replace(plan, schedule=dataclasses.replace(plan.schedule, program=fewer))
        )


def test_the_verifier_sees_buffers_that_would_overlap_at_other_sizes():
    model = memopt.optimize(Tower())
    for rows in (64, 48):
        model(torch.randn(rows, 16))
    verify(plan := memopt.status(model).plans[-1])
    top = max(upper for _, upper in plan.order)
    loose = tuple(pair for pair in plan.order if top not in pair)
    with pytest.raises(InvalidPlan, match="at some sizes"):
        verify(dataclasses.replace(plan, order=loose))
