"""Beside and inside `torch.compile`."""

import copy
import importlib.metadata

import pytest
import torch
from compare import assert_planned
from driver.twins import MLP, ROWS, Tower, assert_same, batch, grads, step, step_peak
from torch import nn
from torch._dynamo import graph_break

import memopt

pytestmark = pytest.mark.filterwarnings("error::memopt.MemoptWarning")


def test_the_users_compile_of_the_same_code_is_unaffected(device):
    class Broken(MLP):
        def forward(self, x):
            h = self.first(x)
            graph_break()
            return self.last(h)

    model = memopt.optimize(Broken().to(device), budget="min")
    for rows in range(2, 3 + torch._dynamo.config.recompile_limit):
        model(batch(model, (rows, 6)))
    symbolic, other = [], Broken().to(device)

    def backend(graph, examples):
        symbolic.append(any(isinstance(example, torch.SymInt) for example in examples))
        return graph.forward

    torch.compile(other, backend=backend)(batch(other, ROWS))
    assert symbolic == [False, False]
    model(batch(model, (20, 6)))
    assert_planned(model)


def test_a_sequential_that_the_users_compile_skipped_is_still_planned(device):
    class Break(nn.Module):
        def forward(self, x):
            graph_break()
            return x

    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), Break(), nn.Linear(6, 6), nn.Tanh())
    model.to(device)
    torch.compile(model, backend="eager")(batch(model, ROWS))
    step(memopt.optimize(model), ROWS)
    assert_planned(model)


def test_an_optimized_model_inside_the_users_compile_keeps_its_plan(pair):
    def scenario(model):
        loss = torch.compile(lambda x: model(x.sin()).square().sum(), backend="aot_eager")
        loss(batch(model, ROWS)).backward()

    pair(MLP()).check(scenario)


def test_optimize_and_status_see_through_the_users_compile(device):
    compiled = torch.compile(MLP().to(device), backend="aot_eager")
    assert memopt.optimize(compiled, ROWS) is compiled
    step(compiled, ROWS)
    assert_planned(compiled)


@pytest.fixture
def backend():
    """By name where memopt is installed; a bare checkout has no entry points."""
    installed = importlib.metadata.entry_points(group="torch_dynamo_backends", name="memopt")
    return "memopt" if installed else memopt.api.compile_backend


def test_as_a_backend(device, backend):
    eager = Tower().to(device)
    model = copy.deepcopy(eager)
    compiled = torch.compile(model, backend=backend, options={"budget": 0.4})
    for rows in (2048, 3000):  # Dynamo makes the second graph symbolic
        x = batch(eager, (rows, 16))
        assert step_peak(compiled, x) <= 0.4 * step_peak(eager, x)
        assert_same(grads(model), grads(eager))


def test_a_backend_rejects_unknown_options(backend):
    with pytest.raises(Exception, match="budgett"):
        torch.compile(MLP(), backend=backend, options={"budgett": 0.25})(torch.randn(ROWS))
