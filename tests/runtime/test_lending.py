"""Library calls that allocate inside the arena, and what the allocator then reserves."""

import copy
import dataclasses
import itertools
import weakref
from unittest import mock

import pytest
import torch
import torchvision
from compare import assert_matches_eager, assert_planned
from planning import plan_of, priced_as
from torch import nn

import memopt
from memopt import compat
from memopt.ir import Form, Lifetime, live_bytes
from memopt.plan import chooser
from memopt.plan.candidates import Candidate
from memopt.plan.layout import peak
from memopt.plan.layout.arena import _after_spilling
from memopt.plan.layout.loans import GUARD
from memopt.plan.layout.reserve import _Allocator
from memopt.plan.layout.sharing import Chain
from memopt.plan.verify import InvalidPlan, verify
from memopt.runtime import arena, lending

MIB = 1 << 20
CPU = torch.device("cpu")


class Cache(_Allocator):
    """CUDA's allocator, as modelled, over real memory of the host's."""

    def __init__(self):
        super().__init__()
        self.memory, self.numbers = torch.zeros(256 * MIB, dtype=torch.uint8), itertools.count()

    def grow(self, nbytes):
        super().grow(nbytes)
        self.top += -self.top % 512

    def storage(self, nbytes, device=CPU):
        self.take(owner := next(self.numbers), nbytes)
        made = compat.memory.storage_at(self.memory.data_ptr() + self.taken[owner][1], CPU, nbytes)
        weakref.finalize(made, self.give_back, owner)
        return made

    def full(self, mib, value):
        return compat.memory.flat(self.storage(mib * MIB)).fill_(value)


def holes_of(*mibs):
    """In another order than that of their sizes, and with a tensor in use before each."""
    holes, start = [], 0
    for turn, mib in enumerate(mibs):
        holes.append(range(start + MIB, start + MIB + mib * MIB + 512 * turn))
        start = holes[-1].stop + GUARD
    return holes


@pytest.mark.parametrize("other_blocks", [(), (20,), (12, 30, 64)])
@pytest.mark.parametrize(
    ("scratch_first", "copies"), [((), 0), ((10,), 0), ((3,), 2)], ids=["none", "large", "small"]
)
def test_results_reach_their_places_and_nothing_more_is_reserved(
    monkeypatch, other_blocks, scratch_first, copies
):
    monkeypatch.setattr(lending, "_allocate", (cache := Cache()).storage)
    block = lending.Block(40 * MIB, CPU)
    for mib in other_blocks:
        cache.grow(mib * MIB)
    memory = compat.memory.flat(compat.memory.storage_at(block.address, CPU, 40 * MIB)).fill_(9)
    holes, before = holes_of(4, 4, 2, 14), cache.reserved
    targets = [memory[hole.start :][: mib * MIB] for hole, mib in zip(holes, (4, 4, 2))] + [None]

    def call():
        scratch = [cache.full(mib, 7) for mib in scratch_first]
        results = [cache.full(mib, value) for value, mib in enumerate((4, 4, 2, 3))]
        del scratch
        return results

    results = lending.borrowing(block, holes, targets, call)
    assert other_blocks or sum(each is not None for each in results[:3]) == copies
    *housed, leaving = lending.put_away(results, targets, lent=True)
    assert housed == [None] * 3 and not block.holds(leaving)
    assert all((each == value).all() for value, each in enumerate([*targets[:3], leaving]))
    assert all((memory[hole.start - MIB : hole.start] == 9).all() for hole in holes)
    assert cache.reserved == before
    del results
    assert sorted(size for size, _ in cache.taken.values()) == [2 * MIB, block.nbytes]


def test_a_call_that_keeps_what_it_borrowed_is_an_error(monkeypatch):
    monkeypatch.setattr(lending, "_allocate", (cache := Cache()).storage)
    monkeypatch.setattr(compat.cuda, "free_cublas_workspaces", lambda: None)
    block, kept = lending.Block(20 * MIB, CPU), []
    with pytest.raises(torch.OutOfMemoryError, match="cannot get it back"):
        lending.borrowing(block, holes_of(4), (), lambda: kept.append(cache.full(4, 0)))


def strided(dimensions=2):
    conv = {2: nn.Conv2d, 3: nn.Conv3d}[dimensions]
    blocks = ((conv(8, 8, 3, stride, 1), nn.GELU()) for stride in (1, 2, 1))
    return nn.Sequential(*itertools.chain(*blocks))


