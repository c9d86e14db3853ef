import copy
from dataclasses import replace

import pytest
import torch
from compare import Lambda, assert_planned, observe, step_names
from links import stall
from memory import step_bytes
from planning import plan_of, planned, priced_as
from torch import nn

import memopt
from memopt.ir import Form, OpKind
from memopt.ops import transfers
from memopt.plan.verify import InvalidPlan, verify
from memopt.runtime import probe

ROWS = (4096, 512)


def noisy(depth=12):
    """Noise cannot be recomputed, so only offload can take it off the device."""
    noise = Lambda(lambda x: x * torch.rand_like(x))
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(512, 512), nn.Tanh(), noise) for _ in range(depth))
    )


def parked_bytes(plan):
    return plan.schedule.parked_bytes


@pytest.mark.parametrize("value", ["lots", 0, 1.5, None])
def test_a_bad_cap_is_an_error(value):
    with pytest.raises(ValueError, match="offload must be"):
        memopt.optimize(nn.Linear(2, 2), offload=value)


def test_offload_changes_nothing_on_the_cpu():
    model = memopt.optimize(noisy(2), ROWS, offload=True)
    assert "offload" not in step_names(model)


class Broken(nn.Sequential):
    def forward(self, x):
        x = self[0](x)
        torch._dynamo.graph_break()
        return self[1](x)


@pytest.mark.parametrize("graphs", [1, 2])
def test_parked_tensors_leave_before_forward_returns_and_within_the_cap(device, graphs):
    model = (noisy(6) if graphs == 1 else Broken(noisy(3), noisy(3))).to(device)
    x = torch.randn(ROWS, device=device)
    with priced_as("H100"):
        plain = memopt.optimize(copy.deepcopy(model), ROWS, budget="min")
        ours = memopt.optimize(copy.deepcopy(model), ROWS, budget="min", offload="33MiB")
    step = planned(ours).plan
    assert len(step.plans) == graphs and parked_bytes(step.plans[0])
    assert sum(map(parked_bytes, step.plans)) <= 33 << 20
    assert step.peak_bytes <= 0.95 * planned(plain).plan.peak_bytes
    for schedule in (plan.schedule for plan in step.plans):
        saved = {life.storage for life in schedule.saved}
        assert saved.isdisjoint(op.writes[0] for op in schedule.fetches if op.reads[0] in saved)
    torch.testing.assert_close(observe(ours, [x]), observe(model, [x]), rtol=1e-3, atol=1e-2)
    if device.type == "cuda":
        assert step_bytes(ours, x) <= step_bytes(plain, x)
    assert_planned(ours)


def test_the_verifier_sees_a_copy_that_is_not_awaited(device):
    with priced_as("H100"):
        plan = plan_of(memopt.optimize(noisy(3).to(device), ROWS, budget="min", offload=True))
    verify(plan)
    steps = plan.schedule.instructions
    at = next(at for at, each in enumerate(steps) if each.op.kind is transfers.SENDING.finish)
    idle = replace(steps[at], op=replace(steps[at].op, kind=OpKind(Form.ALLOCATES), reads=()))
    schedule = replace(plan.schedule, instructions=(*steps[:at], idle, *steps[at + 1 :]))
    with pytest.raises(InvalidPlan, match=r"not awaited|before it arrives"):
        verify(replace(plan, schedule=schedule))


@pytest.mark.parametrize(
    ("measured", "planned"), [(55, 50), (46, 50), (40, 35.36), (27, 25), (23, 25), (12, 12.5)]
)
def test_noise_in_the_links_speed_is_rounded_away(measured, planned):
    assert probe.rounded(measured * 1e9) == pytest.approx(planned * 1e9, rel=1e-3)


@pytest.mark.gpu
def test_offload_is_declined_on_a_slow_link(device, monkeypatch):
    assert 1e8 < probe.link_speed(device) < 1e12
    monkeypatch.setattr(probe, "link_speed", lambda device: 1e7)
    for budget in (None, 0.8):
        model = memopt.optimize(noisy().to(device), ROWS, budget=budget, offload=True)
        assert "offload" not in step_names(model)


@pytest.mark.gpu
def test_offload_when_the_gpu_is_the_default_device(device, monkeypatch):
    monkeypatch.setattr(probe, "link_speed", lambda device: probe.PCIE_5)
    with device:
        model, x = noisy(24), torch.randn(ROWS)
        ours = memopt.optimize(copy.deepcopy(model), ROWS, budget="min", offload=True)
        torch.testing.assert_close(observe(ours, [x]), observe(model, [x]), rtol=1e-3, atol=1e-2)
    assert "offload" in step_names(ours)
    assert_planned(ours)


@pytest.mark.gpu
def test_offload_lowers_the_floor_and_is_never_planned_slower(device, monkeypatch):
    monkeypatch.setattr(probe, "link_speed", lambda device: probe.PCIE_5)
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


@pytest.mark.parametrize("stalled", ["copies", "computation"][: 1 + torch.cuda.is_available()])
@pytest.mark.parametrize(
    ("speed", "budget"), [(1e12, 0.45), (5e10, "min")], ids=["overlapping", "waiting"]
)
def test_results_survive_a_stalled_stream(device, stalled, speed, budget, monkeypatch):
    stall(monkeypatch, stalled, device)
    model = noisy(6).to(device)
    with priced_as("H100", link_bytes_per_second=speed):
        ours = memopt.optimize(copy.deepcopy(model), ROWS, budget=budget, offload=True)
    for _ in range(2):  # new data, so that stale memory cannot pass
        x = torch.randn(ROWS, device=device)
        torch.testing.assert_close(observe(ours, [x]), observe(model, [x]), rtol=1e-3, atol=1e-2)
    loss, weight = ours(x).square().sum(), ours[0][0].weight
    first, second = (torch.autograd.grad(loss, weight, retain_graph=keep) for keep in (True, False))
    torch.testing.assert_close(first, second)
    assert "prefetch" in step_names(ours)
    assert_planned(ours)


@pytest.mark.parametrize(("memory", "parks"), [("2GiB", False), ("100MiB", True)])
def test_under_a_cap_that_holds_the_weights_an_idle_link_spares_products(memory, parks):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(64)))
    x = torch.randn(32768, 64)
    with priced_as("H100", link_bytes_per_second=2e11):
        memopt.optimize(model, example_inputs=x, memory=memory, device="cpu")
    placement = memopt.status(model).placement
    assert (placement.host.weights, placement.host.activations > 0) == (0, parks)
    assert all(op.kind is transfers.HIDDEN_FETCH for op in plan_of(model).schedule.fetches)


def test_while_forward_waits_for_weights_their_smaller_casts_are_parked():
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(48)))
    x = torch.randn(256, 512)
    with priced_as("H100", link_bytes_per_second=1e10), torch.autocast("cpu", torch.bfloat16):
        memopt.optimize(model, example_inputs=x, memory="24MiB", device="cpu")
    schedule = plan_of(model).schedule
    backward = schedule.instructions[schedule.boundary :]
    assert sum(each.op.kind is transfers.STREAMING.start for each in backward) <= 12
