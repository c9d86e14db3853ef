"""One rank of the distributed tests: `torchrun --nproc-per-node 2 ranks.py DEVICE FOLDER`.

Starting processes is slow, so each runs every scenario, and writes down how each one ended.
Further arguments select the scenarios that have one of them in their name.
"""

import contextlib
import copy
import datetime
import json
import os
import pathlib
import sys
import traceback

import pytest
import torch
import torch.distributed as dist
from compare import assert_planned
from driver.test_examples import assert_follows_eager, example
from driver.twins import (
    IMAGES,
    MLP,
    ROWS,
    TALL,
    ConvNet,
    Tower,
    assert_same,
    batch,
    grads,
    loss_of,
    step_peak,
)
from host import capped
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils._python_dispatch import TorchDispatchMode

import memopt

SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function


def twins(model, device):
    model = model.to(device, torch.float64)
    return model, copy.deepcopy(model)


def smallest(model, *args):
    return memopt.optimize(model, *args, budget="min")


def train(model, shape, loss=loss_of, accumulate=False):
    torch.manual_seed(dist.get_rank() + 1)
    sgd, seen = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), []
    for _ in range(3):
        sgd.zero_grad()
        for sync in (False, True) if accumulate else (True,):
            with contextlib.nullcontext() if sync else model.no_sync():
                loss(model(batch(model, shape))).backward()
            seen.append(local(grads(model)))
        sgd.step()
    return seen, local(model.state_dict())


def local(tensors):
    return {k: v.to_local() if hasattr(v, "to_local") else v for k, v in tensors.items()}


@scenario
def ddp_wrapped_after_optimize(device):
    eager, ours = twins(ConvNet(), device)
    assert_same(train(DDP(smallest(ours, IMAGES)), IMAGES), train(DDP(eager), IMAGES))
    assert_planned(ours)


@scenario
def ddp_wrapped_before_optimize_with_no_sync(device):
    eager, ours = (DDP(m, gradient_as_bucket_view=True) for m in twins(ConvNet(), device))
    assert smallest(ours, IMAGES) is ours
    assert_same(train(ours, IMAGES, accumulate=True), train(eager, IMAGES, accumulate=True))
    assert_planned(ours)


@scenario
def ddp_with_a_static_graph(device):
    eager, ours = (DDP(m, static_graph=True) for m in twins(MLP(), device))
    assert_same(train(smallest(ours), ROWS), train(eager, ROWS))
    assert_planned(ours)


@scenario
def ddp_finds_unused_parameters(device):
    class Branching(MLP):
        def forward(self, x):
            h = self.first(x).tanh()
            return self.last(self.middle(h) if self.rank else h), h

    eager, ours = twins(Branching(), device)
    eager.rank = ours.rank = dist.get_rank()
    eager, ours = (DDP(m, find_unused_parameters=True) for m in (eager, smallest(ours)))
    results = [train(m, ROWS, lambda outputs: loss_of(outputs[0])) for m in (ours, eager)]
    assert_same(*results)
    assert ours.module.norm.weight.grad is None
    assert_planned(ours)


@scenario
def all_reduce_overlaps_backward(device):
    model = smallest(Tower(depth=4).to(device))
    ddp = DDP(model, bucket_cap_mb=0.004)

    def record(_, bucket):
        done.append(sum(p.grad is not None for p in model.parameters()))
        return allreduce_hook(None, bucket)

    class Watcher(TorchDispatchMode):  # not the profiler: see `peak_bytes`
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            names.append(op.overloadpacket.__name__)
            return op(*args, **(kwargs or {}))

    ddp.register_comm_hook(None, record)
    for _ in range(3):  # DDP settles on its buckets in the second step
        done, names = [], []
        ddp.zero_grad()
        loss = ddp(batch(model, TALL))
        with Watcher():
            loss.backward()
    assert "mm" in names[names.index("allreduce_") :]
    assert done[0] < done[-1] / 2
    assert_planned(model)


class Centre(torch.autograd.Function):
    """Subtracts the mean over all ranks: a collective in each direction."""

    @staticmethod
    def forward(ctx, x):
        total = x.mean(0)
        dist.all_reduce(total)
        return x - total / dist.get_world_size()

    @staticmethod
    def backward(ctx, gradient):
        total = gradient.mean(0)
        dist.all_reduce(total)
        return gradient - total / dist.get_world_size()


