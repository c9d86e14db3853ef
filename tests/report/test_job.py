"""`memopt.profile` with `memory` or `card`: whether the whole job fits."""

import copy
import functools
import re

import pytest
import torch
from memory import peak_bytes
from torch import nn

import memopt
from memopt.host.residence import Residence
from memopt.plan.layout.reserve import Event
from memopt.report.allocator import reserved_bytes
from memopt.report.target import named_machine
from memopt.sizes import parse_bytes

CPU, MIB = torch.device("cpu"), 1 << 20


class Stack(nn.Sequential):
    """A MiB of weights for every 7 layers. It returns its loss."""

    def __init__(self, depth=8, breaks=False):
        super().__init__(*(nn.Linear(192, 192) for _ in range(depth)))
        self.breaks = breaks

    def forward(self, x):
        return self.layers(self.layers(x, 0), 1).square().mean()

    def layers(self, x, half):
        if self.breaks:
            torch._dynamo.graph_break()
        for layer in list(self)[half::2]:
            x = x + layer(x).tanh()
        return x


def train(model, optimizer, rows, accumulate=1):
    for _ in range(2):
        for _ in range(accumulate):
            model(torch.ones(rows, 192)).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    ("memory", "optimizer", "streams"),
    [
        ("16MiB", torch.optim.AdamW, False),
        ("3MiB", torch.optim.AdamW, True),
        ("3MiB", functools.partial(torch.optim.SGD, momentum=0.9), True),
    ],
)
def test_the_answer_is_what_optimize_then_does(memory, optimizer, streams):
    model, options = Stack(), {"memory": memory, "device": "cpu"}
    report = memopt.profile(model, (64, 192), optimizer=optimizer, **options)
    assert report.fits and bool(report.job.host.total) == streams

    exec(report.job.verdict.advice, {"memopt": memopt, "model": model})
    train(model, optimizer(model.parameters()), 64)
    status = memopt.status(model)
    memopt.restore(model)
    assert report.memopt.predicted_bytes == pytest.approx(status.plans[-1].peak_bytes, rel=0.02)
    assert report.job.host[:4] == status.placement.host
    assert report.job.memopt[:3] == status.placement.card[:3]


@pytest.mark.parametrize("breaks", [False, True])
def test_the_memory_that_would_fit_does(breaks):
    model = Stack(breaks=breaks)
    report = memopt.profile(model, (512, 192), memory="1MiB", device="cpu")
    assert report.fits is False and "memopt does not fit in 1.0 MiB" in str(report)
    (memory,) = re.findall(r'memory="(.*?)"', report.job.verdict.advice)
    assert [point.argument for point in report.tradeoffs] == [f'memory="{memory}"']
    assert parse_bytes(memory) >= report.job.memopt.total
    assert memopt.profile(model, (512, 192), memory=memory, device="cpu").fits

    memopt.optimize(model, (512, 192), memory=memory, device="cpu")
    train(model, torch.optim.AdamW(model.parameters()), 512)
    memopt.restore(model)


@pytest.mark.parametrize(
    ("rows", "accumulate", "foreach"), [(8, 1, True), (512, 1, False), (96, 3, False)]
)
def test_eagers_job_is_its_loops_peak(rows, accumulate, foreach):
    model, optimizer = Stack(), functools.partial(torch.optim.AdamW, foreach=foreach)
    options = {"optimizer": optimizer, "accumulate": accumulate, "measure": False}
    eager = memopt.profile(model, (rows, 192), **options).job.eager
    assert eager.weights == eager.gradients and bool(eager.optimizer_step) == foreach

    def loop():
        twin = copy.deepcopy(model)
        train(twin, optimizer(twin.parameters()), rows, accumulate)

    assert eager.total == pytest.approx(peak_bytes(loop, CPU), rel=0.03)


def test_a_host_that_is_too_small_is_named(monkeypatch):
    monkeypatch.setattr("memopt.host_memory.available", lambda: MIB)
    report = memopt.profile(Stack(), (64, 192), memory="3MiB", device="cpu")
    assert report.fits is False and "host's memory, which has 1.0 MiB" in str(report)
    assert memopt.profile(Stack(), (64, 192), memory="3MiB", card="T4").fits


def test_a_model_without_weights_on_a_card_that_is_not_here():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(1 << 14, 1 << 14, bias=False) for _ in range(8)))
    small, large = (memopt.profile(model, (4096, 1 << 14), card=card) for card in ("T4", "A100"))
    assert small.fits and not small.job.verdict.eager_fits and large.job.verdict.eager_fits
    assert small.job.memopt.total <= 14.5 * 2**30 and small.job.slowdown > large.job.slowdown
    assert small.job.memopt.weights + small.job.host.weights == 8 << 30 == large.job.memopt.weights
    assert large.job.eager.optimizer_state == 16 << 30 and "taken to be AdamW" in large.notes[0]
    assert str(large).endswith('memopt.optimize(model, memory="auto", device="cuda")')


