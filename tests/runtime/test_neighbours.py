"""CUDA graphs and workspaces beside other code in the process, and under other allocators."""

import copy
import gc
import os
import pathlib
import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch
from compare import Lambda, assert_planned
from memory import peak_bytes
from planning import captures, cuda_graphs_for_small_models
from torch import nn
from torch.nn import functional as F

import memopt
from memopt.runtime import arena, cuda_graphs

pytestmark = pytest.mark.gpu


def step(model, x, dtype=torch.bfloat16):
    model.zero_grad()
    with torch.autocast("cuda", dtype):
        output = model(x).float()
    (output * torch.linspace(-1, 1, output.shape[-1], device="cuda")).sum().backward()
    return [output.detach(), *(parameter.grad for parameter in model.parameters())]


def assert_near(got, expected):
    for a, b in zip(got, expected, strict=True):
        assert (a - b).norm() <= 0.05 * b.norm()


def trained(model, x, steps=1, dtype=torch.bfloat16, **options):
    ours = memopt.optimize(copy.deepcopy(model.cuda()), **options)
    for _ in range(steps):
        assert_near(step(ours, x, dtype), step(model, x, dtype))
    assert_planned(ours)
    return ours


def graphed():
    """Its thin, deep products use cuBLAS's workspace."""
    layers = [nn.Linear(128, 128), nn.GELU()]
    for _ in range(3):
        layers += [nn.Linear(128, 32768), nn.GELU(), nn.Linear(32768, 128), nn.LayerNorm(128)]
    model, x = nn.Sequential(*layers), torch.randn(64, 128, device="cuda")
    with cuda_graphs_for_small_models():
        ours = trained(model, x, steps=4)
    for _ in range(6):  # under other allocators, an address comes back only in a steady loop
        step(ours, x)
    assert captures(ours) and all(captures(ours))
    return ours, x, step(model, x)


def another_graph_dies():
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.zeros(8, device="cuda")


@pytest.mark.parametrize(
    "disturb", [graphed, another_graph_dies, lambda: torch._C._cuda_clearCublasWorkspaces()]
)
def test_replays_write_only_to_their_own_memory(disturb):
    ours, x, expected = graphed()
    with torch.autocast("cuda", torch.bfloat16):
        holding_the_arena = ours(x)
    disturb()
    gc.collect()
    torch.cuda.empty_cache()
    canaries = [torch.full((32 << 20,), 7, dtype=torch.uint8, device="cuda") for _ in range(12)]
    del holding_the_arena
    for _ in range(3):
        assert_near(step(ours, x), expected)
    assert all((each == 7).all() for each in canaries)


@pytest.mark.filterwarnings("error::memopt.MemoptWarning")
@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize(
    "work",
    [
        lambda: torch.rand(8, device="cuda").sum().item(),
        lambda: torch.empty(1 << 24, pin_memory=True).cuda(non_blocking=True),
        torch.cuda.synchronize,
        torch.accelerator.synchronize,
        torch.cuda.empty_cache,
    ],
)
def test_another_thread_works_during_a_capture(monkeypatch, work):
    done, real = [], cuda_graphs.CudaGraph
    other = threading.Thread(target=lambda: done.append(work()))

    def disturbed(stretch):
        stretch()
        if other.ident is None:
            assert torch.cuda.is_current_stream_capturing()
            other.start()
            other.join(0.5)

    monkeypatch.setattr(cuda_graphs, "CudaGraph", lambda f, to: real(lambda: disturbed(f), to))
    graphed()
    other.join()
    assert done


def test_grouped_query_attention():
    def attend(query, key_value, x):
        k, v = key_value(x).unflatten(2, (2, 2, 32)).permute(2, 0, 3, 1, 4)
        q = query(x).unflatten(2, (8, 32)).transpose(1, 2)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    model = Lambda(attend, nn.Linear(256, 256), nn.Linear(256, 128, bias=False))
    trained(model, torch.randn(4, 128, 256, device="cuda"))


def test_fp16_accumulation_with_an_odd_vocabulary():
    model = nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 5003))
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        trained(model, torch.randn(2048, 256, device="cuda"), dtype=torch.float16)
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False


