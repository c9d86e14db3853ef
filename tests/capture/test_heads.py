"""A model's logits: made in slices for its loss, and as a whole only if they are read."""

import copy
import io

import pytest
import torch
from compare import Lambda, assert_planned
from memory import peak_bytes
from torch import nn
from torch.nn import functional as F

import memopt
from memopt.plan import search
from memopt.rewrite import defer

ROWS, CLASSES = 4200, 1003
LOGITS_BYTES = ROWS * CLASSES * 4


def entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def chosen(logits, labels):
    return logits[:, :-1].float().log_softmax(-1).gather(-1, labels[:, 1:, None]).mean()


LOSSES = {
    "soft cap": lambda z, y: entropy(torch.tanh(z / 2) * 2, y),
    "shifted": lambda z, y: entropy(z.float()[..., :-1, :].contiguous(), y[:, 1:]),
    "z-loss": lambda z, y: entropy(z, y) + z.logsumexp(-1).square().mean(),
    "class weights": lambda z, y: entropy(z, y, weight=torch.arange(CLASSES).to(z), ignore_index=5),
    "smoothing": lambda z, y: entropy(z, y, label_smoothing=0.1),
    "accuracy": lambda z, y: entropy(z, y) + (z.argmax(-1) == y).float().mean(),
    "log-probabilities": chosen,
    "transposed": lambda z, y: F.cross_entropy(z.transpose(1, 2), y),
}


@pytest.fixture(autouse=True)
def any_slowdown(monkeypatch):
    monkeypatch.setattr(search, "SLOWEST", 30)  # on a GPU, so small a model is all launches


def twins(function, device, **options):
    eager = Lambda(function, nn.Linear(8, 8), nn.Linear(8, CLASSES)).to(device)
    return memopt.optimize(copy.deepcopy(eager), **{"budget": "min"} | options), eager


def batch(device, sequences=1, rows=ROWS):
    shape = sequences, rows // sequences
    return torch.randn(*shape, 8, device=device), torch.randint(CLASSES, shape, device=device)