def test_a_few_streamed_gradients_are_counted_by_their_size(monkeypatch):
    monkeypatch.setattr(Residence, "fill", lambda self: None)  # as if no room were left

    def activations(trained):
        with torch.device("meta"):
            frozen = (nn.Linear(4096, 4096).requires_grad_(False) for _ in range(40))
            model = nn.Sequential(*frozen, nn.Linear(4096, trained))
        job = memopt.profile(model, (64, 4096), memory="2GiB", card="T4").job
        return job.memopt.activations

    staying, streaming = 8, 512
    assert activations(streaming) - activations(staying) < 32 * MIB


def test_a_step_that_needs_whole_blocks_reserves_all_that_the_cap_allows():
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(1 << 17, 1024), nn.Linear(1024, 1024))
    job = memopt.profile(model, (64,), memory="860MiB", card="T4").job
    assert job.verdict.fits and job.memopt.total == pytest.approx(860 * MIB, rel=0.04)
    assert job.memopt.total - job.memopt.allocator < 640 * MIB


@pytest.mark.filterwarnings("error::UserWarning")
def test_attention_with_dropout_is_fused_as_on_a_card():
    layer, length = nn.TransformerEncoderLayer(64, 4, 64, batch_first=True), 4096
    for card in ("A100", None):
        report = memopt.profile(layer, (1, length, 64), measure=False, card=card, device="cpu")
        for side in (report.eager, report.memopt):
            assert (side.predicted_bytes > 4 * length**2) == (card is None)


def test_a_language_models_shape_gets_labels_and_no_square_mask(llama):
    length = 1 << 14
    report = memopt.profile(llama, (1, length), memory="8GiB")
    assert "also given as labels" in report.notes[0] and report.fits
    logits = length * 2048 * 4
    assert 3 * logits < report.job.eager.activations < 3 * logits + length**2


def test_a_model_that_reads_values_is_planned_for_a_card_that_is_not_here():
    class Picky(Stack):
        def forward(self, x):
            x = self.layers(x, 0)
            return self.layers(x if x.abs().sum().item() else x[:1], 1).square().mean()

    report = memopt.profile(Picky(depth=4), (4096, 192), card="A100")
    assert report.fits and any("one forward was run" in note for note in report.notes)
    assert report.memopt.predicted_bytes > 4 * 4096 * 192 * 4  # each layer's input


def test_padded_batches_may_fill_a_budget(monkeypatch):
    monkeypatch.setattr("memopt.report.profiling._QUICK_CURVE", 0)
    model = nn.Sequential(nn.Embedding(8, 192), Stack())
    tight, roomy = (
        memopt.profile(model, (256, 250), budget=budget, card="H100")
        for budget in ("400MiB", "8GiB")
    )
    step = tight.job.memopt.activations + tight.job.memopt.gradients - tight.resident["inputs"]
    assert tight.memopt.predicted_bytes < step == (400 - 2 * 33) * MIB
    assert roomy.job.memopt.total < 2048 * MIB


def test_eagers_elementwise_time_is_its_traffic():
    class Chain(nn.Module):
        def forward(self, x):
            return x.sin().cos().tanh().exp()

    report = memopt.profile(Chain(), (1 << 14, 1 << 14), card="H100", mode="inference")
    assert report.job.slowdown == pytest.approx(1 / 4, rel=0.05)  # one pass, in place of four


@pytest.mark.parametrize("name", ["4090", "rtx4090", "RTX-4090", "GeForce RTX 4090"])
def test_a_cards_spellings(name):
    assert named_machine(name).card.name == "GeForce RTX 4090"


def test_the_allocator_returns_unused_blocks_only_at_its_limit():
    sizes = (40 * MIB, -40 * MIB, 60 * MIB, -60 * MIB)
    events = [Event(abs(size), size) for size in sizes]
    assert [reserved_bytes(events, n * MIB) // MIB for n in (100, 99, 10)] == [100, 60, 60]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"card": "B9000"}, ValueError, "T4, L4, .* H100"),
        ({"card": 4090}, TypeError, "card must be a name"),
        ({"memory": "lots"}, ValueError, "memory must be"),
        ({"memory": "1GiB", "budget": 0.5}, ValueError, "not both"),
        ({"memory": "1GiB", "device": "tpu"}, ValueError, "device must be one of cpu, cuda"),
        ({"accumulate": 0}, ValueError, "accumulate is a count"),
    ],
)
def test_bad_input(mlp, arguments, error, message):
    with pytest.raises(error, match=message):
        memopt.profile(mlp, (8, 64), **arguments)
