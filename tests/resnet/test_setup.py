import math
import sys

import numpy as np
import pytest
import timm
import torch
import torchvision
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file
from torch import nn

from memopt.resnet import Options, build, setup


def same_weights(model, state, *, but=None):
    own = model.state_dict()
    return all(torch.equal(own[k].cpu(), v) for k, v in state.items() if not but or but not in k)


@pytest.fixture
def small():
    """The state of a small ResNet, saved as small.pt."""
    state = build("resnet", "cifar10", 8).state_dict()
    state["fc.bias"].fill_(1)
    torch.save(state, "small.pt")
    return state


def test_the_default_is_an_imagenet_resnet_34(device):
    model, criterion = setup(Options())
    assert sum(p.numel() for p in model.parameters()) == 21_797_672
    assert model.fc.weight.device.type == device.type
    assert type(criterion) is nn.CrossEntropyLoss


@pytest.mark.parametrize(
    ("mode", "flags"),
    [("fastest", (True, False)), ("default", (False, False)), ("deterministic", (False, True))],
)
def test_cudnn_modes(mode, flags):
    cudnn = torch.backends.cudnn
    cudnn.benchmark, cudnn.deterministic = (not flag for flag in flags)
    setup(Options(dataset="cifar10", depth=8, cudnn=mode))
    assert (cudnn.benchmark, cudnn.deterministic) == flags


def test_cudnn_is_fastest_unless_the_caller_wants_determinism(monkeypatch):
    def flags_after_setup(deterministic):
        cudnn.benchmark, cudnn.deterministic = False, deterministic
        setup(Options(dataset="cifar10", depth=8))
        return cudnn.benchmark, cudnn.deterministic

    cudnn = torch.backends.cudnn
    assert flags_after_setup(deterministic=False) == (True, False)
    assert flags_after_setup(deterministic=True) == (False, True)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert flags_after_setup(deterministic=False) == (False, False)


def test_an_installed_factory_leaves_the_import_path_alone():
    before = sys.path.copy()
    setup(Options(net_type="resnet.nets:tiny"))
    assert sys.path == before


@pytest.mark.parametrize(
    "bad",
    [
        {"cudnn": "fast"},
        {"precision": "quad"},
        {"net_type": "vgg"},
        {"batch_size": 0},
        {"image_size": 8193},
        {"depth": "50"},
        {"lr": math.nan},
        {"lr": "0.1"},
        {"batch_size": None},
        {"ignore_label": 0.5},
        {"optnet": "false"},
        {"net_type": nn.Linear},
        {"retrain": {}},
        {"budget": "lots"},
        {"optnet": True, "share_grad_input": True},
        {"ten_crop": True, "dataset": "segmentation"},
    ],
)
def test_bad_options_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        Options(**bad)


def test_a_numpy_count_becomes_an_int():
    assert type(Options(n_classes=np.int64(3)).n_classes) is int


def test_setup_takes_only_options():
    with pytest.raises(TypeError, match=r"must be a memopt\.resnet\.Options; got dict"):
        setup({"depth": 18})


@pytest.mark.parametrize("net_type", ["resnet", "preresnet"])
@pytest.mark.parametrize(
    ("dataset", "depth", "shortcut"),
    [("cifar10", 14, "A"), ("cifar100", 8, "B"), ("cifar10", 8, "C"), ("imagenet", 18, "B")],
)
def test_retrain_reads_the_architecture_off_the_weights(net_type, dataset, depth, shortcut):
    original = build(net_type, dataset, depth, shortcut_type=shortcut)
    torch.save(original.state_dict(), "weights.pth")
    model, _ = setup(Options(retrain="weights.pth"))
    assert repr(model) == repr(original)
    assert same_weights(model, original.state_dict())


@pytest.mark.parametrize(
    "save",
    [
        lambda state, path: save_file(state, path),
        lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
        lambda state, path: torch.save({"epoch": 3, "model": state}, path),
        lambda state, path: torch.save(
            {"state_dict": {f"module._orig_mod.{k}": v for k, v in state.items()}}, path
        ),
        lambda state, path: torch.save(
            {k: v for k, v in state.items() if "_tracked" not in k}, path
        ),
    ],
    ids=["safetensors", "legacy", "nested", "prefixed", "no counters"],
)
def test_retrain_takes_weights_as_others_save_them(small, save):
    save(small, "no extension")
    assert same_weights(setup(Options(retrain="no extension"))[0], small)


def test_reset_classifier_replaces_only_the_last_layer(small):
    model, _ = setup(Options(retrain="small.pt", reset_classifier=True, n_classes=3))
    assert model.fc.weight.shape == (3, 64)
    assert model.fc.bias.tolist() == [0, 0, 0]
    assert same_weights(model, small, but="fc.")


