"""Every name, keyword and flag that the manual of memopt 0.1.0 shows is still there."""

import functools
import inspect
import pkgutil
import tomllib
from pathlib import Path

import pytest
import torch
from torch import nn

import memopt
from memopt.cli import main

OPTIMIZE = {
    "input_size": (8, 4),
    "example_inputs": None,
    "example_kwargs": None,
    "budget": "512mib",
    "sharing": "packed",
    "inplace": True,
    "offload": False,
    "mode": "training",
    "remove_grads": False,
    "kernels": "torch",
}
PARAMETERS = {
    "optimize": " ".join(["model", *OPTIMIZE]),
    "restore": "model",
    "status": "model",
    "share_key": "module key",
    "copy_": "dst src scale shift non_blocking",
    "GPU": "module device outdevice",
    "GPU.set_device": "self device",
    "extract": "model data batch_size out progress scale shift",
    "send_tensor": "tensor",
    "receive_tensor": "parcel buffer",
    "borrow": "array",
    "ExternalOp": "module",
    "ExternalOp.output_shapes": "self input_shapes dtypes",
    "ExternalOp.forward": "self inputs params outputs stream",
    "ExternalOp.backward": "self inputs params grad_outputs grad_inputs grad_params stream",
    "Report.save": "self path",
    "Report.load": "path",
    "resnet.build": "net_type dataset depth shortcut_type n_classes",
    "resnet.setup": "options",
}
FLAGS = {
    "profile": "--input-size --budget --sharing --offload --amp --channels-last --inference "
    "--optimizer --device --no-measure --html --json --dot",
    "train": "--data --dataset --image-size --ignore-label --n-threads --net-type --depth "
    "--shortcut-type --retrain --reset-classifier --n-classes --optnet --share-grad-input --budget "
    "--n-epochs --epoch-number --batch-size --lr --momentum --weight-decay --optim-state "
    "--manual-seed --save --resume --test-only --ten-crop --n-gpu --cudnn --precision --gen "
    "--backend",
    "classify": "--batch-size --net-type --n-gpu",
    "extract": "--batch-size --net-type --n-gpu -o",
}


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh())


def lacking(value, names):
    return [name for name in names.split() if not hasattr(value, name)]


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameters_keep_their_names_and_order(name):
    released = PARAMETERS[name].split()
    now = inspect.signature(functools.reduce(getattr, name.split("."), memopt)).parameters
    assert [each for each in now if each in released] == released


def test_a_status_and_its_plans():
    model = memopt.optimize(mlp(), **OPTIMIZE)
    model(torch.ones(8, 4)).sum().backward()
    status = memopt.status(model)
    assert (status.planned_calls, status.eager_calls) == (1, {})
    (plan,) = status.plans
    assert plan.peak_bytes > 0 < plan.eager_peak_bytes and "tanh" in str(plan)
    assert not lacking(plan.buffers[0], "key nbytes tenants")


def test_a_report_and_a_batch_size():
    report = memopt.profile(mlp(), optimizer=torch.optim.SGD, measure=False, **OPTIMIZE)
    kinds = "saved activations", "gradients", "temporaries", "outputs", "workspace", "unused arena"
    for side in (report.eager, report.memopt):
        assert not lacking(side, "predicted_bytes allocated_bytes reserved_bytes seconds")
        assert tuple(side.categories) == kinds
    assert tuple(report.resident) == ("parameters", "buffers", "inputs", "optimizer state")
    figures = "parameters eager_saved memopt_saved eager_at_peak memopt_at_peak"
    assert not lacking(report.modules[0], f"path type {figures}")
    assert not lacking(report.decisions[0], "action what why nbytes modules")
    assert report.notes == ()
    with pytest.raises(ValueError, match="Nothing fits"):
        memopt.max_batch_size(
            mlp(), memory=1024, optimizer=None, **OPTIMIZE | {"input_size": [(8, 99, 4)]}
        )


def test_errors_and_entry_points():
    with pytest.raises(memopt.BudgetError) as caught:
        memopt.optimize(mlp(), (64, 4), budget=1024)
    assert isinstance(caught.value, ValueError) and caught.value.minimum_bytes > 1024
    assert issubclass(memopt.MemoptWarning, UserWarning)
    assert memopt.ExternalOp(nn.Linear(1, 1)).param_names == ["weight", "bias"]
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert pkgutil.resolve_name(project["scripts"]["memopt"]) is main
    model, x = mlp(), torch.ones(8, 4)
    backend = pkgutil.resolve_name(project["entry-points"]["torch_dynamo_backends"]["memopt"])
    compiled = torch.compile(model, backend=backend, options={"budget": "6 GB"})
    torch.testing.assert_close(compiled(x), model(x))


@pytest.mark.parametrize("command", FLAGS)
def test_flags(cli, command):
    listed = cli.ok(command, "--help").out.replace(",", " ").split()
    assert not set(FLAGS[command].split()) - set(listed)
