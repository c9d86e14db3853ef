"""`memopt.profile`: its figures, and what it leaves alone."""

import copy
import dataclasses
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import memopt
from memopt.report import meter, profiling, subject
from memopt.report.request import Request

IMAGES = (16, 3, 32, 32)


class Wrapped(nn.Module):
    """Two layers, with something done between them."""

    def __init__(self, between):
        super().__init__()
        self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)
        self.between = between

    def forward(self, x):
        return self.second(self.between(self.first(x).tanh())).tanh()


def graph_break(x):
    torch._dynamo.graph_break()
    return x


@torch.compiler.disable
def uncaptured(x):
    return x.sin().cos()


def branch_on_data(x):
    return x if x.abs().sum().item() >= 0 else -x


def test_the_meter_sees_a_known_peak(device):
    def step():
        kept = torch.empty(1 << 20, dtype=torch.uint8, device=device)
        for _ in range(3):
            torch.empty(2 << 20, dtype=torch.uint8, device=device)
        return kept

    assert meter.peak(step, device).above(meter.at_rest(device)).allocated == 3 << 20


def test_freeing_an_older_block_does_not_lower_the_cpus_peak():
    held = []
    meter.peak(lambda: held.append(torch.empty(1 << 20)), torch.device("cpu"))

    def step():
        held.clear()
        return torch.empty(1 << 20, dtype=torch.uint8)

    assert meter.peak(step, torch.device("cpu")).allocated == 1 << 20


@pytest.mark.parametrize("mode", ["training", "inference"])
def test_predictions_match_measurements(convnet, device, mode):
    shape = (256, 3, 64, 64) if device.type == "cuda" else IMAGES
    if device.type == "cuda":  # cuDNN's float32 workspace is not predicted, and is a layer's worth
        for _ in range(12):
            convnet.insert(1, copy.deepcopy(convnet[1]))
    convnet.to(memory_format=torch.channels_last)
    report = memopt.profile(convnet, shape, mode=mode)
    assert report.eager.predicted_bytes == pytest.approx(report.eager.allocated_bytes, rel=0.05)
    assert report.memopt.allocated_bytes < report.eager.allocated_bytes
    assert report.eager.seconds > 0 < report.memopt.seconds
    assert (report.eager.reserved_bytes is None) == (device.type == "cpu")
    if device.type == "cuda":
        assert report.memopt.reserved_bytes >= 0.9 * report.memopt.allocated_bytes
        assert report.memopt.predicted_bytes == pytest.approx(
            report.memopt.allocated_bytes, rel=0.05
        )


@pytest.mark.parametrize("hidden", [128, 512])
def test_pytorchs_fused_transformer_layer_is_predicted(hidden):
    layer = nn.TransformerEncoderLayer(64, 2, hidden, batch_first=True)
    eager = memopt.profile(layer, (16, 32, 64), mode="inference").eager
    assert eager.predicted_bytes == pytest.approx(eager.allocated_bytes, rel=0.05)


def test_categories_and_modules_count_each_storage_once(mlp):
    mlp[2].weight = mlp[0].weight
    report = memopt.profile(mlp, (512, 64), optimizer=torch.optim.AdamW, measure=False)
    weights, activation = (2 * 64 * 64 + 3 * 64) * 4, 512 * 64 * 4
    assert report.resident == {
        "parameters": weights,
        "buffers": 0,
        "inputs": activation,
        "optimizer state": 2 * weights,
    }
    assert sum(row.parameters for row in report.modules) == weights
    # Each tanh saves its result, which the next layer saves too. The last is the output.
    assert {row.path: row.eager_saved for row in report.modules if row.type == "Tanh"} == {
        "1": activation,
        "3": activation,
        "5": 0,
    }
    assert report.eager.categories["outputs"] == activation
    for name, side in (("eager", report.eager), ("memopt", report.memopt)):
        beside = side.categories["workspace"] + side.categories["unused arena"]
        in_modules = sum(getattr(row, f"{name}_at_peak") for row in report.modules)
        assert in_modules + beside == side.predicted_bytes


