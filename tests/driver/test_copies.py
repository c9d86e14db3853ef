"""Copying, saving, converting and exporting."""

import copy
import io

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
    step,
)
from torch import nn

import memopt

pytestmark = pytest.mark.settings(sharing="none")


def test_deepcopy_as_ema_has_independent_weights(pair):
    twins = pair(ConvNet(), IMAGES)
    twins.step(IMAGES)

    def scenario(model):
        ema = copy.deepcopy(model).eval().requires_grad_(False)
        sgd = torch.optim.SGD(model.parameters(), lr=0.05)
        for _ in range(2):
            step(model, IMAGES)
            sgd.step()
            for name, average in ema.named_parameters():
                average.lerp_(model.get_parameter(name).detach(), 0.1)
        x = batch(model, IMAGES)
        return ema(x), model.eval()(x).detach(), ema.state_dict()

    averaged, current, _ = twins.check(scenario)
    assert not torch.allclose(averaged, current)


def test_torch_save_of_the_whole_model(pair):
    twins = pair(ConvNet(), IMAGES)
    twins.step(IMAGES)

    def scenario(model):
        file = io.BytesIO()
        torch.save(model, file)
        file.seek(0)
        loaded = torch.load(file, weights_only=False)
        assert isinstance(loaded, ConvNet)
        return step(loaded, IMAGES), grads(loaded), loaded.state_dict()

    twins.check(scenario)
    twins.step(IMAGES)


def test_converted_to_float64_later(pair):
    twins = pair(ConvNet(), IMAGES, dtype=torch.float32)
    twins.step(IMAGES)

    def convert(model):
        model.to(torch.float64)
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.reset_running_stats()  # Drops float32 rounding differences.

    twins.change(convert)
    assert twins.step(IMAGES).dtype == torch.float64


def reloaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_copy_is_optimized_by_itself(pair, duplicate):
    twins = pair(MLP(), ROWS)
    twins.step(ROWS)
    original, twins.optimized = twins.optimized, duplicate(twins.optimized)
    nn.init.zeros_(original.first.weight)
    twins.step(ROWS)
    assert_planned(twins.optimized)
    assert memopt.status(original).planned_calls == 1
    assert list(original.state_dict()) == list(twins.eager.state_dict())


def test_a_shallow_copy_has_its_own_attributes(pair):
    class Scaled(MLP):
        scale = 1.0

        def forward(self, x):
            return super().forward(x) * self.scale

    def scenario(model):
        shallow = copy.copy(model)
        shallow.scale = 3.0
        return step(shallow, ROWS), step(model, ROWS)

    pair(Scaled(), ROWS).check(scenario)


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict_later(pair, assign):
    twins = pair(MLP(), ROWS)
    twins.step(ROWS)
    state = {name: 2 * value for name, value in twins.eager.state_dict().items()}
    twins.change(lambda model: model.load_state_dict(copy.deepcopy(state), assign=assign))
    twins.step(ROWS)


@pytest.mark.parametrize("restore", [True, False], ids=["restored", "still_optimized"])
def test_export(device, restore):
    model = memopt.optimize(ConvNet().to(device).eval(), IMAGES)
    x = batch(model, IMAGES)
    expected = model(x)
    assert_planned(model)
    exported = torch.export.export(memopt.restore(model) if restore else model, (x,))
    assert_same(exported.module()(x), expected)


def test_onnx_export_after_restore():
    pytest.importorskip("onnxscript")
    reference = pytest.importorskip("onnx.reference")
    model, x = memopt.optimize(MLP().eval()), torch.randn(ROWS)
    expected = model(x).detach()
    assert_planned(model)
    program = torch.onnx.export(memopt.restore(model), (x,), input_names=["x"], verbose=False)
    (found,) = reference.ReferenceEvaluator(program.model_proto).run(None, {"x": x.numpy()})
    assert_same(torch.from_numpy(found), expected)


@pytest.mark.parametrize("way", ["deepcopy", "save"])
def test_copies_of_a_traced_module_are_optimized(pair, way):
    twins, copies = pair(torch.fx.symbolic_trace(MLP()), ROWS), []

    def scenario(model):
        torch.save(model, file := io.BytesIO())
        file.seek(0)
        twin = copy.deepcopy(model) if way == "deepcopy" else torch.load(file, weights_only=False)
        copies.append(twin)
        return step(twin, ROWS), grads(twin)

    twins.check(scenario)
    twins.step(ROWS)
    assert_planned(copies[-1])
    assert not memopt.status(copy.deepcopy(memopt.restore(copies[-1]))).plans