def assert_alike(models, scenario):
    def outcome(model):
        model.zero_grad()
        return scenario(model), [p.grad for p in model.parameters()]

    torch.testing.assert_close(*map(outcome, models), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("loss", LOSSES)
def test_any_loss_over_rows_needs_less_than_its_logits(device, loss):
    models = twins(lambda body, head, x, y: LOSSES[loss](head(body(x)), y), device)
    for sequences, rows in [(1, ROWS), (3, ROWS), (2, ROWS - 122)]:
        inputs = batch(device, sequences, rows)
        assert_alike(models, lambda model, inputs=inputs: model(*inputs).backward())
        peak = peak_bytes(lambda inputs=inputs: models[0](*inputs).backward(), device)
        assert peak < 0.6 * LOGITS_BYTES
    assert_planned(models[0])


def test_log_probabilities_from_a_frozen_head_are_never_whole(device):
    def preferred(body, head, x, y):
        return F.logsigmoid(chosen(head(body(x)), y))

    models, inputs = twins(preferred, device), batch(device, 2)
    for model in models:
        model.parts[1].requires_grad_(False).bias = None
    assert_alike(models, lambda model: model(*inputs).backward())
    assert peak_bytes(lambda: models[0](*inputs).backward(), device) < 0.3 * LOGITS_BYTES
    assert_planned(models[0])


@pytest.mark.parametrize("trains", [True, False])
def test_a_gated_mlp_runs_in_rows_at_batch_1(device, trains):
    def gated(gate, up, down, x):
        return (x + down(F.silu(gate(x)) * up(x))).cumsum(1).square().mean()

    eager = Lambda(gated, nn.Linear(8, 512), nn.Linear(8, 512), nn.Linear(512, 8)).to(device)
    ours, x = memopt.optimize(copy.deepcopy(eager), budget="min"), batch(device, 1, 8192)[0]

    def step(model):
        with torch.set_grad_enabled(trains):
            loss = model(x)
        return (loss.backward(), loss) if trains else loss

    torch.testing.assert_close(step(ours), step(eager), rtol=1e-3, atol=0)
    for a, b in zip(ours.parameters(), eager.parameters()) if trains else ():
        assert torch.dist(a.grad, b.grad) < 1e-4 * b.grad.norm()
    assert peak_bytes(lambda: step(ours), device) < 8192 * 512 * 4


def with_logits(body, head, x, y):
    logits = torch.tanh(head(body(x)) / 3) * 3
    return entropy(logits, y), logits


def test_logits_that_nobody_reads_take_no_memory(device):
    (ours, _), inputs = twins(with_logits, device), batch(device)

    def step():
        with torch.autocast(device.type, torch.bfloat16):
            loss, logits = ours(*inputs)
        logits = logits.float()
        assert (logits.shape[-1], logits.dtype, logits.requires_grad) == (
            CLASSES,
            torch.float32,
            True,
        )
        loss.backward()

    step()
    assert peak_bytes(step, device) < 0.3 * LOGITS_BYTES


class Passing(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x

    @staticmethod
    def backward(context, gradient):
        return -gradient


def after_the_optimizers_step(model, loss, logits):
    loss.backward()
    torch.optim.SGD(model.parameters(), 1.0, fused=True).step()
    return logits.clone()


def differentiated(model, loss, logits):
    logits.register_hook(lambda gradient: gradient * 2)
    (logits.square().mean() + loss).backward()


def watched(model, loss, logits):
    logits.retain_grad()
    (slope,) = torch.autograd.grad(loss, logits, retain_graph=True)
    loss.backward()
    return slope, logits.grad, logits.tolist()[0][:2], "[[[" in repr(logits)


def twice(model, loss, logits):
    (slope,) = torch.autograd.grad(logits.sin().sum(), model.parts[0].weight, create_graph=True)
    (slope / 1e4).square().sum().backward()


def through_a_function(model, loss, logits):
    Passing.apply(logits).square().mean().backward()


def changed_in_place(model, loss, logits):
    logits[:, 0] = 0
    logits.mul_(2).squeeze_(0).t_()[3].sum().backward()
    return logits.clone()


def stored(model, loss, logits):
    torch.save(logits, file := io.BytesIO())
    file.seek(0)
    with torch.no_grad():
        return torch.load(file), logits.cpu().detach().numpy(), torch.cat([logits, logits])[1]


USES = [after_the_optimizers_step, differentiated, watched, twice, through_a_function]


@pytest.mark.filterwarnings("ignore::memopt.MemoptWarning")
@pytest.mark.parametrize("use", [*USES, changed_in_place, stored])
def test_logits_that_are_read_are_that_calls(device, use):
    models, inputs = twins(with_logits, device, budget=None), batch(device)
    assert_alike(models, lambda model: use(model, *model(*inputs)))
    assert type(models[0](*inputs)[1]) is not torch.Tensor
    assert bool(memopt.status(models[0]).eager_calls) == (use is twice)


def test_a_large_frozen_head_is_not_copied(device, monkeypatch):
    monkeypatch.setattr(defer, "_WORTH_BORROWING", 1 << 20)
    eager = Lambda(with_logits, nn.Linear(8, 512), nn.Linear(512, 4096).requires_grad_(False))
    ours, inputs = (
        memopt.optimize(copy.deepcopy(eager.to(device)), budget="min"),
        batch(device, 1, 512),
    )
    assert_alike((ours, eager), lambda model: after_the_optimizers_step(model, *model(*inputs)))
    weight = ours.parts[1].weight
    assert peak_bytes(lambda: ours(*inputs)[0].backward(), device) < weight.nbytes
    logits = ours(*inputs)[1]
    weight.data[3, 5] += 1
    with pytest.raises(RuntimeError, match="frozen weights have changed"):
        logits.sum()


def test_logits_of_changing_sizes(device):
    models = twins(with_logits, device)
    for sequences, rows in [(3, ROWS + 300), (2, ROWS + 200), (4, ROWS)]:
        inputs = batch(device, sequences, rows)
        assert_alike(models, lambda m, inputs=inputs: differentiated(m, *m(*inputs)))
    models[0](*inputs)[0].backward()
    assert peak_bytes(lambda: models[0](*inputs)[0].backward(), device) < 0.6 * LOGITS_BYTES


def test_what_follows_the_logits_is_no_part_of_them(device):
    def function(body, head, x, y):
        logits = head(x)
        noise = F.dropout(head(body(x)).sin())
        return entropy(logits + noise, y), logits

    def scenario(model):
        torch.manual_seed(0)
        return model(*inputs)[1] + 0

    inputs = batch(device)
    assert_alike(twins(function, device, budget=None), scenario)


ALL, SOME = slice(None), slice(1, 5)


@pytest.mark.parametrize(
    "index",
    [(ALL, SOME), (..., SOME, ALL), (SOME, ...), (..., SOME), (ALL, ALL, SOME, ...), (SOME,) * 3],
    ids=str,
)
def test_any_slice_of_the_logits(device, index):
    models = twins(lambda body, head, x, y: head(body(x)).tanh()[index].sum(), device, budget=None)
    inputs = batch(device, 6, 36)
    assert_alike(models, lambda model: model(*inputs).backward())
    assert_planned(models[0])
