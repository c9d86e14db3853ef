import copy

import pytest
import torch
from compare import Lambda, assert_planned, observe, step_names
from memory import step_bytes
from torch import nn

import memopt
from memopt.plan import link, offload, search
from memopt.plan.budget import Budget
from memopt.plan.layout import Policy
from memopt.plan.planner import Planner
from memopt.plan.verify import verify
from memopt.rewrite import transfers

ROWS = (4096, 512)


def noisy(depth=12):
    """Noise cannot be recomputed, so only offload can take it off the device."""
    noise = Lambda(lambda x: x * torch.rand_like(x))
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(512, 512), nn.Tanh(), noise) for _ in range(depth))
    )


def parked_bytes(plan):
    return sum(storage.nbytes for storage in plan.problem.parked)


@pytest.mark.parametrize("value", ["lots", 0, 1.5, None])
def test_a_bad_cap_is_an_error(value):
    with pytest.raises(ValueError, match="offload must be"):
        memopt.optimize(nn.Linear(2, 2), offload=value)


def test_offload_changes_nothing_on_the_cpu():
    model = memopt.optimize(noisy(2), ROWS, offload=True)
    assert "offload" not in step_names(model)


@pytest.mark.parametrize("stall", [False, True])
def test_parked_tensors_leave_before_forward_returns_and_within_the_cap(stall):
    plan = memopt.status(memopt.optimize(noisy(), ROWS, budget=1 << 32)).plans[0]
    problem = offload.park(search.simulate(plan.problem, frozenset()), 40 << 20, stall)
    parked = Planner(iter([problem]), Policy("packed", {}), 0).choose(Budget(nbytes=1 << 32))
    verify(parked)
    assert 0 < parked_bytes(parked) <= 40 << 20
    boundary = parked.schedule.boundary
    saved = {t.storage for t in parked.schedule.tensors if t.start < boundary < t.stop}
    assert saved.isdisjoint(problem.parked)


@pytest.mark.parametrize(
    ("measured", "planned"), [(55, 50), (46, 50), (40, 35.36), (27, 25), (23, 25), (12, 12.5)]
)
def test_noise_in_the_links_speed_is_rounded_away(measured, planned):
    assert link.rounded(measured * 1e9) == pytest.approx(planned * 1e9, rel=1e-3)


@pytest.mark.gpu
def test_offload_is_declined_on_a_slow_link(device, monkeypatch):
    assert 1e8 < link.measured(device) < 1e12
    monkeypatch.setattr(link, "measured", lambda device: 1e7)
    for budget in (None, 0.8):
        model = memopt.optimize(noisy().to(device), ROWS, budget=budget, offload=True)
        assert "offload" not in step_names(model)


@pytest.mark.gpu
def test_offload_when_the_gpu_is_the_default_device(device, monkeypatch):
    monkeypatch.setattr(link, "measured", lambda device: link.PCIE_5)
    with device:
        model, x = noisy(24), torch.randn(ROWS)
        ours = memopt.optimize(copy.deepcopy(model), ROWS, budget="min", offload=True)
        torch.testing.assert_close(observe(ours, [x]), observe(model, [x]), rtol=1e-3, atol=1e-2)
    assert "offload" in step_names(ours)
    assert_planned(ours)


@pytest.mark.gpu
def test_offload_lowers_the_floor_and_is_never_planned_slower(device, monkeypatch):
    monkeypatch.setattr(link, "measured", lambda device: link.PCIE_5)
    model, x = noisy(24).to(device), torch.randn(ROWS, device=device)
    plain, parking = (
        memopt.optimize(copy.deepcopy(model), ROWS, budget="min", offload=o) for o in (False, True)
    )
    assert step_bytes(parking, x) < 0.9 * step_bytes(plain, x)
    assert_planned(parking)
    plans = [
        memopt.status(memopt.optimize(model, ROWS, budget=0.8, offload=o)).plans[0]
        for o in (False, True)
    ]
    assert plans[1].schedule.seconds <= plans[0].schedule.seconds
    capped = memopt.optimize(model, ROWS, budget="min", offload="17MiB")
    assert 0 < parked_bytes(memopt.status(capped).plans[0]) <= 17 << 20


@pytest.mark.gpu
@pytest.mark.parametrize("stalled", ["copies", "computation"])
@pytest.mark.parametrize("retain", [False, True])
@pytest.mark.parametrize(
    ("speed", "budget"), [(1e12, 0.4), (5e10, "min")], ids=["overlapping", "waiting"]
)
def test_results_survive_a_stalled_stream(device, stalled, retain, speed, budget, monkeypatch):
    monkeypatch.setattr(link, "measured", lambda device: speed)
    copy_aside = transfers._copy_aside

    def slow(host, target, source, device):
        stream = transfers.side_stream(device) if stalled == "copies" else None
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)
        copy_aside(host, target, source, device)

    monkeypatch.setattr(transfers, "_copy_aside", slow)
    model = noisy().to(device)
    ours = memopt.optimize(copy.deepcopy(model), budget=budget, offload=True)
    for _ in range(2):  # new data, so that stale memory cannot pass
        x = torch.randn(ROWS, device=device)
        torch.testing.assert_close(observe(ours, [x]), observe(model, [x]), rtol=1e-3, atol=1e-2)
    if retain:
        loss, weight = ours(x.requires_grad_()).square().sum(), ours[0][0].weight
        first, second = (
            torch.autograd.grad(loss, weight, retain_graph=keep) for keep in (True, False)
        )
        torch.testing.assert_close(first, second)
    assert "prefetch" in step_names(ours)
    assert_planned(ours)
