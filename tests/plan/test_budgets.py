import copy
import dataclasses
import itertools
import pickle
import subprocess
import sys
from unittest import mock

import pytest
import torch
from compare import Lambda, assert_matches_eager, assert_planned
from memory import peak_bytes, step_bytes
from networks import network
from planning import candidates_of, plan_of, priced_as
from torch import nn
from torch.utils.checkpoint import checkpoint

import memopt
from memopt.driver.runner import Runner
from memopt.ir import live_bytes
from memopt.plan import chooser, search
from memopt.plan.budget import Budget
from memopt.plan.layout.reserve import Reservation
from memopt.runtime.cublas import cublas_bytes


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [
        ("6GiB", 6 << 30),
        ("6 GB", 6 * 10**9),
        ("512mib", 512 << 20),
        ("1.5 KiB", 1536),
        (4096, 4096),
    ],
)
def test_sizes(text, nbytes):
    assert Budget.parse(text).limit(0) == nbytes


@pytest.mark.parametrize(
    "budget", [0, 0.0, 1.5, -1, float("nan"), "6", "lots", "0 GB", True, [0.5]]
)
def test_bad_budgets_show_the_accepted_forms(budget):
    with pytest.raises((ValueError, TypeError), match=r'budget must be.*"6GiB"'):
        memopt.optimize(nn.Linear(2, 2), (1, 2), budget=budget)


def test_a_tiny_int_suggests_a_float():
    with pytest.raises(ValueError, match=r"1\.0"):
        memopt.optimize(nn.Linear(2, 2), (1, 2), budget=1)


@pytest.mark.parametrize("kind", ["residual", "dense", "unet", "squeeze_excite", "attention"])
def test_the_measured_peak_keeps_the_budget(device, kind):
    model, x = (
        network(kind, 6 - 3 * (kind in ("unet", "dense"))).to(device),
        torch.randn(32, 3, 16, 16, device=device),
    )
    x = x.repeat(16, 1, 1, 1) if device.type == "cuda" else x
    eager = step_bytes(model, x)
    memopt.optimize(model, x.shape, budget=0.45)
    assert step_bytes(model, x) <= 1.03 * 0.45 * eager
    # Plans count cuBLAS's workspace, which was made before `eager` was measured.
    cublas = cublas_bytes(x.device, True) if x.is_cuda else 0
    assert plan_of(model).eager_peak_bytes <= 1.01 * eager + cublas
    assert any(step.recomputed for step in plan_of(model).schedule.instructions)
    assert_planned(model)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["residual", "dense", "squeeze_excite"])
def test_the_smallest_plan_keeps_its_peak_from_an_empty_cache(device, kind):
    model = network(kind, 3 if kind == "dense" else 6).to(device)
    x = torch.randn(512, 3, 48, 48, device=device)
    warm = step_bytes(memopt.optimize(model, x.shape, budget="min"), x)
    torch.cuda.empty_cache()
    cold = peak_bytes(lambda: model(x).sum().backward(), device)
    assert max(warm, cold) <= 1.03 * plan_of(model).peak_bytes
    assert_planned(model)


def test_the_blocks_reserved_for_a_step_count_towards_its_peak(monkeypatch):
    def smallest():
        with priced_as("H100"):
            return plan_of(memopt.optimize(network("residual", 6), (16, 3, 16, 16), budget="min"))

    def fragmenting(schedule, housed, stretches, lent, room):
        spans = ((t.start, t.stop, t.size) for t in schedule.lifetimes if t not in housed)
        return Reservation((8 * int(live_bytes(spans, len(schedule.instructions)).max()),), 0)

    unreserved = smallest()
    monkeypatch.setattr("memopt.plan.layout.peak._WORTH_RESERVING", 0)
    monkeypatch.setattr("memopt.plan.layout.peak.reservation", fragmenting)
    plan = smallest()
    assert plan.without_outputs().peak_bytes >= sum(plan.blocks) > 0
    assert plan.peak_bytes < 4 * unreserved.outside_bytes  # so it is another plan


def test_temporaries_made_from_broadcasts_are_counted(device):
    model = Lambda(lambda x: ((x[:, None] - x).exp() + (x[:, None] * x).sin()).sum(1))
    x = torch.randn(256, device=device)
    memopt.optimize(model, example_inputs=[x], kernels="torch")
    assert step_bytes(model, x) <= 1.03 * plan_of(model).peak_bytes


