"""Models that Dynamo cuts into several graphs, and the account of what ran eagerly."""

import copy
import inspect
import warnings

import pytest
import torch
from compare import Lambda, assert_planned
from driver.twins import MLP, ROWS, TALL, Block, Tower, batch, step, step_peak
from memory import peak_bytes
from torch import nn
from torch._dynamo import graph_break

import memopt
from memopt.driver import limit


class Break(nn.Module):
    def forward(self, x):
        graph_break()
        return x


class BrokenBlock(Block):
    def forward(self, x):
        x = super().forward(x)
        graph_break()
        return x


class Halves(Tower):
    def forward(self, x):
        skip = self.blocks[:3](x)
        if skip.sum().isnan():
            raise FloatingPointError
        return (self.blocks[3:](skip) + skip).square().mean()


class Looping(Tower):
    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return mean_square(x)


def mean_square(x):
    return x.square().mean()


def flat_sequential():
    layers = [m for _ in range(6) for m in (nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))]
    model = Tower()
    model.blocks = nn.Sequential(*layers[:9], Break(), *layers[9:])
    return model


BROKEN = {
    "in forward": Halves,
    "in every block": lambda: Tower(BrokenBlock),
    "in a loop": lambda: Looping(BrokenBlock),
    "among torch.nn's layers": flat_sequential,
}


@pytest.mark.parametrize("where", BROKEN)
def test_one_budget_holds_across_graphs(pair, device, where):
    twins = pair(BROKEN[where](), TALL, budget=0.5, dtype=torch.float32, kernels="auto")
    twins.step(TALL)
    x = batch(twins.eager, TALL)
    assert step_peak(twins.optimized, x) <= 0.5 * step_peak(twins.eager, x)


def test_a_loose_budget_is_used_and_a_tight_one_refused(device):
    model, x = Tower(BrokenBlock).to(device), torch.randn(TALL, device=device)
    with pytest.raises(memopt.BudgetError) as refusal:
        memopt.optimize(model, TALL, budget=4096)
    least = refusal.value.minimum_bytes
    tight = step_peak(memopt.optimize(model, TALL, budget=least), x)
    loose = step_peak(memopt.optimize(model, TALL, budget=1.0), x)
    assert tight <= least and tight < loose
    assert_planned(model)


@pytest.mark.may_fall_back
def test_what_eager_parts_save_counts_towards_the_budget(optimize, device):
    class Opaque(Tower):
        @torch.compiler.disable
        def start(self, x):
            return self.blocks[:2](x)

        def forward(self, x):
            return self.blocks[2:](self.start(x)).sum()

    eager, x = Opaque().to(device), torch.randn(TALL, device=device)
    model = optimize(copy.deepcopy(eager), TALL, budget=0.75, kernels="auto")
    assert step_peak(model, x) <= 0.75 * step_peak(eager, x)
    assert "disable" in str(memopt.status(model).eager_calls)


@pytest.mark.may_fall_back  # without gradients, a loop that Dynamo skips is always counted
@pytest.mark.parametrize("where", BROKEN)
def test_a_budget_holds_across_graphs_in_inference(optimize, device, where):
    model, x = BROKEN[where]().to(device), torch.randn(TALL, device=device)
    with pytest.raises(memopt.BudgetError) as refusal:
        optimize(model, TALL, budget=4096, mode="inference", kernels="auto")
    optimize(model, TALL, budget=refusal.value.minimum_bytes, mode="inference", kernels="auto")
    with torch.no_grad():
        model.eval()(x)
        scalars = 512  # that ATen wraps Python numbers in
        assert peak_bytes(lambda: model(x), device) <= refusal.value.minimum_bytes + scalars


def test_transformer_encoder_that_inspects_its_mask(pair):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
            self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
            self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(5))

        def forward(self, x):
            return self.encoder(x, self.mask)

    pair(Encoder()).step((2, 5, 8))


def this_line():
    return inspect.currentframe().f_back.f_lineno


class Skipped(MLP):
    def forward(self, x):
        h = self.first(x)
        for _ in range(2):
            h = (h * h).tanh()
            graph_break()
        return h

    line = this_line() - 3


@pytest.mark.parametrize("grad", [True, False], ids=["grad", "no_grad"])
def test_a_skipped_frame_is_counted_every_time_and_for_every_model(device, grad):
    for _ in range(2):
        model = nn.Sequential(MLP(), Skipped()).to(device)
        memopt.optimize(model)
        with pytest.warns(memopt.MemoptWarning) as caught, torch.set_grad_enabled(grad):
            for _ in range(3):
                model(batch(model, ROWS))
        (warning,) = (each for each in caught if each.category is memopt.MemoptWarning)
        assert (warning.filename, warning.lineno) == (__file__, Skipped.line)
        assert "Skipped.forward" in str(warning.message) and "graph_break" in str(warning.message)
        status = memopt.status(model)
        assert (status.planned_calls, list(status.eager_calls.values())) == (3, [3])


