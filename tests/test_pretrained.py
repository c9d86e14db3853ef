"""A real ResNet-50, on real photographs."""

import copy
import os

import pytest
import torch
from compare import assert_planned
from torch.nn import functional as F

import memopt

pytestmark = pytest.mark.pretrained


@pytest.fixture(scope="module")
def resnet():
    """RESNET50_WEIGHTS may name a copy of the weights, for a machine that is offline."""
    timm = pytest.importorskip("timm")
    local = os.environ.get("RESNET50_WEIGHTS")
    return timm.create_model(
        "resnet50.a1_in1k", pretrained=not local, checkpoint_path=local or None
    )


def photographs(size):
    data, datasets = pytest.importorskip("skimage.data"), pytest.importorskip("sklearn.datasets")
    images = [data.chelsea(), data.coffee(), data.astronaut(), data.rocket()]
    images += datasets.load_sample_images().images
    tensors = [torch.tensor(image).permute(2, 0, 1)[None] / 255 for image in images]
    batch = torch.cat(
        [F.interpolate(t, (size, size), mode="bilinear", antialias=True) for t in tensors]
    )
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
    return (batch - mean) / deviation


@pytest.fixture(autouse=True)
def full_precision(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@torch.no_grad()
def test_same_top_five(resnet, device):
    eager, x = copy.deepcopy(resnet).to(device).eval(), photographs(224).to(device)
    ours = memopt.optimize(copy.deepcopy(eager), x.shape)
    top = ours(x).topk(5).indices
    assert torch.equal(top, eager(x).topk(5).indices)
    assert top[0, 0] in range(281, 286) and top[1, 0] == 967  # a cat, and an espresso
    assert_planned(ours)


def test_fine_tuning_follows_eagers_losses(resnet, device):
    x = photographs(224 if device.type == "cuda" else 128).to(device)
    labels = torch.arange(len(x), device=device)

    eager = copy.deepcopy(resnet).to(device)
    ours = memopt.optimize(copy.deepcopy(eager), x.shape)
    sgd, losses, errors = torch.optim.SGD(ours.parameters(), 3e-3, momentum=0.9), [], []

    def loss_and_gradient(model):
        model.zero_grad()
        (loss := F.cross_entropy(model(x), labels)).backward()
        return loss.item(), torch.cat([p.grad.flatten() for p in model.parameters()])

    # Left alone, even two eager runs part within ten steps. So each starts from the same weights.
    for _ in range(5):
        eager.load_state_dict(ours.state_dict())
        (loss, gradient), (expected, truth) = map(loss_and_gradient, (ours, eager))
        assert loss == pytest.approx(expected, rel=1e-4)
        errors.append(float((gradient - truth).norm() / truth.norm()))
        torch.testing.assert_close(ours.state_dict(), eager.state_dict(), rtol=1e-3, atol=1e-3)
        sgd.step()
        losses.append(loss)
    # In most steps a few ReLUs round the other way. A fault would show in the best step too.
    assert max(errors) < 0.02 and min(errors) < 0.002
    assert losses[-1] < 0.8 * losses[0]
    assert_planned(ours)