def peaks_by_budget(found):
    return [chooser.choose(found, Budget(fraction=n / 40)).peak_bytes for n in range(40, 0, -1)]


def test_a_tighter_budget_never_gives_a_higher_peak(device):
    model = memopt.optimize(network("residual", 6).to(device), (16, 3, 16, 16), budget=1.0)
    peaks = peaks_by_budget(candidates_of(model))
    assert peaks == sorted(peaks, reverse=True) and peaks[-1] < peaks[0] / 2


def test_min_is_the_smallest_even_where_the_last_candidate_packs_badly(monkeypatch):
    found = candidates_of(memopt.optimize(network("residual", 6), (16, 3, 16, 16), budget=1.0))
    last, packed = list(found)[-1], found.plan

    def packed_badly(candidate, spill, tight=False):
        plan = packed(candidate, spill, tight)
        return dataclasses.replace(plan, peak_bytes=plan.peak_bytes * (1 + (candidate == last)))

    monkeypatch.setattr(found, "plan", packed_badly)
    assert chooser.choose(found, Budget.parse("min")).peak_bytes == min(peaks_by_budget(found))


def test_equal_inputs_give_equal_plans(device):
    model = network("dense", 1).to(device)
    texts = {
        str(plan_of(memopt.optimize(copy.deepcopy(model), (8, 3, 16, 16), budget="min")))
        for _ in "ab"
    }
    assert len(texts) == 1 and "recomputed" in next(iter(texts)) and "PEAK" in next(iter(texts))


def test_an_impossible_budget_names_the_minimum_and_the_module(device):
    model, size = network("residual").to(device), (16, 3, 16, 16)
    with pytest.raises(memopt.BudgetError, match=r"smallest plan needs .* module '.+'") as caught:
        memopt.optimize(model, size, budget="8KiB")
    assert "forward" not in vars(model)
    minimum = pickle.loads(pickle.dumps(caught.value)).minimum_bytes
    assert plan_of(memopt.optimize(model, size, budget=minimum)).peak_bytes == minimum
    with pytest.raises(memopt.BudgetError):
        memopt.optimize(model, size, budget=minimum - 1)


def test_a_later_shape_over_budget_warns_once(device):
    model = memopt.optimize(network("residual", 1).to(device), 8, budget="2KiB")
    with pytest.warns(memopt.MemoptWarning, match="too small") as caught:
        for _ in range(2):
            model(torch.randn(8, 3, 8, 8, device=device)).sum().backward()
    assert len(caught) == 1
    assert_planned(model)


@pytest.mark.parametrize(
    "widths", [(8, 64, 16, 96, 8, 48), (32, 32, 32, 32, 32, 32), (64, 8, 80, 8, 24, 72)]
)
def test_the_search_is_near_an_exhaustive_one(widths):
    layers = [nn.Linear(a, b, bias=False) for a, b in itertools.pairwise((16, *widths, 4))]
    model = nn.Sequential(*itertools.chain(*((layer, nn.Tanh()) for layer in layers)))
    problem = candidates_of(memopt.optimize(model, (4096, 16), budget=1 << 30)).frontiers[0].problem
    forward = problem.ops[: problem.program.boundary]
    last_use = {storage: at for at, op in enumerate(forward) for storage in op.reads}
    choices = [(s, at) for s, at in last_use.items() if problem.droppable(s)]
    assert 10 <= len(choices) <= 13
    every = (
        search.simulate(problem, frozenset(itertools.compress(choices, bits)))
        for bits in itertools.product((0, 1), repeat=len(choices))
    )
    every = {(timeline.peak, timeline.seconds) for timeline in every}
    found = [
        search.simulate(problem, search.relax(problem, p.drops)) for p in search.frontier(problem)
    ]
    assert found[-1].peak <= min(peak for peak, _ in every)
    for peak, seconds in every:
        assert min(each.seconds for each in found if each.peak <= peak) <= 1.15 * seconds


def test_the_users_checkpoint_is_honoured(device):
    def function(block, head, x):
        return head(checkpoint(block, x * 2, use_reentrant=False))

    block = nn.Sequential(nn.Linear(8, 256), nn.Tanh(), nn.Linear(256, 8)).to(device)
    model = Lambda(function, block, nn.Linear(8, 2).to(device))
    ours = assert_matches_eager(model, torch.randn(64, 8, device=device), budget=1 << 30)
    schedule = plan_of(ours).schedule
    saved = [t for t in schedule.lifetimes if t.start < schedule.boundary < t.stop]
    assert max(tensor.storage.nbytes for tensor in saved) <= 64 * 8 * 4