def test_resume_comes_before_retrain_and_skips_the_reset(cli, quick, small):
    cli.ok("train", *quick[:-2], "--retrain", "small.pt", "--reset-classifier")
    trained = torch.load("checkpoints/latest.pt", weights_only=True)["state_dict"]
    options = Options(resume="checkpoints", retrain="gone.pt", reset_classifier=True, n_classes=7)
    assert same_weights(setup(options)[0], trained)


def test_double_precision_weights_are_not_rounded():
    state = build("resnet", "cifar10", 8).double().state_dict()
    state["fc.bias"].fill_(1 + 1e-12)
    torch.save(state, "double.pt")
    assert same_weights(setup(Options(retrain="double.pt", precision="double"))[0], state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depth": 14}, "has depth 8, not 14"),
        ({"net_type": "preresnet"}, "has net type resnet"),
        ({"n_classes": 3}, "has 10 classes, not 3"),
        ({"reset_classifier": True}, "needs n_classes"),
        ({"net_type": "resnet.nets:tiny"}, "does not fit the network: conv1.weight is unexpected"),
    ],
)
def test_options_that_contradict_the_file(small, options, message):
    with pytest.raises(ValueError, match=message):
        setup(Options(retrain="small.pt", **options))


def test_a_lookalike_is_refused_not_half_loaded(small):
    torch.save(small | {"layer1.0.conv2.weight": torch.zeros(16, 4, 3, 3)}, "grouped.pt")
    with pytest.raises(ValueError, match=r"layer1.0.conv2.weight has shape \(16, 4, 3, 3\)"):
        setup(Options(retrain="grouped.pt"))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: torch.save(nn.Linear(1, 1), path), "pickled torch.nn.modules.linear.Linear"),
        (lambda path: torch.save([1], path), "holds a list"),
        (lambda path: torch.save({"epoch": 1}, path), "no model weights"),
        (lambda path: torch.save({"w": torch.ones(1)}, path), "does not hold a ResNet"),
        (lambda path: path.write_text("version https://git-lfs.example/v1\n"), "Git LFS pointer"),
        (lambda path: path.write_text("<html>Not found</html>"), "not a PyTorch file"),
        (lambda path: path.touch(), "truncated"),
    ],
)
def test_files_that_are_not_weights(tmp_path, write, message):
    write(tmp_path / "model.pt")
    with pytest.raises(ValueError, match=message):
        setup(Options(retrain=tmp_path / "model.pt"))


def test_factories_get_what_they_ask_for():
    def made(name, **options):
        return setup(Options(net_type=name, **options))[0]

    assert made("resnet.nets:tiny", n_classes=5)[-1].out_features == 5
    assert made("resnet.nets:from_options", depth=7)[-1].in_features == 7
    assert made("resnet.nets:two_outputs", reset_classifier=True, n_classes=4)[-2].out_features == 4
    assert isinstance(made("resnet.nets:built"), nn.Tanh)
    theirs = made("torchvision.models:resnet18", n_classes=5)
    assert isinstance(theirs, torchvision.models.ResNet)
    assert theirs.fc.out_features == 5


def test_a_factory_is_found_in_the_working_directory(tmp_path):
    (tmp_path / "net_beside_me.py").write_text("from torch import nn\nmake = lambda: nn.Tanh()")
    assert isinstance(setup(Options(net_type="net_beside_me:make"))[0], nn.Tanh)


def test_a_factorys_file_that_does_not_parse(tmp_path):
    (tmp_path / "half_written.py").write_text("def make(:")
    with pytest.raises(ImportError, match=r"SyntaxError.*half_written\.py, line 1"):
        setup(Options(net_type="half_written:make"))


def test_the_segmentation_criterion_leaves_out_the_ignore_label():
    _, criterion = setup(Options(dataset="segmentation", net_type="resnet.nets:per_pixel"))
    scores = torch.randn(1, 3, 1, 3, requires_grad=True)
    expected = nn.functional.cross_entropy(scores[0, :, 0, ::2].T, torch.tensor([2, 0]))
    torch.testing.assert_close(criterion(scores, torch.tensor([[[2, 255, 0]]])), expected)
    assert criterion(scores, torch.full((1, 1, 3), 255)) == 0


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "resnet50.a1_in1k"])
def test_timm_weights_give_timms_outputs(name):
    path = hf_hub_download(f"timm/{name}", "model.safetensors")
    ours, _ = setup(Options(retrain=path, n_gpu=0))
    theirs = timm.create_model(name, pretrained=True)
    images = torch.randn(2, 3, 96, 96)
    with torch.no_grad():
        assert torch.equal(ours.eval()(images), theirs.eval()(images))