def convolutions(depth):
    blocks = (
        (nn.Conv2d(64, 64, 3, padding=1, bias=False), nn.GroupNorm(4, 64), nn.SiLU())
        for _ in range(depth)
    )
    return nn.Sequential(*(layer for block in blocks for layer in block))


def test_an_older_card_gets_only_calls_that_it_can_run(monkeypatch):
    def product(*operands, out_dtype=None, **options):
        assert out_dtype is None
        return torch.matmul(*operands, **options)

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (7, 5))
    model = nn.Sequential(convolutions(2), nn.Flatten(2), nn.Linear(1024, 5003))
    ours = trained(model, torch.randn(8, 64, 32, 32, device="cuda"))
    bodies = {
        step.op.kind.run
        for plan in memopt.status(ours).plans
        for step in plan.schedule.instructions
    }
    assert torch.ops.aten.convolution.default in bodies
    with mock.patch.object(torch, "mm", product):
        step(ours, torch.randn(8, 64, 32, 32, device="cuda"))


@pytest.mark.parametrize(("budget", "micro_batches"), [("min", 1), ("3GiB", 3)])
def test_what_stays_long_does_not_split_the_steps_blocks(budget, micro_batches):
    blocks = (nn.Sequential(nn.Linear(2048, 2048), nn.GELU()) for _ in range(12))
    model = memopt.optimize(nn.Sequential(*blocks, nn.Linear(2048, 32768)).cuda(), budget=budget)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    for rows in (4096, 4096, 5000, 6000):
        for _ in range(micro_batches):
            model(torch.randn(rows, 2048, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    allowed = 1.1 * torch.cuda.max_memory_allocated() + before + (256 << 20)
    assert torch.cuda.max_memory_reserved() <= allowed


def test_arenas_that_grow_do_not_pile_up_after_the_cache_was_emptied():
    device, mib = torch.device("cuda", torch.cuda.current_device()), 1 << 20
    arena.release()
    arena.lease(900 * mib, device)
    arena.lease(100 * mib, device, (), 64 * mib)  # more beside it, so the cache is emptied
    before = torch.cuda.memory_reserved()
    for size in (500, 600, 700):
        arena.lease(size * mib, device)
    assert torch.cuda.memory_reserved() - before <= 700 * mib


def without_a_compiler():
    model, pixels = convolutions(1), torch.randint(255, (8, 3, 64, 64), dtype=torch.uint8)
    with pytest.warns(memopt.MemoptWarning, match="no C compiler") as caught:
        trained(model, torch.randn(8, 64, 16, 16, device="cuda"), steps=2)
        copied = memopt.copy_(torch.empty(pixels.shape, device="cuda"), pixels, scale=0.5)
    assert sum(each.category is memopt.MemoptWarning for each in caught) == 1
    assert copied.cpu().equal(pixels * 0.5)


def under_another_allocator():
    test_replays_write_only_to_their_own_memory(torch._C._cuda_clearCublasWorkspaces)
    x, watched = torch.randn(64, 64, 64, 64, device="cuda"), torch.cuda.max_memory_allocated()
    ours = trained(convolutions(8), x, steps=2, budget=0.5)
    assert torch.cuda.max_memory_allocated() >= watched
    plan = memopt.status(ours).plans[-1]
    assert max(step.workspace for step in plan.schedule.instructions) > 0
    ours.zero_grad()

    def one_step():
        with torch.autocast("cuda", torch.bfloat16):
            ours(x).sum().backward()

    assert peak_bytes(one_step, x.device) <= 1.1 * plan.peak_bytes


@pytest.mark.parametrize(
    ("scenario", "variable", "value"),
    [
        ("without_a_compiler", "PATH", ""),
        ("under_another_allocator", "PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync"),
        ("under_another_allocator", "PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True"),
    ],
)
def test_in_another_environment(scenario, variable, value):
    tests = pathlib.Path(__file__).parents[1]
    environment = {name: text for name, text in os.environ.items() if name != "CC"}
    environment |= {"PYTHONPATH": os.pathsep.join([str(tests), str(tests.parent)]), variable: value}
    command = [sys.executable, __file__, scenario]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


if __name__ == "__main__":
    globals()[sys.argv[1]]()