def test_the_prediction_is_the_plan_of_optimize(convnet):
    report = memopt.profile(convnet.cpu(), IMAGES, budget=0.8)
    (plan,) = memopt.status(memopt.optimize(convnet, IMAGES, budget=0.8)).plans
    assert report.memopt.predicted_bytes == plan.peak_bytes
    recomputed = [each for each in report.decisions if each.action == "recomputed"]
    expected = sum(step.recomputed for step in plan.schedule.instructions)
    assert sum(len(each.modules) for each in recomputed) == expected > 0
    assert any(each.action == "fused" and "relu" in each.what for each in report.decisions)


@pytest.mark.parametrize("optimized", [False, True])
def test_the_model_is_left_as_it_was(convnet, device, optimized):
    x = torch.randn(4, 3, 8, 8, device=device, requires_grad=True)
    convnet(x.detach()).sum().backward()
    convnet[1].eval()
    convnet.lock = threading.Lock()  # which cannot be copied
    optimizer = torch.optim.SGD(convnet.parameters(), momentum=0.9)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    if optimized:
        memopt.optimize(convnet)
    state, attributes = copy.deepcopy(convnet.state_dict()), dict(vars(convnet))
    gradients = [(p.grad, p.grad.clone()) for p in convnet.parameters()]
    random_state = torch.get_rng_state()

    report = memopt.profile(convnet, example_inputs=x, optimizer=optimizer)

    assert report.resident["optimizer state"] == report.resident["parameters"]
    torch.testing.assert_close(convnet.state_dict(), state, rtol=0, atol=0)
    for parameter, (gradient, value) in zip(convnet.parameters(), gradients):
        assert parameter.grad is gradient and torch.equal(gradient, value)
    assert vars(convnet) == attributes and not convnet[1].training and convnet[2].training
    assert torch.equal(torch.get_rng_state(), random_state)
    assert x.grad is None and not optimizer.state
    assert memopt.status(convnet).planned_calls == 0


def test_weights_that_forward_changes_are_left_as_they_were(device):
    model = nn.Embedding(4, 8, max_norm=0.1).to(device)
    before = model.weight.detach().clone()
    memopt.profile(model, example_inputs=torch.arange(4, device=device))
    assert torch.equal(model.weight, before)


@pytest.mark.parametrize("large", [False, True])
def test_weights_that_a_later_step_changes_are_left_as_they_were(device, large, monkeypatch):
    class Decaying(nn.Linear):
        warm = False

        def forward(self, x):
            if self.warm if large else calls:
                self.weight.data.mul_(0.5)
            self.warm = True
            return super().forward(x)

    def announce(stage):
        calls.append(stage)

    if large:
        monkeypatch.setattr(profiling, "_COPIED_WEIGHT_BYTES", 0)
    model, calls = Decaying(8, 8, device=device), []
    before = model.weight.detach().clone()
    request = Request(model, (2, 8))
    profiling.Profiler(request, None, True, announce).report("model")
    assert torch.equal(model.weight, before)


def test_large_weights_that_are_only_read_are_not_copied(monkeypatch):
    monkeypatch.setattr(profiling, "_COPIED_WEIGHT_BYTES", 0)
    model = nn.Sequential(nn.Embedding(4, 8, max_norm=0.1), nn.Linear(8, 8, bias=False))
    request = Request(model, None, example_inputs=torch.arange(4))
    profiling.Profiler(request, None, False).report("model")
    twins = zip(model.parameters(), request.subject(fake=False).model.parameters())
    assert [ours.data_ptr() == twin.data_ptr() for ours, twin in twins] == [False, True]


def test_inputs_inside_a_dataclass_are_copied_and_resized():
    @dataclasses.dataclass(frozen=True)
    class Batch:
        x: torch.Tensor
        lock: object

    class Doubling(nn.Linear):
        def forward(self, batch):
            return super().forward(batch.x.mul_(2))

    model, batch = Doubling(64, 64), Batch(torch.ones(4, 64), threading.Lock())
    assert memopt.profile(model, example_inputs=batch).resident["inputs"] == 4 * 64 * 4
    assert torch.equal(batch.x, torch.ones(4, 64))
    assert 500 < memopt.max_batch_size(model, example_inputs=batch, memory="1MiB") < 2048


