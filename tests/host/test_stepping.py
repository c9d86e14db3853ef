"""Each of `torch.optim`'s optimizers, on weights in the host's memory."""

import pytest
import torch
from host.capped import CAP, DEVICE, WIDTH, capped, most_reserved, network, on_host
from torch import optim

from memopt.host import blocks
from memopt.host.stepping import _BY_MATRIX, _ELEMENTWISE

KINDS = sorted(each.__name__ for each in _ELEMENTWISE | _BY_MATRIX)


def stepped(model, kind):
    """With gradients of the user's own, which only some weights get."""
    weights = [each for each in model.parameters() if each.dim() == 2]
    groups = [{"params": weights[:3], "lr": 0.02}, {"params": weights[3:]}]
    optimizer = getattr(optim, kind)(groups, lr=0.01)
    for step in range(2):
        for index, weight in enumerate(weights[: 6 - step]):
            values = torch.linspace(-1, index + step, WIDTH, device=DEVICE)
            weight.grad = blocks.empty_like(weight).copy_(values).add_(weight.detach())
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


@pytest.mark.parametrize("kind", KINDS)
def test_the_numbers_and_the_state_are_a_resident_runs(kind):
    ours, twin, made = network(), network().to(DEVICE), []
    expected = stepped(twin, kind).state_dict()
    assert most_reserved(lambda: made.append(stepped(capped(ours), kind))) <= CAP
    assert len(on_host(ours)) > 10
    torch.testing.assert_close(ours.state_dict(), twin.state_dict(), rtol=1e-5, atol=1e-7)
    torch.testing.assert_close(
        made[0].state_dict()["state"], expected["state"], rtol=1e-5, atol=1e-7
    )
    state = (each for own in made[0].state.values() for each in own.values())
    assert all(blocks.on_host(each) for each in state if each.numel() >= WIDTH * WIDTH)
