import math

import pytest
import torch
import torchvision
from torch import nn

from memopt.resnet import build


def outline(*args, **kwargs):
    with torch.device("meta"):
        return build(*args, **kwargs)


def weighted_depth(model):
    return sum(
        isinstance(module, nn.Conv2d | nn.Linear) and "downsample" not in name
        for name, module in model.named_modules()
    )


def projections(model):
    return sum(name.endswith("downsample.0") for name, _ in model.named_modules())


@pytest.mark.parametrize("net_type", ["resnet", "preresnet"])
@pytest.mark.parametrize(
    ("dataset", "depth"),
    [("imagenet", depth) for depth in (18, 34, 50, 101, 152, 200)]
    + [("cifar10", depth) for depth in (8, 20, 110, 1202)],
)
def test_depth_counts_the_weighted_layers(net_type, dataset, depth):
    assert weighted_depth(outline(net_type, dataset, depth)) == depth


@pytest.mark.parametrize(
    ("dataset", "depth"),
    [("imagenet", 20), ("imagenet", 0), ("cifar10", 34), ("cifar10", 2), ("cifar100", 1208)],
)
def test_impossible_depth(dataset, depth):
    with pytest.raises(ValueError, match=f"cannot have depth {depth}"):
        build("resnet", dataset, depth)


@pytest.mark.parametrize(
    "bad",
    [
        {"net_type": "vgg"},
        {"dataset": "mnist"},
        {"shortcut_type": "D"},
        {"n_classes": 0},
        {"n_classes": 2.5},
        {"depth": 50.0},
    ],
)
def test_bad_argument_is_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        build(**bad)


def test_defaults_follow_the_dataset():
    imagenet, cifar = outline(), outline(dataset="cifar100")
    assert (weighted_depth(imagenet), projections(imagenet)) == (34, 3)
    assert (weighted_depth(cifar), projections(cifar)) == (20, 0)
    assert (imagenet.fc.out_features, cifar.fc.out_features) == (1000, 100)


@pytest.mark.parametrize("net_type", ["resnet", "preresnet"])
@pytest.mark.parametrize(
    ("dataset", "depth", "kind", "expected"),
    [
        ("cifar10", 14, "A", 0),
        ("cifar10", 14, "B", 2),
        ("cifar10", 14, "C", 6),
        ("imagenet", 50, "A", 0),
        ("imagenet", 18, "C", 8),
    ],
)
def test_every_shortcut_trains_on_an_odd_size(net_type, dataset, depth, kind, expected):
    model = build(net_type, dataset, depth, shortcut_type=kind, n_classes=3)
    assert projections(model) == expected
    scores = model(torch.randn(2, 3, 33, 35))
    assert scores.shape == (2, 3)
    scores.square().sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in model.parameters())


def test_shortcut_a_subsamples_and_pads_with_zeros():
    x = torch.randn(1, 16, 5, 5)
    y = build("resnet", "cifar10", 8).layer2[0].downsample(x)
    assert torch.equal(y[:, :16], x[:, :, ::2, ::2])
    assert torch.equal(y[:, 16:], torch.zeros(1, 16, 3, 3))


def test_a_preactivation_block_leaves_the_identity_path_alone():
    block = build("preresnet", "cifar10", 14).layer1[1]
    nn.init.zeros_(block.conv2.weight)
    x = torch.randn(2, 16, 4, 4)
    assert torch.equal(block(x.clone()), x)


def test_he_initialisation_by_fan_out():
    torch.manual_seed(0)
    model = build("resnet", "cifar10", 8)
    widening = model.layer3[0].conv1  # 32 channels to 64
    assert widening.weight.std().item() == pytest.approx(math.sqrt(2 / (64 * 9)), rel=0.03)
    assert not model.fc.bias.any()


@pytest.mark.parametrize("depth", [18, 50])
def test_torchvision_weights_give_torchvisions_outputs(depth):
    theirs = torchvision.models.get_model(f"resnet{depth}")
    theirs(torch.randn(4, 3, 32, 32))  # moves the running statistics off their defaults
    ours = outline("resnet", "imagenet", depth)
    ours.load_state_dict(theirs.state_dict(), assign=True)
    images = torch.randn(2, 3, 64, 64)
    assert torch.equal(ours.eval()(images), theirs.eval()(images))


@pytest.mark.parametrize("net_type", ["resnet", "preresnet"])
def test_segmentation_scores_every_pixel_from_stride_8(net_type):
    model = build(net_type, "segmentation", 18, n_classes=4)
    seen = []
    model.layer4.register_forward_hook(lambda module, inputs, output: seen.append(output.shape))
    assert model(torch.randn(1, 3, 37, 48)).shape == (1, 4, 37, 48)
    assert seen == [(1, 512, 5, 6)]
    assert model.state_dict().keys() == outline(net_type, "imagenet", 18).state_dict().keys()