@scenario
def collectives_run_once_and_in_order(device):
    class Synchronised(Tower):
        def forward(self, x):
            for index, block in enumerate(self.blocks):
                x = Centre.apply(block(x))
                count = torch.full((index + 1,), 1.0, device=x.device)
                dist.all_reduce(count)  # nothing reads it
            return x.square().mean(0)

    # An eager rank is the partner: any other order or number of collectives would mismatch.
    eager, mixed = twins(Synchronised(depth=2), device)
    if dist.get_rank() == 0:
        smallest(mixed)
    assert_same(train(mixed, TALL), train(eager, TALL))
    if dist.get_rank() == 0:
        assert_planned(mixed)


@scenario
def sync_batch_norm(device):
    if device.type == "cuda":  # PyTorch has none for the CPU
        eager, ours = twins(nn.SyncBatchNorm.convert_sync_batchnorm(ConvNet()), device)
        assert_same(train(DDP(smallest(ours, IMAGES)), IMAGES), train(DDP(eager), IMAGES))
        assert memopt.status(ours).planned_calls == 3


def shard(model, device):
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


@scenario
def fully_shard_before_or_after_optimize(device):
    eager, before = twins(Tower(depth=2), device)
    after = smallest(shard(copy.deepcopy(eager), device), TALL)
    before = shard(smallest(before, TALL), device)
    expected = train(shard(eager, device), TALL)
    x = batch(eager, TALL)
    for ours in (before, after):
        assert_same(train(ours, TALL), expected)
        assert_planned(ours)
    assert step_peak(after, x) < 0.85 * step_peak(eager, x)


@scenario
def a_budget_counts_the_gathered_weights(device):
    def wide():
        return nn.Sequential(
            nn.Linear(16, 512), nn.GELU(), *square(), *square(), nn.Linear(512, 16)
        )

    def square():
        return nn.Linear(512, 512), nn.GELU()

    eager, ours = (shard(each, device) for each in twins(Tower(wide, depth=4), device))
    x = batch(eager, (1024, 16))
    budget = int(0.62 * step_peak(eager, x))
    assert step_peak(memopt.optimize(ours, budget=budget), x) <= budget
    assert_planned(ours)


@scenario
def ddp_under_a_cap_and_fsdp_refused(device):
    def job(model):
        wrapper = DDP(model)
        optimizer, numbers = torch.optim.SGD(wrapper.parameters(), 0.1, momentum=0.9), []
        for step in range(3):
            with wrapper.no_sync():
                wrapper(capped.batch(step)).backward()
            wrapper(capped.batch(10 * step + dist.get_rank())).backward()
            numbers.append(nn.utils.clip_grad_norm_(wrapper.parameters(), 0.5).item())
            optimizer.step()
            optimizer.zero_grad()
        return numbers

    assert_planned(capped.assert_like_resident(job))
    with pytest.raises(ValueError, match="does not work under FSDP"):
        capped.capped(shard(Tower(depth=2).to(device), device))


@scenario
def the_example(device):
    script, rows = example("ddp"), 1 << (16 if device.type == "cuda" else 10)
    options = {"budget": 0.5, "steps": 6, "rows": rows, "tolerance": 1e-3}
    assert_follows_eager(script["train"], script["network"]().to(device), device, **options)


def main():
    device, folder = torch.device(sys.argv[1]), pathlib.Path(sys.argv[2])
    torch.backends.cudnn.deterministic = True
    if device.type == "cuda":
        torch.cuda.set_device(0)
    alone = device.type == "cuda" and os.environ["WORLD_SIZE"] == "1"  # NCCL cannot share a card
    dist.init_process_group("nccl" if alone else "gloo", timeout=datetime.timedelta(seconds=120))
    outcomes, file = {}, folder / f"{dist.get_rank()}.json"
    for name, run in SCENARIOS.items():
        if not any(word in name for word in sys.argv[3:] or [""]):
            continue
        torch.manual_seed(0)
        try:
            outcomes[name] = run(device)
        except Exception:
            outcomes[name] = traceback.format_exc(limit=-6)
        file.write_text(json.dumps(outcomes))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
