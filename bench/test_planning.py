"""How planning time grows with depth, and what a new size costs. It needs no GPU.

pytest bench/test_planning.py -s
"""

import statistics
import time

import pytest
import torch

import memopt
from memopt.driver.examples import example_for
from memopt.driver.install import installed
from memopt.driver.manager import Manager
from memopt.driver.options import Options
from memopt.driver.rehearsal import rehearse
from memopt.plan.layout.packing import Block, live_bound
from memopt.rewrite import rewrite


@pytest.mark.parametrize(
    ("dataset", "depth"),
    [("imagenet", 50), *(("cifar10", depth) for depth in (20, 110, 302, 1202))],
)
@pytest.mark.parametrize("budget", [0.25, "min"])
def test_planning(benchmark, dataset, depth, budget):
    model = memopt.resnet.build("resnet", dataset, depth)
    size = (64, 3, 224, 224) if dataset == "imagenet" else (128, 3, 32, 32)
    example = example_for(model, size, None, None)
    manager = Manager(Options(budget=budget))
    (site,) = rehearse(model, manager, example, None).sites

    started = time.process_time()
    graph = site.runner.graph
    rewrite(graph.joint, graph.sizes.translator(()))
    rewritten = time.process_time()
    plan = benchmark.pedantic(lambda: site.compiled(manager.steps.plan_for(site)).plan, rounds=1)
    blocks = [Block(b.nbytes, ((b.tenants[0].start, b.tenants[-1].stop),)) for b in plan.buffers]
    benchmark.extra_info.update(
        rewrite_seconds=round(rewritten - started, 1),
        plan_seconds=round(time.process_time() - rewritten, 1),
        steps=len(plan.schedule.instructions),
        arena_over_live_bytes=round(plan.arena_bytes / live_bound(blocks), 3),
    )
    print(f"\nResNet-{depth} at {budget}: {benchmark.extra_info}")
    assert plan.peak_bytes <= 0.25 * plan.eager_peak_bytes


def narrow_llama(layers):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 2048, "hidden_size": 64, "intermediate_size": 256}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, num_hidden_layers=layers, use_cache=False)
    return transformers.LlamaForCausalLM(config).train()


def seconds_of_step(model, length):
    ids = torch.randint(2048, (2, length))
    mask = torch.arange(length) < torch.tensor([[length], [5]])
    started = time.process_time()
    model(ids, attention_mask=mask.long(), labels=ids).loss.backward()
    return time.process_time() - started


@pytest.mark.parametrize("layers", [4, 16, 64])
def test_set_up_for_changing_lengths(benchmark, layers):
    seconds_of_step(memopt.optimize(narrow_llama(1)), 75)  # PyTorch's imports
    model = memopt.optimize(narrow_llama(layers))
    first = benchmark.pedantic(seconds_of_step, (model, 75), rounds=1)
    benchmark.extra_info["set_up_seconds"] = round(first - seconds_of_step(model, 75), 1)
    print(f"\n{layers} layers: {benchmark.extra_info}")
    (plan,) = memopt.status(model).plans
    assert plan.schedule.program.symbolic


def test_the_hosts_work_for_a_new_length(benchmark):
    """All that is done for sizes that were never seen, and not for the latest ones."""
    model = memopt.optimize(narrow_llama(16))
    seconds_of_step(model, 301)
    steps = installed(model).manager.steps
    (site,) = next(iter(steps._planned))
    executable, hints = site.compiled(steps.plan_for(site)), site.runner.program.symbols.atoms
    names, times = site.runner.program.symbols.names, []

    def meet_new_lengths():
        for length in range(20, 300):
            values = tuple(length if hints[name] == 301 else hints[name] for name in names)
            started = time.process_time()
            assert steps.serves(site, values) and executable.sized(values)
            times.append(time.process_time() - started)

    benchmark.pedantic(meet_new_lengths, rounds=1)
    benchmark.extra_info["milliseconds"] = round(1000 * statistics.median(times), 2)
    print(f"\n{benchmark.extra_info}")
