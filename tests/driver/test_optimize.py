"""The call of `optimize` itself."""

import copy
import gc
import inspect
import weakref

import pytest
import torch
from compare import assert_planned
from driver.twins import (
    IMAGES,
    MLP,
    ROWS,
    ConvNet,
    assert_same,
    batch,
    grads,
    rng_state,
    step,
)
from memory import weights_freed_at_once
from torch import nn

import memopt


@pytest.mark.may_run_eagerly
def test_optimize_leaves_the_model_untouched(optimize, device):
    eager = ConvNet().to(device, torch.float64)
    eager.block.norm1.eval()
    eager.block.conv1.requires_grad_(False)
    model = copy.deepcopy(eager)
    for twin in (eager, model):
        torch.manual_seed(1)
        step(twin, IMAGES)
        twin.head.bias.grad = None
    tensors = [*model.parameters(), *model.buffers()]
    rng = rng_state(device)

    assert optimize(model, IMAGES) is model

    assert_same(rng_state(device), rng)
    assert_same(model.state_dict(), eager.state_dict(), tolerance=0)
    assert_same(grads(model), grads(eager), tolerance=0)
    assert_same(list(model.parameters()), list(eager.parameters()), tolerance=0)
    assert list(map(id, [*model.parameters(), *model.buffers()])) == list(map(id, tensors))
    assert [(name, m.training) for name, m in model.named_modules()] == [
        (name, m.training) for name, m in eager.named_modules()
    ]
    assert isinstance(model, ConvNet)


def test_plain_sequential_optimized_again_mid_training(pair, optimize):
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3, bias=False),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.Conv2d(4, 4, 3),
        nn.Conv2d(4, 4, 1),
        nn.SiLU(inplace=True),
        nn.Flatten(),
        nn.Linear(64, 3),
    )
    twins = pair(model, IMAGES, dtype=torch.float32)

    def train(model):
        sgd = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        outputs = []
        for i in range(6):
            if i == 3 and model is twins.optimized:
                assert optimize(model, (2, 3, 8, 8)) is model
            outputs.append(step(model, IMAGES))
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            sgd.step()
        return outputs

    twins.check(train)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"input_size": (4, 5, 8, 8)}, ValueError),
        ({"input_size": IMAGES, "budget": 2048}, memopt.BudgetError),
        ({"input_size": (4, 5, 8, 8), "mode": "inference", "remove_grads": True}, ValueError),
        ({"input_size": IMAGES, "example_kwargs": {"mask": None}}, ValueError),
        ({"sharing": "all"}, ValueError),
    ],
)
def test_a_refused_call_leaves_the_model_as_it_was(device, arguments, error):
    model = ConvNet().to(device)
    step(model, IMAGES)

    def state():
        modules = [(sorted(vars(m)), m.training) for m in model.modules()]
        weights = copy.deepcopy(model.state_dict(keep_vars=True))
        return modules, weights, grads(model), rng_state(device)

    before = state()
    with pytest.raises(error):
        memopt.optimize(model, **arguments)
    assert_same(state(), before, tolerance=0)


def test_a_model_inside_another_joins_its_plan(pair, optimize):
    twins = pair(nn.Sequential(MLP(), nn.Tanh(), MLP()))
    inner = optimize(twins.optimized[0])
    twins.step(ROWS)
    assert len(memopt.status(twins.optimized).plans) == 1
    assert memopt.status(inner).planned_calls == 0
    twins.check(lambda model: step(model[0], ROWS))
    assert_planned(inner)


def test_share_key_takes_effect_after_optimize(pair):
    twins = pair(ConvNet(), IMAGES, sharing="module_type", budget=None)

    def keys():
        twins.step(IMAGES)
        return [b.key for plan in memopt.status(twins.optimized).plans for b in plan.buffers]

    assert "trunk" not in str(keys())
    memopt.share_key(twins.optimized.block, "trunk")
    assert "trunk" in str(keys())


@pytest.mark.parametrize("broken", [False, True], ids=["whole", "graph_break"])
def test_a_deleted_model_is_freed_at_once(device, broken):
    class Model(ConvNet):
        def forward(self, x):
            x = self.stem(x)
            if broken:
                torch._dynamo.graph_break()
            return self.block(x)

    model = memopt.optimize(Model().to(device), IMAGES)
    step(model, IMAGES)
    assert_planned(model)
    with weights_freed_at_once(model.state_dict().values()):
        del model


def test_forward_outlives_the_last_reference_to_its_model(device):
    eager = MLP().to(device)
    forward, x = memopt.optimize(copy.deepcopy(eager)).forward, batch(eager, ROWS)
    assert_same(forward(x), eager(x))
    assert forward.manager.status().planned_calls == 1


def test_forward_keeps_its_signature_and_restore_removes_every_trace(device):
    model = MLP().to(device)
    names, signature = set(vars(model)), inspect.signature(model.forward)
    step(memopt.optimize(model), ROWS)
    assert inspect.signature(model.forward) == signature
    assert_planned(model)
    assert set(vars(memopt.restore(model))) == names


@pytest.mark.may_fall_back
def test_lazy_modules(pair):
    twins = pair(nn.Sequential(nn.LazyLinear(8), nn.Tanh(), nn.LazyLinear(3)), ROWS)
    for _ in range(3):
        twins.step(ROWS)
    status = memopt.status(twins.optimized)
    assert (status.planned_calls, list(status.eager_calls.values())) == (2, [1])


def test_restore_frees_the_captured_graphs(device):
    model = memopt.optimize(MLP().to(device), ROWS)
    (graph,) = map(weakref.ref, model.forward.manager.variants)
    memopt.restore(model)
    for _ in range(2):  # Dynamo lets go when the first has collected the manager
        gc.collect()
    assert graph() is None