def test_a_list_that_the_model_fills_is_left_empty():
    class Caching(nn.Linear):
        def forward(self, x, cache):
            cache.append(super().forward(x))
            return cache[-1]

    cache = []
    memopt.profile(Caching(4, 4), example_inputs=(torch.ones(2, 4), cache), measure=False)
    assert cache == []


def test_the_mode_asked_for_is_the_mode_reported(mlp):
    with torch.inference_mode():
        assert memopt.profile(mlp, (8, 64), mode="training").eager.categories["gradients"]
    assert ", inference," in str(memopt.profile(nn.Identity(), (8, 64), mode="inference"))


def test_a_model_and_a_batch_that_fit_nowhere():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(1 << 20, 1 << 20), nn.ReLU(), nn.Linear(1 << 20, 8))
    report = memopt.profile(model, (1 << 20, 1 << 20), measure=False)
    assert report.resident["inputs"] == 4 << 40
    assert report.eager.predicted_bytes >= 2 * (4 << 40) <= report.memopt.predicted_bytes
    assert report.eager.allocated_bytes is None and report.memopt.seconds is None
    assert not [each for each in report.decisions if each.action == "eager"]
    with pytest.raises(ValueError, match="meta device cannot be run"):
        memopt.profile(model, (1, 1 << 20))


def test_autocast_is_followed(mlp, device):
    full = memopt.profile(mlp, (4096, 64), measure=False)
    with torch.autocast(device.type, torch.bfloat16):
        half = memopt.profile(mlp, (4096, 64), measure=False)
        assert mlp(torch.ones(2, 64, device=device)).dtype == torch.bfloat16
    assert half.eager.predicted_bytes < 0.7 * full.eager.predicted_bytes
    assert "bfloat16 autocast" in str(half)


@pytest.mark.parametrize("real", [False, True], ids=["gpu", "cpu"])
def test_only_eager_runs_out_of_memory(mlp, monkeypatch, real):
    step = subject.Subject.step

    def step_unless_eager(self):
        if "forward" not in vars(self.model):
            torch.empty(real << 60, dtype=torch.uint8)
            raise torch.OutOfMemoryError
        step(self)

    monkeypatch.setattr(subject.Subject, "step", step_unless_eager)
    report = memopt.profile(mlp, (512, 64))
    assert report.eager.allocated_bytes is None and report.eager.predicted_bytes > 0
    assert report.memopt.allocated_bytes > 0
    assert report.notes == ("Eager ran out of memory, so its figures are predicted only.",)


def test_the_host_is_not_asked_for_more_than_it_has(mlp, convnet, monkeypatch):
    report = memopt.profile(mlp.cpu(), (1 << 36, 64))
    assert report.eager.allocated_bytes is None and report.memopt.allocated_bytes is None
    assert report.memopt.predicted_bytes > 0 and "out of memory" in report.notes[-1]

    convnet = convnet[:3].cpu()
    eager = memopt.profile(convnet, IMAGES, measure=False).eager.predicted_bytes
    monkeypatch.setattr(meter, "room", lambda device: eager)
    report = memopt.profile(convnet, IMAGES, budget="min")
    assert report.eager.allocated_bytes is None and report.memopt.allocated_bytes > 0
    assert report.notes == ("Eager would run out of memory, so its figures are predicted only.",)


def test_the_cpu_is_not_measured_under_pytorchs_profiler(mlp):
    with torch.autograd.profiler.profile(), pytest.raises(ValueError, match="profiler runs"):
        memopt.profile(mlp.cpu(), (8, 64))


@pytest.mark.gpu
def test_eager_really_runs_out_of_memory(device):
    model = nn.Sequential(*(m for _ in range(24) for m in (nn.Linear(256, 256), nn.Tanh())))
    model, shape = model.to(device), (1 << 16, 256)  # 64 MiB a layer
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(
        (torch.cuda.memory_reserved() + (1300 << 20)) / total
    )
    try:
        report = memopt.profile(model, shape, budget=0.45)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert report.eager.allocated_bytes is None
    assert 0 < report.memopt.allocated_bytes < 0.5 * report.eager.predicted_bytes