@pytest.mark.parametrize("grad", [True, False], ids=["grad", "no_grad"])
def test_a_recurrent_layer_is_named(device, grad):
    model = Lambda(lambda mlp, gru, x: gru(mlp(x))[0], MLP(), nn.GRU(6, 6)).to(device)
    with pytest.warns(memopt.MemoptWarning, match="GRU"), torch.set_grad_enabled(grad):
        memopt.optimize(model)(batch(model, ROWS))


@pytest.mark.may_fall_back
def test_shapes_beyond_the_limit_run_eagerly_without_being_traced(pair, monkeypatch):
    monkeypatch.setattr(limit, "VARIANT_LIMIT", 3)
    twins = pair(Lambda(lambda layer, x: torch.stack([layer(row) for row in x]), nn.Linear(6, 6)))
    model = twins.optimized
    for rows in (2, 7, 4):
        twins.step((rows, 6))
    traced = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    with warnings.catch_warnings(record=True, action="always") as caught:
        for rows in (5, 6, 2, 5):
            twins.step((rows, 6))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == traced
    assert sum("limit" in str(each.message) for each in caught) == 1
    with torch.no_grad():  # validation has a limit of its own
        model(batch(model, (9, 6)))
    twins.step((8, 6))  # and the largest input is always planned
    status = memopt.status(model)
    assert (status.planned_calls, list(status.eager_calls.values())) == (6, [3])


@pytest.mark.may_fall_back
def test_a_passing_break_leaves_other_calls_whole(pair):
    twins = pair(MLP(), ROWS)
    twins.step(ROWS)
    with twins.optimized.middle.register_forward_hook(lambda *_: graph_break()):
        step(twins.optimized, ROWS)
    before = memopt.status(twins.optimized)
    twins.step(ROWS)
    twins.step((3, 6))
    after = memopt.status(twins.optimized)
    assert (len(after.plans), after.eager_calls) == (len(before.plans) + 1, before.eager_calls)


def test_optimize_undoes_what_its_discovery_call_did(pair, device):
    class Stateful(MLP):
        def __init__(self):
            super().__init__()
            self.batch_norm, self.calls, self.log = nn.BatchNorm1d(6), 0, []

        def forward(self, x):
            x = nn.functional.dropout(self.batch_norm(x.mul_(2)))
            self.calls += 1
            self.log.append(len(x))
            graph_break()
            return super().forward(x)

    x = torch.ones(ROWS, dtype=torch.float64, device=device)
    twins = pair(Stateful(), example_inputs=x, dtype=torch.float64)
    assert (twins.optimized.calls, twins.optimized.log) == (0, []) and x.eq(1).all()
    twins.step(ROWS)


@pytest.mark.may_fall_back
@pytest.mark.settings(dtype="float32", kernels="triton")
def test_in_place_operations_on_both_sides_of_a_break(pair):
    class InPlace(MLP):
        def forward(self, x):
            h = self.first(x)
            left, flat = h[:, :8], h.flatten()
            graph_break()
            h.relu_()
            h = self.middle(h) + flat.mean() + left.sum()
            graph_break()
            h += 1
            return self.last(h)

    pair(InPlace(), ROWS).step(ROWS)


def test_layers_added_to_a_sequential_with_a_break(pair):
    twins = pair(nn.Sequential(nn.Linear(6, 6), Break(), nn.Tanh()))
    twins.step(ROWS)
    twins.change(lambda model: model.append(nn.Sigmoid()))
    twins.step(ROWS)


class SetsItselfUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.scale = nn.ModuleList(nn.Linear(8, 8) for _ in range(2)), None

    def forward(self, x):
        for layer in self.layers:
            if self.scale is None:
                self.scale = 1 + x.std().item()
            x = layer(x * self.scale).tanh()
        return x


@pytest.mark.filterwarnings("ignore::memopt.MemoptWarning")
@pytest.mark.parametrize("example", [(4, 8), None])
def test_a_break_in_the_first_call_alone_does_not_last(device, example):
    eager, x = SetsItselfUp().to(device), torch.randn(4, 8, device=device)
    model = memopt.optimize(copy.deepcopy(eager), example)
    for _ in range(3):
        torch.testing.assert_close(model(x), eager(x))
    status = memopt.status(model)
    assert (status.planned_calls, sum(status.eager_calls.values())) == (2, 1)


def test_a_graph_whose_result_is_most_of_what_it_saves_serves_a_longer_input(device):
    def forward(layer, x):
        x = layer(x)
        graph_break()
        return x.sum()

    model = memopt.optimize(Lambda(forward, nn.Linear(8, 512)).to(device))
    counts = []
    for length in (90, 100, 110):
        model(torch.randn(length, 8, device=device)).backward()
        counts.append(len(memopt.status(model).plans))
    assert counts[2] == counts[1]


def test_a_head_in_a_replaced_forward_lowers_the_planned_share(device):
    head = nn.Linear(6, 4096, bias=False)
    model = memopt.optimize(
        Lambda(None, nn.Sequential(nn.Linear(6, 6), nn.Tanh()), head).to(device)
    )
    model.forward = lambda x: nn.functional.linear(model.parts[0](x), head.weight).sum()
    model(torch.randn(4, 6, device=device)).backward()
    assert 0 < memopt.status(model).planned_share < 0.05