@pytest.mark.parametrize("sharing", ["packed", "module_type"])
@pytest.mark.parametrize("shape", [(8, 8, 96, 96), (2, 8, 32, 32, 32)])
def test_borrowing_calls_give_eagers_numbers(device, monkeypatch, shape, sharing):
    monkeypatch.setattr(peak, "_TIGHT_LOANS", (MIB, 0))
    monkeypatch.setattr(peak, "_LOANS", (MIB, 0))
    monkeypatch.setattr(arena, "_SMALL", 0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(lending, "borrowing", borrowing := mock.Mock(wraps=lending.borrowing))
    model, x = strided(len(shape) - 2).to(device), torch.randn(shape, device=device)
    with priced_as("H100"):
        ours = assert_matches_eager(model, x, budget=1 << 30, sharing=sharing, kernels="torch")
    plan = plan_of(ours)
    assert borrowing.call_count == len(plan.loans) * (device.type == "cuda")
    tenants = [life for buffer in plan.buffers for life in buffer.tenants]
    makers = (
        plan.schedule.instructions[life.start] for life in tenants if life.role != "workspace"
    )
    assert any(each.op.form is Form.ALLOCATES for each in makers)

    now, holes = max(plan.loans.items())
    everything = (range(plan.arena_bytes - 1),)
    for wrong in everything, holes * 2:
        with pytest.raises(InvalidPlan):
            verify(dataclasses.replace(plan, loans={**plan.loans, now: wrong}))


def test_long_lives_make_room_for_gradients():
    """As in a transformer: each layer's input dies in backward just as its gradient arrives."""
    layers, steps = 8, 64
    saved = [(layer, steps - 4 * layer, 10) for layer in range(layers)]
    passing = [(now, now + 2, 45) for now in range(steps - 4 * layers, steps, 4)]
    gradients = [(stop, steps + 4, 10) for _, stop, _ in saved]
    chains = [
        Chain((Lifetime(None, size, start, stop, None, "", True),), size)
        for start, stop, size in saved + passing
    ]
    total = live_bytes(saved + passing + gradients, steps + 4)
    staying = _after_spilling(chains, 0 * total, total, most=1)
    assert staying == chains[layers:]


@pytest.mark.parametrize(("waste", "taken"), [(250, True), (300, False)])
def test_a_much_faster_plan_may_have_all_the_gaps_that_are_allowed(waste, taken):
    def step(seconds, **fields):
        return mock.Mock(plans=[mock.Mock(**fields)], peak_bytes=980 * MIB, seconds=seconds)

    slow, loose = step(8, loans={0: ()}), step(5, waste_bytes=waste * MIB)
    found = mock.MagicMock(fixed=0, frontiers=[], plan=lambda *_, **__: loose)
    found.__iter__.return_value = [Candidate((0,), 970 * MIB, 5)]
    assert chooser._or_loose(found, slow, 1000 * MIB) is (loose if taken else slow)


MODELS = {
    "googlenet": {"aux_logits": False, "init_weights": False},
    "resnet50": {},
    "efficientnet_b0": {},
}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "autocast", "budget"),
    [
        ("googlenet", False, None),
        ("googlenet", False, "min"),
        ("resnet50", False, 0.25),
        ("efficientnet_b0", True, "min"),
    ],
)
def test_a_budget_bounds_reserved_memory(device, name, autocast, budget):
    eager = torchvision.models.get_model(name, **MODELS[name]).to(device)
    ours, x = copy.deepcopy(eager), torch.randn(96, 3, 224, 224, device=device)

    def loss(model):
        torch.manual_seed(0)
        with torch.autocast("cuda", torch.bfloat16, autocast):
            result = model(x).float().logsumexp(1).mean()
        result.backward()
        model.zero_grad()
        return result.item()

    expected = loss(eager)
    del eager
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved(), torch.cuda.memory_allocated()
    loss(memopt.optimize(ours, budget=budget))
    torch.cuda.reset_peak_memory_stats()
    assert [loss(ours) for _ in range(3)] == pytest.approx([expected] * 3, rel=0.01)
    assert_planned(ours)
    allocated = torch.cuda.max_memory_allocated() - before[1]
    assert torch.cuda.max_memory_reserved() - before[0] <= 1.1 * allocated + 256 * MIB
    memopt.restore(ours)