@pytest.mark.parametrize("between", [graph_break, uncaptured])
def test_graph_breaks_are_planned_without_running(device, between):
    report = memopt.profile(Wrapped(between).to(device), (1 << 34, 64), measure=False)
    assert "2 graphs" in report.notes[0] and len(report.notes) == 1
    reasons = [each.why for each in report.decisions if each.action == "eager"]
    assert ["not captured" in reason for reason in reasons] == [True] * (between is uncaptured)
    assert report.memopt.predicted_bytes >= (4 if between is uncaptured else 2) * (64 * 4 << 34)


def test_dry_and_real_plans_agree_across_a_graph_break():
    model = Wrapped(graph_break)
    for mode in ("training", "inference"):
        dry, real = (memopt.profile(model, (512, 64), mode=mode, measure=m) for m in (False, True))
        assert dry.memopt.predicted_bytes == real.memopt.predicted_bytes


@pytest.mark.parametrize("measure", [False, True])
def test_a_model_that_reads_its_tensors(device, measure):
    report = memopt.profile(Wrapped(branch_on_data).to(device), (8192, 64), measure=measure)
    assert any("one forward was run" in note for note in report.notes) != measure
    assert report.eager.predicted_bytes >= 2 * 8192 * 64 * 4
    if measure and device.type == "cpu":  # at this size CUDA's reduction buffers would show
        assert report.eager.predicted_bytes == pytest.approx(report.eager.allocated_bytes, rel=0.05)


@pytest.mark.parametrize("measure", [False, True])
def test_a_batch_beyond_the_hosts_memory_is_not_filled(measure, monkeypatch):
    monkeypatch.setattr(meter, "room", lambda device: 1 << 20)
    with pytest.raises(ValueError, match="one forward must run, and there is no memory"):
        memopt.profile(Wrapped(branch_on_data), (8192, 64), measure=measure)


def test_the_models_own_checkpoint_is_named():
    model = Wrapped(
        lambda x: checkpoint(lambda y: y.sin().softmax(1).cos(), x, use_reentrant=False)
    )
    report = memopt.profile(model, (512, 64), budget=1.0, measure=False)
    assert any("own checkpoint" in each.why for each in report.decisions)


def test_a_budget_that_cannot_be_met_is_a_note(mlp):
    report = memopt.profile(mlp, (512, 64), budget="2KiB", measure=False)
    assert "A budget of 2.0 KiB is too small" in report.notes[0]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"input_size": None}, ValueError, "Give input_size"),
        ({"input_size": (8, 63)}, ValueError, "fails on 8x63 float32"),
        ({"input_size": (1 << 60, 64)}, ValueError, "input_size is too large"),
        ({"input_size": (0, 64)}, ValueError, "input_size must be"),
        ({"model": Wrapped(lambda x: {}["mask"])}, ValueError, "fails on .* KeyError"),
        ({"model": Wrapped(lambda x: x.images)}, ValueError, "fails on .*'Tensor' object has no"),
        ({"model": Wrapped(torch.Tensor.double)}, ValueError, "fails on .* same dtype"),
        ({"budget": 1.5}, ValueError, "budget must be"),
        ({"bugdet": 0.5}, TypeError, "bugdet"),
        ({"mode": "eval"}, ValueError, "mode must be"),
        ({"remove_grads": True}, ValueError, "for inference"),
        ({"measure": "no"}, TypeError, "measure must be"),
        ({"optimizer": "adam"}, TypeError, "optimizer must be"),
        ({"optimizer": torch.optim.LBFGS}, ValueError, "LBFGS"),
        ({"model": torch.relu}, TypeError, "torch.nn.Module"),
        ({"model": nn.LazyLinear(4)}, ValueError, "lazy"),
    ],
)
def test_bad_input(mlp, arguments, error, message):
    with pytest.raises(error, match=message):
        memopt.profile(**{"model": mlp, "input_size": (8, 64)} | arguments)
