"""Products that no plan runs, of weights on the host."""

import functools

import pytest
import torch
from host.capped import CAP, DEVICE, WIDTH, capped, most_reserved, network
from torch.nn import functional

from memopt.host import blocks, products


@pytest.fixture
def read_from_host(monkeypatch):
    """For each product that reaches the device's kernel: whether a factor is on the host."""
    model, seen, redispatch = capped(network(depth=8)), [], torch._ops.OpOverload.redispatch

    def spy(operator, keys, *args, **kwargs):
        factors = args[products._DIVISIBLE.get(operator.overloadpacket.__name__, 0) :]
        seen.append(any(map(products._is_away, factors)))
        return redispatch(operator, keys, *args, **kwargs)

    monkeypatch.setattr(torch._ops.OpOverload, "redispatch", spy)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    yield seen
    del model


def into(function, target, *args):
    assert function(*args, out=target) is target
    return target


def in_place(x, w):
    target = torch.ones(len(x), len(w), device=DEVICE)
    target.addmm_(x, w.T, beta=0.5, alpha=2)
    return target


def accumulating(x, w):
    wide = torch.ones(len(x), len(w) + 3, device=DEVICE)
    into(torch.addmm, target := wide[:, 3:], target, x, w.T)
    return wide


USES = {
    "linear": lambda x, w: functional.linear(x[None], w, w[:, 0]),
    "on the left": lambda x, w: w @ x.T,
    "on both sides": lambda x, w: w[: WIDTH // 2 + 1] @ w[3:WIDTH].T,
    "batched": lambda x, w: x.view(2, -1, WIDTH) @ w.view(2, -1, WIDTH).mT,
    "broadcast": lambda x, w: torch.bmm(x[:, None], w.T.expand(len(x), -1, -1)),
    "convolution": lambda x, w: functional.conv1d(x.T[None], w[:WIDTH, :, None]),
    "empty": lambda x, w: x[:0] @ w.T + x[:0, :0] @ w[:, :0].T,
}
WRITES = {
    "out": lambda x, w: into(torch.mm, x.new_empty(0), x, w.T),
    "in place": in_place,
    "accumulating": accumulating,
}


@pytest.mark.parametrize("name", USES | WRITES)
def test_no_kernel_reads_a_factor_from_the_host(name, read_from_host):
    torch.manual_seed(0)
    x, weight = (torch.randn(rows, WIDTH, device=DEVICE) / 8 for rows in (6, 2 * WIDTH + 2))
    results = []
    for w in (weight, blocks.empty_like(weight).copy_(weight)):
        inputs = [each.detach().requires_grad_(name in USES) for each in (x, w)]
        read_from_host.clear()
        result = (USES | WRITES)[name](*inputs)
        if name in USES:
            result.sin().sum().backward()
        results.append([result, *(each.grad for each in inputs)])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    assert read_from_host and not any(read_from_host)


@pytest.mark.parametrize("context", [torch.inference_mode, torch.enable_grad])
def test_a_factor_larger_than_the_cap_comes_in_pieces(context, read_from_host):
    like = torch.empty(CAP // 4 // WIDTH + 1, WIDTH, device="meta")
    weight = blocks.empty_like(like, DEVICE).fill_(1)
    x, sums = torch.ones(2, WIDTH, device=DEVICE, requires_grad=True), []

    def job():
        with context():
            sums.append((result := functional.linear(x, weight)).mean().item())
        if result.requires_grad:
            result.sum().backward()

    functional.linear(x, weight[:4]).sum().backward()  # cuBLAS takes its workspaces
    assert most_reserved(job) < CAP // 4
    assert sums == pytest.approx([WIDTH]) and not any(read_from_host)


def test_factors_that_do_not_match_raise_as_ever(read_from_host):
    weight = blocks.empty_like(torch.empty(2 * WIDTH, WIDTH, device=DEVICE))
    for other in (torch.ones(2, 3, device=DEVICE), torch.ones(WIDTH, device=DEVICE)):
        with pytest.raises(RuntimeError, match=r"cannot be multiplied|must be a matrix"):
            torch.mm(weight, other)


@pytest.mark.gpu
def test_half_factors_sum_into_float32(read_from_host):
    x, weight = (torch.randn(rows, WIDTH, device=DEVICE).bfloat16() for rows in (8, 4 * WIDTH))
    add, results = functools.partial(torch.addmm, out_dtype=torch.float32), []
    for w in (weight, blocks.empty_like(weight).copy_(weight)):
        target = torch.ones(len(x), len(w), device=DEVICE)
        results.append([into(add, target, target, x, w.T), torch.mm(x, w.T, torch.float32)])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-2)
    assert not any(read_from_host)
