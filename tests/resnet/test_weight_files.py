"""Weights as other programs save them."""

import argparse
import collections
import functools
import os
import pickle
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.fabric.utilities.data import AttributeDict
from resnet import nets
from torch import nn

from memopt import MemoptWarning
from memopt.resnet import Options, build, setup


@pytest.fixture(scope="module")
def state():
    torch.manual_seed(0)
    return build("resnet", "cifar10", 8).to(memory_format=torch.channels_last).state_dict()


def under(prefix, state):
    return {prefix + name: value for name, value in state.items()}


def loaded(**options):
    return setup(Options(retrain="theirs.pt", n_gpu=0, **options))[0].state_dict()


def zeros(state):
    return {name: torch.zeros_like(value) for name, value in state.items()}


CLUTTER = {
    "args": argparse.Namespace(lr=0.1, data=Path("photos"), device=torch.device("cpu")),
    "best": np.float64(0.9),
    "random": np.random.RandomState(0).get_state(),
    "hyper_parameters": AttributeDict(loss=nn.CrossEntropyLoss(torch.ones(3)), tags={"a"}),
    "recent": collections.deque([1.0]),
    "counts": collections.defaultdict(list, {torch.float16: [torch.empty(0)]}),
    "schedule": functools.partial(max, 1),
}
FORMS = {
    "timm": lambda s: {"state_dict": s, "state_dict_ema": zeros(s), **CLUTTER},
    "torchvision": lambda s: {"model": s, "model_ema": under("module.", zeros(s)), **CLUTTER},
    "lightning": lambda s: {"state_dict": under("model.", s), **CLUTTER},
    "with a weighted loss and an average": lambda s: {
        "state_dict": under("backbone._orig_mod.", s)
        | under("model_ema.", zeros(s))
        | {"loss_fn.weight": torch.ones(10)}
    },
    "compiled by stage": lambda s: {k.replace("1.0.", "1._orig_mod.0."): v for k, v in s.items()},
    "any key": lambda s: {"model": {"name": "resnet"}, "student": under("module.", s), "epoch": 3},
    "nested": lambda s: {"state": {"model": s}},
    "in a mapping of their own": lambda s: AttributeDict(net=s),
    "parameters": lambda s: {
        "model": {k: nn.Parameter(v, requires_grad=False) for k, v in s.items()},
        **CLUTTER,
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_what_scripts_put_around_the_weights(state, form):
    torch.save(FORMS[form](state), "theirs.pt")
    torch.testing.assert_close(loaded(), state, rtol=0, atol=0)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("zipped", [True, False])
def test_every_protocol_and_container(state, protocol, zipped):
    shared = torch.arange(40.0).bfloat16()
    state = state | {"bn1.weight": shared[3:35:2], "bn1.bias": shared[20:36]}
    how = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": zipped}
    torch.save({"model": state, **CLUTTER}, "theirs.pt", **how)
    torch.testing.assert_close(loaded(), state, rtol=0, atol=0, check_dtype=False)
    os.truncate("theirs.pt", os.path.getsize("theirs.pt") - 30)
    with pytest.raises(ValueError, match="truncated"):
        loaded()


def test_a_factorys_weights_come_out_of_a_wrapper():
    state = nets.tiny(3).state_dict()
    torch.save({"state_dict": under("net.", state)}, "theirs.pt")
    torch.testing.assert_close(loaded(net_type="resnet.nets:tiny"), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (lambda s: under("backbone.", s) | {"head.weight": torch.ones(2, 10)}, "not hold a ResNet"),
        (lambda s: under("teacher.", s) | under("student.", s), "not hold a ResNet"),
        (lambda s: {"teacher": s, "student": s}, r"several sets of weights \(teacher, student\)"),
        (lambda s: {**CLUTTER, "model": nn.Linear(1, 1)}, "pickled torch.nn.modules.linear.Linear"),
        (lambda s: s | {"fc.bias": np.zeros(10)}, "pickled numpy"),
    ],
)
def test_nothing_is_guessed_or_half_loaded(state, form, message):
    torch.save(form(state), "theirs.pt")
    with pytest.raises(ValueError, match=message):
        loaded()


class Calls:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_files_code_never_runs(state, protocol):
    copies = Calls(shutil.copy, ("theirs.pt", "ran"))
    torch.save({"model": state, "extra": copies}, "theirs.pt", pickle_protocol=protocol)
    torch.testing.assert_close(loaded(), state)
    makes_a_folder = Calls(os.mkdir, ("ran",))
    torch.save({"model": state, "extra": makes_a_folder}, "theirs.pt", pickle_protocol=protocol)
    with pytest.raises(ValueError, match="mkdir, which is unsafe"):
        loaded()
    assert not Path("ran").exists()


def write_tar(file):
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("storages"))


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda file: torch.jit.save(torch.jit.trace(nn.ReLU(), torch.ones(1)), file), "Script"),
        (lambda file: pickle.dump({"weight": torch.ones(1)}, file), "plain pickle"),
        (lambda file: np.savez(file, weight=[1]), "zip archive"),
        (lambda file: np.save(file, [1]), "not a PyTorch file"),
        (write_tar, "tar archive"),
    ],
)
def test_a_sound_file_of_another_kind_is_not_called_damaged(write, message):
    with open("theirs.pt", "wb") as file:
        write(file)
    with pytest.raises(ValueError, match=message) as caught:
        loaded()
    assert "damaged" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "value"),
    [("fc.bias", torch.nan), ("bn1.running_var", torch.inf), ("bn1.bias", 1e300)],
)
def test_weights_that_are_not_finite_are_named(cli, photos, state, name, value):
    torch.save(state | {name: torch.full_like(state[name], value, dtype=torch.double)}, "theirs.pt")
    with pytest.warns(MemoptWarning, match=f"NaN or infinity in {name}"):
        assert not loaded()[name].isfinite().any()
    for words in (("classify", "theirs.pt", photos), ("train", "--retrain", "theirs.pt")):
        assert f"NaN or infinity in {name}" in cli.error(*words)