@pytest.mark.parametrize("use", ["one", "accumulate", "two_forwards"])
def test_no_worse_than_eager_when_parameters_dominate(device, use):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(1024, 1024), nn.ReLU()) for _ in range(8))).to(
        device
    )
    x = torch.randn(256, 1024, device=device)

    def step():
        if use == "two_forwards":
            (model(x).sum() + model(x).sum()).backward()
        for _ in range({"one": 1, "accumulate": 2}.get(use, 0)):
            model(x).sum().backward()
        model.zero_grad()

    step()
    eager = peak_bytes(step, device)
    memopt.optimize(model, x.shape)
    step()
    assert peak_bytes(step, device) <= 1.03 * eager
    assert_planned(model)


def test_the_peak_follows_whether_the_caller_keeps_a_large_output(device):
    def function(body, head, x):
        logits = head(body(x))
        return logits.square().mean(), logits.detach() * 2

    body = nn.Sequential(*(nn.Linear(256, 256) for _ in range(16)))
    model = Lambda(function, body, nn.Linear(256, 256)).to(device)
    x = torch.randn(1024, 256, device=device)
    memopt.optimize(model, x.shape, budget="min")
    kept = plan_of(model).peak_bytes
    model(x)[0].backward()
    assert plan_of(model).peak_bytes < kept
    loss, _logits = model(x)
    loss.backward()
    model(x)[0].backward()
    assert plan_of(model).peak_bytes == kept
    assert_planned(model)


NO_MATMUL = """
import torch, memopt
from torch import nn

layers = [nn.Sequential(nn.Conv2d(64, 64, 1), nn.BatchNorm2d(64), nn.ReLU()) for _ in range(12)]
model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1)).cuda().bfloat16()
x = torch.randn({batch}, 64, 64, 64, device="cuda", dtype=torch.bfloat16)
resident = torch.cuda.memory_allocated()

def peak():
    torch.cuda.reset_peak_memory_stats()
    model(x).sum().backward()
    model.zero_grad()
    return torch.cuda.max_memory_allocated() - resident

eager = peak()
memopt.optimize(model, example_inputs=(x,), budget=0.5)
ours, status = max(peak(), peak()), memopt.status(model)
assert status.planned_calls and not status.eager_calls
print(eager, ours, status.plans[-1].eager_peak_bytes, status.plans[-1].peak_bytes)
"""


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [8, 256], ids=["left to cuDNN", "counted"])
def test_cublas_workspace_where_eager_never_makes_one(batch):
    # A process makes it only once, so this needs a new one.
    command = [sys.executable, "-c", NO_MATMUL.format(batch=batch)]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    eager, ours, eager_predicted, predicted = map(int, printed.split())
    assert ours <= 0.5 * eager
    assert ours <= 1.03 * predicted
    assert eager_predicted <= 1.01 * eager


@pytest.mark.parametrize("budget", [17 << 20, 0.7])
def test_a_budget_holds_while_gradients_accumulate(device, budget):
    layers = (m for _ in range(8) for m in (nn.Linear(512, 512), nn.GELU()))
    eager, x = nn.Sequential(*layers).to(device), torch.randn(512, 512, device=device)
    ours = memopt.optimize(copy.deepcopy(eager), budget=budget)

    def accumulate(model):
        model.zero_grad()
        for _ in range(3):
            model(x).mean().backward()
        return [p.grad for p in model.parameters()]

    torch.testing.assert_close(accumulate(ours), accumulate(eager), rtol=1e-3, atol=1e-6)
    for model in (ours, eager):
        model.zero_grad()
    peaks = [peak_bytes(lambda m=m: accumulate(m), device) for m in (ours, eager)]
    loss = x.nbytes  # it is computed outside the model
    assert peaks[0] - loss <= (budget * peaks[1] if budget < 1 else budget)
    with mock.patch.object(Runner, "run", autospec=True, side_effect=Runner.run) as run:
        accumulate(ours)
    assert len({call.args[1] for call in run.call_args_list}) == 1  # the first one's plan too
